"""Every target's kernels against gguf-py and fp64: natively where this CPU has the target, and otherwise emulated."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from ktransformers.kernels.cpu import native
from tests.support import blocks

TARGETS = ["amx", "avx512", "avx_vnni", "avx2", "neon", "portable", "portable on Arm"]
every_target = pytest.mark.parametrize("target", TARGETS)
every_type = pytest.mark.parametrize("kind", blocks.TYPES)
# The others share these kernels with one of them, or run in tests/kernels on any x86 machine.
every_foreign_base = pytest.mark.parametrize("target", ["avx512", "neon", "portable on Arm"])


class Native:
    def __init__(self, isa, bf16_products):
        self.cpu = native.Cpu(isa, 1, bf16_products=bf16_products)

    def multiply(self, kind, stored, x):
        return self.cpu.linear(blocks.packed(self.cpu, kind, stored), 0, x)

    def dequantize(self, kind, stored):
        return self.cpu.dequantize(blocks.packed(self.cpu, kind, stored), 0, np.arange(len(stored)))


@pytest.fixture
def kernels(emulated):
    def find(target, bf16_products=False):
        runs_here = target in blocks.ISAS and (not bf16_products or native.has_bf16_products(target))
        return Native(target, bf16_products) if runs_here else emulated(target, bf16_products)

    return find


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def width(kind, at_least):
    step = 17 if kind in blocks.FLOAT_TYPES else blocks.block_columns(kind)
    return -(-at_least // step) * step


@every_target
@every_type
def test_dequantizing_equals_gguf_py(kernels, target, kind):
    stored = blocks.random_rows(kind, 37, width(kind, 300))
    np.testing.assert_array_equal(kernels(target).dequantize(kind, stored), blocks.dequantize(stored, kind))


@every_target
def test_every_half_float_is_read_exactly(kernels, target):
    halves = np.arange(1 << 16, dtype=np.uint16).reshape(-1, 64)
    np.testing.assert_array_equal(kernels(target).dequantize("F16", halves.view(np.uint8)), halves.view(np.float16))


@every_target
def test_every_fp8_value_is_read_exactly_and_a_nan_is_not_hidden(kernels, target):
    stored = np.arange(256, dtype=np.uint8).repeat(36).reshape(256, 36)
    stored[:, :4] = np.float32([3]).view(np.uint8)
    expected = 3 * torch.arange(256).byte().view(torch.float8_e4m3fn).float()
    np.testing.assert_array_equal(kernels(target).dequantize("FP8_G32", stored)[:, 5], expected)


@every_target
@every_type
def test_ragged_products_are_right_and_the_same_in_any_batch(kernels, target, kind):
    """Three panels, the last one short; a strip and a bit; tokens on both sides of every block and threshold."""
    columns = width(kind, 280)
    stored, x = blocks.random_rows(kind, 37, columns), normal(35, columns)
    whole = kernels(target).multiply(kind, stored, x)
    blocks.check_product(whole, kind, stored, x)
    for count in [1, 2, 5, 7, 8, 17]:
        np.testing.assert_array_equal(kernels(target).multiply(kind, stored, x[-count:]), whole[-count:])


@every_target
@pytest.mark.parametrize("kind", ["BF16", "Q4_K", "Q6_K", "Q5_0"])
def test_the_largest_product(kernels, target, kind):
    stored, x = blocks.random_rows(kind, 128, 512), normal(96, 512)
    blocks.check_product(kernels(target).multiply(kind, stored, x), kind, stored, x)


@every_target
@pytest.mark.parametrize("kind", blocks.INTEGER_TYPES)
def test_extreme_codes_overflow_nothing(kernels, target, kind):
    patterns = [[1], [-1], [1, 1, -1, -1], [1, -1], [1] * 16 + [-1] * 16, [1e30]]
    x = np.array([np.resize(pattern, 256) for pattern in patterns * 2], np.float32) * 0.001
    fills = [0x00, 0xFF, 0x80, 0x7F, 0x77, 0x88]
    stored = np.concatenate([blocks.random_rows(kind, 2, 256, fill=fill) for fill in fills])
    for batch in [*np.split(x[:6], 6), x[:2], x[:6], x]:
        blocks.check_product(kernels(target).multiply(kind, stored, batch), kind, stored, batch)


@every_target
@pytest.mark.parametrize("kind", [pytest.param(kind, marks=blocks.marks(kind)) for kind in blocks.TYPES])
@pytest.mark.parametrize("tokens", [3, 9])
def test_a_non_finite_activation_spoils_its_own_token_and_no_other(kernels, target, kind, tokens):
    for value in [np.nan, np.inf, -np.inf]:
        x = np.ones((tokens, 256), np.float32)
        x[-1, 40], x[0] = value, 0
        out = kernels(target).multiply(kind, blocks.random_rows(kind, 16, 256), x)
        assert np.isfinite(out[:-1]).all()
        assert not np.isfinite(out[-1]).any()
        assert (out[0] == 0).all()


@pytest.mark.parametrize("kind", blocks.INTEGER_TYPES)
def test_integer_tiles_give_the_bits_of_vnni(kernels, kind):
    stored, x = blocks.random_rows(kind, 20, 512), normal(19, 512)
    np.testing.assert_array_equal(*(kernels(target).multiply(kind, stored, x) for target in ("amx", "avx512")))


@pytest.mark.parametrize("target", ["amx", "avx512"])
@every_type
def test_bf16_products_keep_their_bound(kernels, target, kind):
    """Each factor is off by at most 2^-8 of itself."""
    columns = width(kind, 280)
    stored = blocks.random_rows(kind, 37, columns)
    weights = blocks.dequantize(stored, kind).astype(np.float64)
    for tokens in [1, 7, 9, 67]:
        x = normal(tokens, columns)
        seen = blocks.as_the_kernel_sees(x, kind)
        out = kernels(target, bf16_products=True).multiply(kind, stored, x)
        assert (np.abs(out - seen @ weights.T) <= 2.0**-7 * np.abs(seen) @ np.abs(weights).T).all()
        rounds = kind not in ("F32", "F16") and (kind not in blocks.INTEGER_TYPES or (target, tokens) == ("amx", 67))
        assert rounds != np.array_equal(out, kernels(target).multiply(kind, stored, x))


@pytest.mark.parametrize(("target", "kind"), [("amx", "Q4_K"), ("amx", "BF16"), ("amx", "FP8_G64"), ("avx512", "BF16")])
def test_bf16_products_round_to_nearest_and_nothing_else(kernels, target, kind):
    stored, x = blocks.random_rows(kind, 50, 512), normal(90, 512)
    factors = blocks.as_the_kernel_sees(x, kind), blocks.dequantize(stored, kind)
    left, right = (torch.tensor(factor).float().bfloat16().double() for factor in factors)
    out = kernels(target, bf16_products=True).multiply(kind, stored, x)
    np.testing.assert_allclose(out, left @ right.T, atol=1e-5, rtol=0)


@every_foreign_base
def test_the_row_kernels(emulated, target):
    driver, values, others = emulated(target), 10 * normal(160), normal(160, seed=1)
    gated = functional.silu(torch.tensor(values).double()) * torch.tensor(others)
    np.testing.assert_allclose(driver.call("gate", values, others), gated, rtol=1e-5)
    normalized = functional.rms_norm(torch.tensor(values[:77]), [77], torch.tensor(others[:77]), 0)
    np.testing.assert_allclose(driver.call("normalize", values[:77], others), normalized, rtol=1e-6)
    spread = others * 10.0 ** np.linspace(-9, 4, 160, dtype=np.float32)
    np.testing.assert_array_equal(driver.call("through_halves", spread), spread.astype(np.float16))


@every_foreign_base
@pytest.mark.parametrize(("rows", "columns", "is_transposed"), [(13, 112, 0), (1, 37, 1), (11, 37, 1)])
def test_dense_products(emulated, target, rows, columns, is_transposed):
    left, right = normal(rows, 48), normal(48, columns, seed=1)
    out = emulated(target).call(
        "multiply_dense", rows, 48, columns, is_transposed, left, right.T if is_transposed else right
    )
    np.testing.assert_allclose(out.reshape(rows, -1), left.astype(np.float64) @ right, atol=1e-5)


@every_foreign_base
@pytest.mark.parametrize(("rows", "size", "spread"), [(3, 32, 1), (55, 48, 1), (30, 256, 1), (30, 16, 6)])
def test_attention(emulated, target, rows, size, spread):
    queries = normal(rows, size) * spread**2 / size**0.5
    keys, values = normal(2, 150, size, seed=1).astype(np.float16)
    visible = np.array([(max(0, end - 100), end) for end in range(151 - rows, 151)])
    out = emulated(target).call("attend", size, queries, keys, values, visible)
    mask = torch.tensor((visible[:, :1] <= np.arange(150)) & (np.arange(150) < visible[:, 1:]))
    parts = (torch.tensor(part).double() for part in (queries, keys, values))
    expected = functional.scaled_dot_product_attention(*parts, mask, scale=np.log(2))
    np.testing.assert_allclose(out.reshape(rows, -1), expected, atol=1e-5 * spread**2)


@every_foreign_base
@pytest.mark.parametrize(("heads", "size", "count"), [(64, 272, 64), (16, 48, 37)])
def test_the_kernels_of_sparse_attention(emulated, target, heads, size, count):
    queries, weights = normal(heads, size) / size**0.5, normal(heads, seed=2)
    keys = normal(count, size, seed=1).astype(np.float16)
    products = queries.astype(np.float64) @ keys.T
    scores = emulated(target).call("score_entries", size, queries, weights, keys)
    np.testing.assert_allclose(scores[:count], weights @ products.clip(0), atol=1e-4)
    out = emulated(target).call("attend_by_heads", size, queries, keys)
    np.testing.assert_allclose(out.reshape(heads, -1), 2**products @ keys / (2**products).sum(1)[:, None], atol=1e-5)


@every_foreign_base
@pytest.mark.parametrize(("tokens", "width"), [(1, 128), (35, 38)])
def test_the_recurrent_kernels(emulated, target, tokens, width):
    """One input stands for all of a step's, and its first column for those that are one number."""
    x, initial, weights = normal(tokens, width), normal(width, width, seed=1), normal(width, 4, seed=2)
    rows, tail = torch.tensor(x).double(), initial[:, :4].copy()

    def check(call, outs, state):
        expected = torch.cat([*outs, state.flatten()])
        np.testing.assert_allclose(emulated(target).call(*call), expected, atol=1e-5 * expected.abs().max())

    inputs = torch.cat([torch.tensor(tail), rows.T], dim=1)
    convolved = functional.conv1d(inputs[:, 1:], torch.tensor(weights).double()[:, None], groups=width)
    check(("convolve", width, x, weights, tail), functional.silu(convolved).T, inputs[:, -4:])

    state, outs = torch.tensor(initial).double(), []
    for row in rows:
        state, key = state * (-0.1 * functional.softplus(row)).exp()[:, None], row / row.norm()
        state = state + torch.outer(key, row[0].sigmoid() * (row - key @ state))
        outs.append(key @ state / width**0.5)
    check(("apply_delta_rule", width, x, initial), outs, state)

    state, outs = torch.tensor(initial).double(), []
    for row in rows:
        dt = functional.softplus(row[0])
        state = state * (-0.1 * dt).exp() + torch.outer(dt * row, row)
        outs.append(state @ row + 2 * row)
    check(("selective_scan", width, x, initial), outs, state)
