"""Users' own operators, written as for KTransformers."""

import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

from ktransformers import KTransformersError, optimize_and_load_gguf
from ktransformers.operators.base_operator import BaseInjectedModule
from ktransformers.operators.linear import KTransformersLinear
from tests.optimize.test_rules import WRAPPER, rule
from tests.support import tiny


class Scaled(BaseInjectedModule):
    def __init__(
        self, key, gguf_loader, config, orig_module, prefill_device="cuda", generate_device="cuda", *, factor, **kwargs
    ):
        super().__init__(key, gguf_loader, config, orig_module, prefill_device, generate_device, **kwargs)
        self.factor = factor * kwargs.get("extra", 1)

    def load(self):
        assert self.gguf_loader.has_tensor(f"{self.key}.weight")
        weight = self.gguf_loader.load_gguf_tensor(f"{self.key}.weight", device=self.generate_device)
        self.weight = nn.Parameter(self.factor * weight)


class Negated(KTransformersLinear):
    def forward(self, x):
        return -super().forward(x)


class Forgetful(BaseInjectedModule):
    def load(self):
        pass


class ForgetsATable(BaseInjectedModule):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.table = torch.eye(3)

    def load(self):
        del self.weight


class Picky(BaseInjectedModule):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.heads = self.orig_module.num_heads


def head_rule(name, kwargs=""):
    return rule("name: lm_head", f"{__name__}.{name}", kwargs)


@pytest.mark.parametrize(("name", "kwargs", "factor"), [("Scaled", "factor: 2, extra: 3", 6), ("Negated", "", -1)])
def test_an_operator_gets_its_kwargs_and_owns_its_weights(moe, rules, name, kwargs, factor):
    model = optimize_and_load_gguf(moe.empty(), rules(head_rule(name, kwargs)))
    torch.testing.assert_close(tiny.logits(model), factor * tiny.logits(moe.stock), atol=1e-4, rtol=1e-4)
    assert (model.lm_head.key, model.lm_head.in_features, model.lm_head.config) == ("lm_head", 64, model.config)


@pytest.mark.parametrize(
    ("name", "kwargs", "words"),
    [
        ("Scaled", "", "needs the kwarg 'factor'"),
        ("Scaled", "factr: 2", "Did you mean 'factor'"),
        ("Negated", "generate_op: KLinearTroch", "Did you mean 'KLinearTorch'"),
        ("Picky", "", "Picky cannot replace lm_head: AttributeError"),
    ],
)
def test_mistakes_are_found_before_any_weight_is_read(moe, rules, no_reads, name, kwargs, words):
    with pytest.raises(KTransformersError, match=rf"rule\.yaml:1: .*{words}"):
        optimize_and_load_gguf(moe.empty(), rules(head_rule(name, kwargs)))


def test_a_weight_left_on_meta_is_an_error(moe, rules):
    with pytest.raises(KTransformersError, match=r"lm_head\.weight is still on the meta device.*Forgetful"):
        optimize_and_load_gguf(moe.empty(), rules(head_rule("Forgetful")))
    with pytest.raises(KTransformersError, match=r"lm_head\.table is still on the meta device"):
        optimize_and_load_gguf(moe.empty(), rules(head_rule("ForgetsATable")))


def test_wrapping_every_level_keeps_the_hidden_states(moe, rules):
    text = rule(r"name: '^model$|layers\.\d+$|mlp$|rotary_emb$|norm$'", WRAPPER) + rule("class: torch.nn.Linear")
    model = optimize_and_load_gguf(moe.empty(), rules(text))
    ours, stock = (each(tiny.ids(), output_hidden_states=True).hidden_states for each in (model, moe.stock))
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)


def test_a_module_that_fails_to_import_says_why(moe, rules):
    rules("import missing_dependency", "my_broken_operators.py")
    with pytest.raises(KTransformersError, match="No module named 'missing_dependency'"):
        optimize_and_load_gguf(moe.empty(), rules(rule("name: lm_head", "my_broken_operators.Operator")))


def test_the_example(moe, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["", str(moe.folder)])
    model = runpy.run_path(str(Path(__file__).parents[2] / "examples/expert_counter.py"), run_name="__main__")["model"]
    assert capsys.readouterr().out.count("favours the experts") == 4
    counter = model.model.layers[0].mlp.gate
    counter.counts.zero_()
    tiny.assert_same_logits(model, moe.stock)
    chosen = moe.stock(tiny.ids(), output_router_logits=True).router_logits[0].topk(2).indices
    assert torch.equal(counter.counts, chosen.flatten().bincount(minlength=8))
