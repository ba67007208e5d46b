"""Requests that overlap get what the stock model gives each alone, whatever runs their layers."""

import pytest
import torch

from ktransformers import load, optimize_and_load_gguf
from ktransformers.engine.scheduler import Scheduler
from ktransformers.operators.base_operator import BaseInjectedModule
from tests.support import families, tiny
from tests.support.engine import ask, assert_as_stock, finish, prompt, start

IN_CI = {"deepseek_v2", "gpt_oss", "granitemoe", "qwen3_5_moe_text", "jamba", "mistral"}


def cases(names):
    return [pytest.param(name, marks=() if name in IN_CI else pytest.mark.full) for name in names]


def check_overlapping_requests(model, stock, reuses=True):
    scheduler, answers = Scheduler(model, chunk_size=40), []
    for seed, length in enumerate([70, 1, 130, 9, 64]):
        answers.append(start(scheduler, prompt(length, seed), 8))
        scheduler.step()
    finish(scheduler)
    later = ask(scheduler, answers[0].prompt + answers[0].ids + prompt(5))
    assert_as_stock(stock, *answers, later)
    assert later.result.cached_tokens == (77 if reuses else 0)


def saved(config, folder):
    stock = tiny.stock(config)
    stock.save_pretrained(folder)
    return tiny.Saved(stock, folder)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("case", cases(families.CASES))
def test_every_family(case, fuse, tmp_path):
    model = saved(families.config(case), tmp_path)
    check_overlapping_requests(optimize_and_load_gguf(model.empty(), fuse=fuse), model.stock)


@pytest.mark.parametrize(
    "model_type", cases(["jamba", "minimax", "granitemoehybrid", "phimoe", "gemma3_text", "mamba", "gpt2"])
)
def test_other_models_go_a_sequence_at_a_time(model_type, tmp_path):
    model = tiny.saved(
        model_type, tmp_path, **({"n_embd": 64, "n_layer": 2, "n_head": 2} if model_type == "gpt2" else {})
    )
    reuses = model_type in ("granitemoehybrid", "phimoe", "gemma3_text", "gpt2")
    check_overlapping_requests(optimize_and_load_gguf(model.empty()), model.stock, reuses)


class Halved(BaseInjectedModule):
    """Knows nothing of batches: it wants one sequence, and a stock cache that holds just its past."""

    def forward(self, hidden_states, **kwargs):
        cache = kwargs.get("cache") or kwargs.get("past_key_values")
        if cache is not None:
            assert kwargs["position_ids"][0, 0] == cache.get_seq_length(1)
        out = self.orig_module(hidden_states, **kwargs)
        return (out[0] / 2, *out[1:]) if isinstance(out, tuple) else out / 2


@pytest.mark.parametrize("key", ["model.layers.1.self_attn", "model.layers.1"])
def test_a_users_own_operator(key, moe, rules):
    rule = f"- match: {{name: '^{key}$'}}\n  replace: {{class: {__name__}.Halved}}\n"
    rule += (
        "- match: {name: 'mlp.experts$'}\n  replace: {class: ktransformers.operators.experts.KTransformersExperts}\n"
    )
    model, _ = load(moe.folder, rules=rules(rule))
    with moe.stock.get_submodule(key).register_forward_hook(
        lambda _, __, out: (out[0] / 2, *out[1:]) if isinstance(out, tuple) else out / 2
    ):
        check_overlapping_requests(model, moe.stock)


def test_layers_that_run_as_modules_still_batch_their_experts(models):
    model, _ = models("recurrent")
    rows = []
    with model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, args: rows.append(len(args[0]))):
        scheduler = Scheduler(model)
        rows.clear()
        for seed in range(3):
            start(scheduler, prompt(4, seed), 2)
        finish(scheduler)
    assert rows == [12, 3]


def test_the_model_can_still_generate(models):
    model, stock = models("paged")
    ask(Scheduler(model), prompt(10))
    assert torch.equal(model.generate(tiny.ids(), max_new_tokens=4), stock.generate(tiny.ids(), max_new_tokens=4))


def test_a_config_with_a_count_of_experts_for_each_layer(tmp_path):
    config = tiny.config("hunyuan_v1_moe", num_experts=32, moe_topk=[2] * tiny.LAYERS)
    tiny.stock(config).save_pretrained(tmp_path)
    model = optimize_and_load_gguf(tiny.empty(config), gguf_path=tmp_path)
    scheduler = Scheduler(model)
    assert scheduler.limits.chunk_tokens == 1024
    assert_as_stock(tiny.stock(config), ask(scheduler, prompt(9)))
