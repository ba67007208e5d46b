"""Any model that loads is either served as stock `generate` runs it, or refused with a plain error."""

import pytest

from ktransformers import KTransformersError, load, optimize_and_load_gguf
from ktransformers.engine.limits import check_request
from ktransformers.engine.probe import RESUMABLE_RECURRENT
from ktransformers.engine.scheduler import Scheduler
from ktransformers.operators.base_operator import BaseInjectedModule
from tests.support.engine import ask, assert_as_stock, finish, prompt, start
from tests.support.odd_models import config, marked
from tests.support.tiny import empty, stock

ODD = {"bert", "doge", "dory", "falcon_mamba", "mamba", "moshi", "prophetnet", "roberta", "roformer", "rwkv", "xlstm"}


@pytest.mark.parametrize(
    "model_type", marked(ODD | RESUMABLE_RECURRENT, in_ci={"bamba", "granitemoehybrid", "roberta", "rwkv"})
)
def test_served_as_stock(model_type, tmp_path):
    reference = stock(config(model_type))
    reference.save_pretrained(tmp_path)
    if model_type in ("falcon_h1", "rwkv"):  # they need real buffers, and rules that leave their weights writable
        model = stock(reference.config)
    else:
        model = optimize_and_load_gguf(empty(reference.config), gguf_path=tmp_path)
    scheduler = Scheduler(model, chunk_size=23)
    answers = [start(scheduler, prompt(length, length), 3) for length in (70, 2)]
    finish(scheduler)
    later = ask(scheduler, answers[0].prompt + answers[0].ids + prompt(5), 3)
    assert_as_stock(reference, *answers, later)


@pytest.mark.parametrize(
    ("model_type", "overrides", "reason"),
    [
        ("recurrent_gemma", {}, "state in its modules"),
        ("bert", {"is_decoder": False}, "it is an encoder"),
        ("openai-gpt", {}, "takes no cache"),
        ("xlnet", {}, "takes no cache"),
        ("xlm", {}, "needs all of a sequence's tokens"),
        ("cpmant", {}, "needs all of a sequence's tokens"),
    ],
)
def test_refused_before_the_weights_are_read(model_type, overrides, reason):
    with pytest.raises(KTransformersError, match=f"chat and serve cannot run this {model_type} model: .*{reason}"):
        check_request(empty(config(model_type, **overrides)), None, None)


def test_a_model_that_raises_is_refused_at_the_start():
    with pytest.raises(KTransformersError, match="a trial pass raised ValueError: Input language unknown"):
        Scheduler(stock(config("xmod")))


class Remembering(BaseInjectedModule):
    """Mixes each call's last token into the next call."""

    last = 0

    def forward(self, hidden_states):
        out = self.orig_module(hidden_states + self.last)
        self.last = hidden_states[:, -1:]
        return out


def test_an_operator_that_keeps_state_is_refused(moe, rules):
    rule = f"- match: {{name: '^model.layers.1.mlp$'}}\n  replace: {{class: {__name__}.Remembering}}\n"
    with pytest.raises(KTransformersError, match="state in its modules"):
        Scheduler(load(moe.folder, rules=rules(rule))[0])


def test_a_prompt_whose_tokens_see_each_other_is_read_whole():
    reference = stock(config("gemma3_text", use_bidirectional_attention=True))
    scheduler = Scheduler(reference, chunk_size=16)
    assert_as_stock(reference, ask(scheduler, prompt(70)), ask(scheduler, prompt(75)))
