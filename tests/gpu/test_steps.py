"""The small kernels, against stock modules. Whole models test them together, but only up to bf16's rounding."""

from dataclasses import asdict

import pytest
import torch
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

from ktransformers.families import all_families
from ktransformers.kernels.cpu import native
from ktransformers.kernels.gpu import steps
from ktransformers.kernels.gpu.experts import route
from tests.runtime.test_model_runner import CASES
from tests.support import families, tiny


def part_of_wider(values, gpu):
    """The same values as a strided view, and the tensor around it."""
    whole = torch.full((*values.shape[:2], values.shape[2] + 16), 7.0, device=gpu.device)
    whole[..., 8:-8] = values.to(gpu.device)
    return whole[..., 8:-8], whole


@pytest.mark.parametrize(("heads", "width"), [(1, 1500), (5, 24), (19, 128)])
def test_norm(gpu, heads, width):
    x, weights = torch.randn(3, heads, width), torch.randn(width)
    view, whole = part_of_wider(x, gpu)
    steps.norm(gpu, view, weights.to(gpu.device), 0.02, 1, view)
    torch.testing.assert_close(view.cpu(), torch.nn.functional.rms_norm(x, (width,), weights + 1, 0.02))
    assert (whole[..., :8] == 7).all() and (whole[..., -8:] == 7).all()


@pytest.mark.parametrize("pairing", ["HALVES", "NEIGHBOURS", "NEIGHBOURS_TO_HALVES"])
def test_rotate(gpu, pairing):
    x, angles = torch.randn(3, 19, 24), torch.randn(3, 12)
    if pairing == "NEIGHBOURS":
        turned = torch.view_as_complex(x.unflatten(-1, (12, 2))) * torch.polar(torch.ones(()), angles)[:, None]
        expected = torch.view_as_real(turned).flatten(-2)
    else:
        stock = deepseek.apply_rotary_pos_emb if pairing == "HALVES" else deepseek.apply_rotary_pos_emb_interleave
        by_head, doubled = x.transpose(0, 1)[None], angles.repeat(1, 2)[None]
        expected = stock(by_head, by_head, doubled.cos(), doubled.sin())[0][0].transpose(0, 1)
    view, _ = part_of_wider(x, gpu)
    steps.rotate(gpu, view, angles.cos().to(gpu.device), angles.sin().to(gpu.device), getattr(native.Pairing, pairing))
    torch.testing.assert_close(view.cpu(), expected)


def routed(gpu, case, hidden):
    """Ours, and the stock block's, as [tokens, experts] of weights."""
    name, overrides = CASES[case]
    model = tiny.stock(families.config(name, **overrides))
    block, seen = model.model.layers[-1].mlp, []
    block.experts.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[1:]))
    block(hidden[None])

    moe = all_families()[model.config.model_type].moe(block)
    routing, bias = moe.config, moe.bias
    logits = torch.nn.functional.linear(hidden, moe.router.weight, getattr(moe.router, "bias", None))
    ids, weights = (
        torch.empty(len(hidden), routing.top_k, dtype=t, device=gpu.device) for t in (torch.int32, torch.float32)
    )
    route(gpu, logits.to(gpu.device), None if bias is None else bias.to(gpu.device), ids, weights, **asdict(routing))
    return [torch.zeros_like(logits).scatter(1, i.cpu().long(), w.cpu()) for i, w in ((ids, weights), seen)]


@pytest.mark.parametrize(
    "case", ["deepseek_v2-groups", "deepseek_v3", "deepseek_v3-unnormed", "gpt_oss", "minimax_m2", "olmoe", "qwen3_moe"]
)
@torch.no_grad()
def test_routers(gpu, case):
    torch.testing.assert_close(*routed(gpu, case, torch.randn(12, 64)))


@pytest.mark.parametrize("is_sigmoid", [True, False])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf])
def test_logits_that_are_not_finite_give_ids_that_exist(gpu, is_sigmoid, value):
    logits = torch.full((2, 12), value)
    logits[1, ::2] = 0
    ids, weights = torch.empty(2, 3, dtype=torch.int32, device=gpu.device), torch.empty(2, 3, device=gpu.device)
    settings = {"top_k": 3, "normalizes": True, "scale": 1, "groups": 3, "top_groups": 2, "group_votes": 2}
    route(gpu, logits.to(gpu.device), None, ids, weights, is_sigmoid=is_sigmoid, **settings)
    assert set(ids.flatten().tolist()) <= set(range(12))
    assert value == value or weights.isnan().any(1).all()
