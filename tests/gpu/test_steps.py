"""The small kernels, against stock modules. Whole models test them together, but only up to bf16's rounding."""

from dataclasses import asdict, replace

import pytest
import torch
from torch.nn.functional import layer_norm, rms_norm, silu, softplus
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

from ktransformers.families import all_families
from ktransformers.kernels.cpu import native
from ktransformers.kernels.gpu import norm as norms
from ktransformers.kernels.gpu import rope
from ktransformers.kernels.gpu.activation import apply_sigmoid
from ktransformers.kernels.gpu.experts import ExpertResults
from ktransformers.kernels.gpu.gate import ngram_gate
from ktransformers.kernels.gpu.matrix import Multiplier
from ktransformers.kernels.gpu.norm import Residual, RmsNorm, add_norm
from ktransformers.kernels.gpu.routing import FUSED_TOKENS, ExpertsByToken, RouterProduct, route
from ktransformers.runtime.experts.backend import RouterConfig
from tests.runtime.test_model_runner import CASES
from tests.support import families, tiny


def part_of_wider(values, gpu):
    """The same values as a strided view, and the tensor around it."""
    whole = torch.full((*values.shape[:2], values.shape[2] + 16), 7.0, device=gpu.device)
    whole[..., 8:-8] = values.to(gpu.device)
    return whole[..., 8:-8], whole


@pytest.mark.parametrize(("heads", "width"), [(1, 1500), (5, 24), (19, 128)])
def test_norm_of_each_head(gpu, heads, width):
    x, weights = torch.randn(3, heads, width), torch.randn(width)
    view, whole = part_of_wider(x, gpu)
    rope.transform(gpu, rope.Heads(view, RmsNorm(weights.to(gpu.device), 0.02, 1.0)), view)
    torch.testing.assert_close(view.cpu(), rms_norm(x, (width,), weights + 1, 0.02))
    assert (whole[..., :8] == 7).all() and (whole[..., -8:] == 7).all()


@pytest.mark.parametrize(("heads", "width"), [(3, 24), (4, 2560)])
def test_a_norm_with_weights_for_all_heads(gpu, heads, width):
    x, weights = torch.randn(2, heads, width), torch.randn(heads, width)
    view, _ = part_of_wider(x, gpu)
    rope.transform(gpu, rope.Heads(view, RmsNorm(weights.to(gpu.device), 0.02, 1.0)), view)
    torch.testing.assert_close(view.cpu(), rms_norm(x, (width,), None, 0.02) * (weights + 1))


def test_layer_norm(gpu):
    x, (weight, bias) = torch.randn(3, 2, 24) + 2, torch.randn(2, 24)
    view, _ = part_of_wider(x, gpu)
    norms.layer_norm(gpu, view, weight.to(gpu.device), bias.to(gpu.device), 0.02)
    torch.testing.assert_close(view.cpu(), layer_norm(x, (24,), weight, bias, 0.02))


@pytest.mark.parametrize(("width", "is_silu"), [(2, False), (600, True)])
def test_sigmoid_and_silu(gpu, width, is_silu):
    x = 9 * torch.randn(3, 2, width)
    view, _ = part_of_wider(x, gpu)
    apply_sigmoid(gpu, view, 0.25, 2, is_silu)
    torch.testing.assert_close(view.cpu(), 2 * (silu if is_silu else torch.sigmoid)(x / 4))


def test_the_ngram_gate(gpu):
    (keys, queries), value = torch.randn(2, 3, 4, 40), torch.randn(3, 1, 40)
    queries[0, 0], queries[0, 1] = 0, queries[0, 1] * 1e-9
    view, _ = part_of_wider(keys, gpu)
    ngram_gate(gpu, view, queries.to(gpu.device), value.to(gpu.device))
    products = (keys * queries).sum(2, keepdim=True) / 40**0.5
    torch.testing.assert_close(view.cpu(), (products.abs().clamp_min(1e-6).sqrt() * products.sign()).sigmoid() * value)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("width", [48, 2880])
def test_the_residual_and_the_experts_are_added_before_the_norm(gpu, width, in_place):
    hidden, weights, updates = torch.randn(3, width), torch.randn(width), torch.randn(2, 3, width).bfloat16()
    ids, topk_weights = torch.tensor([[0, 3], [1, 2], [4, 1]], dtype=torch.int32), torch.rand(3, 2)
    expert_map, pairs = torch.tensor([1, -1, 0, 2, -1], dtype=torch.int32), torch.randn(3, 2, width).bfloat16()
    pairs[expert_map[ids] < 0] = torch.nan  # the CPU has these
    from_cpu = gpu.host_zeros((3, width), torch.float32).normal_()
    total = hidden + 0.25 * (updates.float().sum(0) + from_cpu + (pairs * topk_weights[..., None]).nansum(1))

    experts = ExpertResults.of(*(each.to(gpu.device) for each in (pairs, ids, topk_weights, expert_map)), from_cpu)
    x, norm = hidden.to(gpu.device), RmsNorm(weights.to(gpu.device), 0.02, 1.0)
    out = x if in_place else torch.empty_like(x)
    add_norm(gpu, x, Residual(list(updates.to(gpu.device)), experts, 0.25), norm, out)
    torch.testing.assert_close(out.cpu(), rms_norm(total, (width,), weights + 1, 0.02))
    if not in_place:
        torch.testing.assert_close(x.cpu(), total)


def test_an_add_without_a_norm(gpu):
    hidden, update = torch.randn(2, 3, 80)
    x = hidden.to(gpu.device)
    add_norm(gpu, x, Residual([update.to(gpu.device)]))
    torch.testing.assert_close(x.cpu(), hidden + update)


def assert_shuffled(layout, shuffled, rows):
    expected = layout.shuffle(rows.contiguous())
    assert torch.equal(shuffled.rows.cpu(), expected.rows.cpu())
    if layout.has_sums:
        torch.testing.assert_close(shuffled.sums.cpu(), expected.sums.cpu())


@pytest.mark.parametrize(("kind", "width"), [("Q4_K", 768), ("Q4_0", 96), ("INT4_G64", 192), ("BF16", 80)])
def test_the_norm_writes_what_the_shuffle_would(gpu, kind, width):
    layout, x = Multiplier(gpu, kind, 1, 16, width).layout, torch.randn(3, width).to(gpu.device)
    out, shuffled = torch.empty_like(x, dtype=torch.bfloat16), layout.empty(3)
    add_norm(gpu, x, Residual(), RmsNorm(torch.randn(width).to(gpu.device), 1e-6, 0.0), out, shuffled)
    assert_shuffled(layout, shuffled, out)


def rotated_by_stock(x, angles, pairing):
    if pairing == "NEIGHBOURS":
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * torch.polar(torch.ones(()), angles)[:, None]).flatten(-2)
    stock = deepseek.apply_rotary_pos_emb if pairing == "HALVES" else deepseek.apply_rotary_pos_emb_interleave
    by_head, doubled = x.transpose(0, 1)[None], angles.repeat(1, 2)[None]
    return stock(by_head, by_head, doubled.cos(), doubled.sin())[0][0].transpose(0, 1)


def rope_of(gpu, angles, pairing, first=0):
    return rope.Rope(angles.cos().to(gpu.device), angles.sin().to(gpu.device), getattr(native.Pairing, pairing), first)


@pytest.mark.parametrize(
    ("pairing", "sign"), [("HALVES", 1), ("HALVES", -1), ("NEIGHBOURS", 1), ("NEIGHBOURS_TO_HALVES", 1)]
)
def test_rotate(gpu, pairing, sign):
    x, angles = torch.randn(3, 19, 24), torch.randn(3, 12)
    view, _ = part_of_wider(x, gpu)
    rope.transform(gpu, rope.Heads(view, rope=replace(rope_of(gpu, angles, pairing), is_inverse=sign < 0)), view)
    torch.testing.assert_close(view.cpu(), rotated_by_stock(x, sign * angles, pairing))


@pytest.mark.parametrize(
    ("kv_heads", "width", "normed", "first", "pairs", "value_width", "pairing"),
    [
        (10, 128, 128, 0, 64, 128, "HALVES"),  # Qwen3
        (3, 24, 24, 0, 4, 40, "HALVES"),  # a part is rotated, and values are wider than keys
        (1, 576, 512, 512, 32, 0, "NEIGHBOURS_TO_HALVES"),  # MLA
    ],
)
def test_heads_are_normed_rotated_and_cached(gpu, kv_heads, width, normed, first, pairs, value_width, pairing):
    slots = torch.tensor([5, 0, 7, rope.PAD_SLOT_ID])
    angles, values = torch.randn(4, pairs), torch.randn(4, kv_heads, value_width)

    def with_expected(count):
        x, weights = torch.randn(4, count, width), torch.randn(normed)
        norm = RmsNorm(weights.to(gpu.device), 0.02, 0.0)
        heads = rope.Heads(part_of_wider(x, gpu)[0], norm, rope_of(gpu, angles, pairing, first))
        x[..., :normed] = rms_norm(x[..., :normed], (normed,), weights, 0.02)
        x[..., first : first + 2 * pairs] = rotated_by_stock(x[..., first : first + 2 * pairs], angles, pairing)
        return heads, x

    (queries, expected_queries), (keys, expected_keys) = with_expected(2 * kv_heads), with_expected(kv_heads)
    expected = torch.zeros(12, kv_heads, width + value_width)
    blocks = expected.unflatten(0, (3, 4)).to(gpu.device)  # the first lies before the cache, where slot -1 would be
    expected[4 + slots[:3]] = torch.cat([expected_keys, values], -1)[:3]
    on_gpu = part_of_wider(values, gpu)[0] if value_width else None
    rope.transform_and_cache(gpu, queries, queries.source, keys, on_gpu, slots.to(gpu.device), blocks[1:])
    torch.testing.assert_close(queries.source.cpu(), expected_queries)
    torch.testing.assert_close(blocks.cpu().flatten(0, 1), expected)


def test_rows_are_cached_without_queries(gpu):
    keys, cache, slots = torch.randn(3, 1, 24), torch.zeros(3, 2, 1, 24).to(gpu.device), [3, rope.PAD_SLOT_ID, 0]
    rope.cache_rows(gpu, rope.Heads(keys.to(gpu.device)), None, torch.tensor(slots).to(gpu.device), cache[1:])
    assert torch.equal(cache.cpu().flatten(0, 1), torch.zeros(6, 1, 24).index_copy(0, torch.tensor([5, 2]), keys[::2]))


def router_product(gpu, *tensors):
    on_gpu = (None if tensor is None else tensor.to(gpu.device) for tensor in tensors)
    return RouterProduct(*on_gpu, torch.zeros(FUSED_TOKENS, dtype=torch.int32, device=gpu.device))


def routed(gpu, case, hidden, is_fused):
    """Ours, and the stock block's, as [tokens, experts] of weights."""
    name, overrides = CASES[case]
    model = tiny.stock(families.config(name, **overrides))
    block, seen = model.model.layers[-1].mlp, []
    block.experts.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[1:]))
    block(hidden[None])

    moe = all_families()[model.config.model_type].moe(block)
    routing, bias = moe.config, moe.bias
    router_bias = getattr(moe.router, "bias", None)
    logits = torch.nn.functional.linear(hidden, moe.router.weight, router_bias)
    ids, weights = (
        torch.empty(len(hidden), routing.top_k, dtype=t, device=gpu.device) for t in (torch.int32, torch.float32)
    )
    given, product = logits.to(gpu.device), None
    if is_fused:
        given, product = torch.empty_like(given), router_product(gpu, hidden, moe.router.weight, router_bias)
    route(gpu, given, None if bias is None else bias.to(gpu.device), ids, weights, product, **asdict(routing))
    return [torch.zeros_like(logits).scatter(1, i.cpu().long(), w.cpu()) for i, w in ((ids, weights), seen)]


@pytest.mark.parametrize(
    "case", ["deepseek_v2-groups", "deepseek_v3", "deepseek_v3-unnormed", "gpt_oss", "minimax_m2", "olmoe", "qwen3_moe"]
)
@pytest.mark.parametrize(("tokens", "is_fused"), [(12, False), (3, True)])
@torch.no_grad()
def test_routers(gpu, case, tokens, is_fused):
    torch.testing.assert_close(*routed(gpu, case, torch.randn(tokens, 64), is_fused))


def test_each_experts_scale_applies_after_the_weights_are_normalized(gpu):
    logits, scales = torch.randn(3, 12), torch.rand(12).bfloat16()
    ids, weights = (torch.empty(3, 5, dtype=dtype, device=gpu.device) for dtype in (torch.int32, torch.float32))
    settings = asdict(RouterConfig(5, normalizes=True))
    route(gpu, logits.to(gpu.device), None, ids, weights, None, scales.to(gpu.device), **settings)
    best = logits.topk(5)
    torch.testing.assert_close(weights.cpu(), best.values.softmax(1) * scales[best.indices])


@pytest.mark.parametrize("by_token", [False, True])
def test_deepseek_v4s_routers(gpu, by_token):
    logits, bias, tokens = 8 * torch.randn(3, 12), torch.randn(12), torch.tensor([4, 0, 2])
    table, scores = torch.rand(5, 12).argsort()[:, :3].contiguous(), softplus(logits).sqrt()
    ids, weights = (torch.empty(3, 3, dtype=dtype, device=gpu.device) for dtype in (torch.int32, torch.float32))
    given = ExpertsByToken(table.to(gpu.device), tokens.to(gpu.device)) if by_token else None
    settings = asdict(RouterConfig(3, "sqrtsoftplus", normalizes=True, scale=1.5))
    route(gpu, logits.to(gpu.device), bias.to(gpu.device), ids, weights, by_token=given, **settings)
    expected = table[tokens] if by_token else (scores + bias).topk(3).indices
    chosen = scores.gather(1, expected)
    torch.testing.assert_close((ids.cpu().long(), weights.cpu()), (expected, 1.5 * chosen / chosen.sum(1, True)))


def test_a_wide_router_serves_launch_after_launch(gpu):
    router, logits = torch.randn(6, 2880) / 50, torch.empty(FUSED_TOKENS, 6, device=gpu.device)
    product = router_product(gpu, torch.zeros(FUSED_TOKENS, 2880).bfloat16(), router, None)
    ids, weights = (logits.new_empty((FUSED_TOKENS, 2), dtype=dtype) for dtype in (torch.int32, torch.float32))
    for hidden in torch.randn(2, FUSED_TOKENS, 2880).bfloat16():
        product.hidden.copy_(hidden)
        route(gpu, logits, None, ids, weights, product, **asdict(RouterConfig(2, normalizes=False)))
        expected = (hidden.float() @ router.T).softmax(1).topk(2)
        torch.testing.assert_close((weights.cpu(), ids.cpu().long()), tuple(expected))


@pytest.mark.parametrize("scoring_func", ["sigmoid", "softmax"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf])
def test_logits_that_are_not_finite_give_ids_that_exist(gpu, scoring_func, value):
    logits = torch.full((2, 12), value)
    logits[1, ::2] = 0
    ids, weights = torch.empty(2, 3, dtype=torch.int32, device=gpu.device), torch.empty(2, 3, device=gpu.device)
    settings = {"top_k": 3, "normalizes": True, "scale": 1, "groups": 3, "top_groups": 2, "group_votes": 2}
    route(gpu, logits.to(gpu.device), None, ids, weights, scoring_func=scoring_func, **settings)
    assert set(ids.flatten().tolist()) <= set(range(12))
    assert value == value or weights.isnan().any(1).all()
