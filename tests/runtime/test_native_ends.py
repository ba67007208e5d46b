"""The scheduler's steps as one native call, from the embedding to the logits."""

import pytest
import torch

from ktransformers.errors import KTransformersWarning
from ktransformers.families.granite import GraniteMoe
from ktransformers.runtime import rope
from ktransformers.runtime.cpu_program import CpuProgram
from ktransformers.runtime.model_runner import whole_program
from ktransformers.runtime.program import Ends
from tests.runtime.test_model_runner import assert_close, pair
from tests.support import families, tiny
from tests.support.steps import Steps

IDS = tiny.ids(20, batch=2)
PARTS = [(0, IDS[0], [4, 19]), (1, IDS[1, :3], None)]


def expected(stock):
    logits = tiny.logits(stock, IDS)
    return torch.cat([logits[0, [4, 19]], logits[1, :3]])


@pytest.mark.parametrize("case", families.cases(default=["gemma4_text"]))
def test_no_twin_runs_and_no_row_depends_on_the_batch(case, tmp_path, monkeypatch):
    model, stock = pair(case, tmp_path)
    steps = Steps(model)
    monkeypatch.setattr(CpuProgram, "run", lambda *_: pytest.fail("a twin has called the layers"))
    together = steps.run(PARTS)
    assert_close(together, expected(stock))
    assert torch.equal(together[2:], steps.run([(2, IDS[1, :3], None)]))


def test_a_hook_that_comes_and_goes_while_the_engine_runs(tmp_path):
    model, stock = pair("qwen3_moe", tmp_path)
    steps = Steps(model)
    plain = steps.run([(0, IDS[0], None)])
    with model.lm_head.register_forward_hook(lambda module, args, out: -out):
        assert_close(steps.run([(1, IDS[0], None)]), -tiny.logits(stock, IDS)[0])
    assert torch.equal(steps.run([(2, IDS[0], None)]), plain)


HEAD = """
- match: {class: ktransformers.operators.experts.StockExperts}
  replace: {class: ktransformers.operators.experts.KTransformersExperts}
- match: {class: torch.nn.Embedding}
  replace: {class: ktransformers.operators.embedding.KTransformersEmbedding}
- match: {name: lm_head}
  replace: {class: ktransformers.operators.linear.KTransformersLinear, kwargs: {generate_op: %s}}
"""


@pytest.mark.parametrize("op", ["KLinearCPUInfer", "KLinearTorch"])
def test_the_head_runs_as_its_rule_says(op, tmp_path, rules):
    model, stock = pair("qwen3_moe", tmp_path / "model", rules=rules(HEAD % op))
    assert (whole_program(model) is None) == (op == "KLinearTorch")
    assert_close(Steps(model).run(PARTS), expected(stock))


@pytest.mark.parametrize("wrong", [{"embedding_scale": 1.0}, {"logits_divisor": 1.0}, {"soft_cap": 1.0}], ids=str)
def test_ends_that_disagree_run_as_modules(wrong, tmp_path, monkeypatch):
    right = {"embedding_scale": 3.0, "logits_divisor": 2.0}
    monkeypatch.setattr(
        GraniteMoe, "ends", lambda model: Ends(model.model.embed_tokens, model.lm_head, **right | wrong)
    )
    with pytest.warns(KTransformersWarning, match="the embedding and the head will run as modules"):
        model, stock = pair("granitemoe", tmp_path)
    assert_close(Steps(model).run(PARTS), expected(stock))


def test_rope_tables_that_disagree_are_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(rope, "attention_scaling", lambda *_: 1.0)  # YaRN has another
    with pytest.warns(KTransformersWarning, match="a RoPE table differs"):
        assert whole_program(pair("qwen3_moe", tmp_path)[0]) is None
