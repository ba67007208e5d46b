"""Products with packed weights on the GPU, against gguf-py's reading of the same blocks."""

import numpy as np
import pytest
import torch

from ktransformers.kernels.cpu import native
from ktransformers.kernels.gpu import matrix as matrices
from ktransformers.kernels.gpu.experts import ExpertKernels, combine, sort_pairs
from ktransformers.kernels.gpu.matrix import GpuMatrix, Multiplier, Segments
from ktransformers.kernels.gpu.streaming import Streamer
from tests.support import blocks

SILU = (1.0, 0.0, np.inf, np.inf, np.inf, 0.0)
BF16_ROUNDING = 2**-8  # of weights and of results, relative to a row's norm


def random_matrices(gpu, kind, count, rows, columns, is_reordered=False, seed=0):
    """A multiplier, its packed matrices in RAM, and their values."""
    stored = blocks.random_rows(kind, count * rows, columns, seed)
    values = torch.from_numpy(blocks.dequantize(stored, kind).astype(np.float32)).view(count, rows, columns)
    orders = None
    if is_reordered:
        orders = np.stack([np.random.default_rng([seed, i]).permutation(columns) for i in range(count)]).astype("i4")
        values = torch.stack([matrix[:, order.argsort()] for matrix, order in zip(values, orders, strict=True)])
    packed = np.array(blocks.packed(native.Cpu("portable", 1), kind, stored, count, orders))
    return Multiplier(gpu, kind, count, rows, columns, orders), torch.from_numpy(packed).view(count, -1), values


def random_linear(gpu, kind, rows, columns, is_reordered=False):
    multiplier, packed, values = random_matrices(gpu, kind, 1, rows, columns, is_reordered)
    return GpuMatrix(multiplier, packed.to(gpu.device)), values[0]


def ragged_width(kind, about):
    """One that ends inside a step, if the type allows."""
    return about + max(blocks.block_columns(kind), 7)


def assert_close(actual, expected, roundings=1):
    errors = (actual.cpu().double() - expected.double()).norm(dim=-1) / expected.double().norm(dim=-1)
    assert errors.max() < roundings * BF16_ROUNDING


@pytest.mark.parametrize("kind", blocks.TYPES)
def test_every_type_is_read_exactly(gpu, kind):
    matrix, values = random_linear(gpu, kind, 37, ragged_width(kind, 256))
    torch.testing.assert_close(matrix.dequantize(torch.float32).cpu(), values, rtol=0, atol=2e-7 * values.abs().max())


@pytest.mark.parametrize("tokens", [1, pytest.param(16, marks=pytest.mark.full), 70])
@pytest.mark.parametrize("kind", [pytest.param(kind, marks=blocks.marks(kind)) for kind in blocks.TYPES])
def test_linear(gpu, kind, tokens):
    matrix, values = random_linear(gpu, kind, 141, ragged_width(kind, 1024))
    x, bias = torch.randn(tokens, matrix.columns).bfloat16(), torch.randn(141).bfloat16()
    assert_close(matrix.linear(x.to(gpu.device), bias.to(gpu.device)), x.float() @ values.T + bias)


@pytest.mark.parametrize("kind", ["INT4_G128", "Q6_K", "FP8_G32"])
def test_many_tokens_go_through_dequantized_weights(gpu, kind, launched, monkeypatch):
    monkeypatch.setattr(matrices, "_DEQUANTIZED_WEIGHTS", 1)
    matrix, values = random_linear(gpu, kind, 300, ragged_width(kind, 256))
    x, bias = torch.randn(2, 70, matrix.columns).bfloat16(), torch.randn(300).bfloat16()
    assert_close(matrix.linear(x.to(gpu.device), bias.to(gpu.device)), x.float() @ values.T + bias)
    assert launched["dequantize_kernel"] == 2


@pytest.mark.parametrize("kind", ["INT4_G128", "INT4_G32_F16"])
def test_act_order(gpu, kind):
    matrix, values = random_linear(gpu, kind, 40, 384, is_reordered=True)
    x = torch.randn(3, 384).bfloat16()
    assert_close(matrix.linear(x.to(gpu.device)), x.float() @ values.T)
    assert_close(matrix.dequantize(), values)


@pytest.mark.full
def test_split_columns_give_the_same_bits_on_every_replay(gpu):
    matrix, values = random_linear(gpu, "INT4_G128", 100, 4096)
    inputs = torch.randn(2, 5, 4096).bfloat16() + 1  # a mean, which the raised codes multiply
    x, out = inputs[0].to(gpu.device), torch.empty(5, 100, dtype=torch.bfloat16, device=gpu.device)
    expected = [matrix.linear(each.to(gpu.device)).cpu() for each in inputs]
    assert_close(torch.stack(expected), inputs.float() @ values.T)
    replay = gpu.capture(lambda: matrix.apply(matrix.multiplier.shuffle(x), None, out))
    for turn in range(4):
        x.copy_(inputs[turn % 2])
        replay()
        assert torch.equal(out.cpu(), expected[turn % 2])


@pytest.mark.full
def test_an_expert_past_2_to_the_31_bytes(gpu):
    multiplier, packed, values = random_matrices(gpu, "Q4_K", 1, 16, 256)
    place = 2**31 // packed.shape[1] + 1
    resident = torch.empty(place + 1, packed.shape[1], dtype=torch.uint8, device=gpu.device)
    resident[place:] = packed.to(gpu.device)
    x, out = torch.randn(1, 256).bfloat16(), torch.empty(1, 16, dtype=torch.bfloat16, device=gpu.device)
    segments = Segments(*(torch.tensor([number], dtype=torch.int32, device=gpu.device) for number in (0, place)))
    multiplier.multiply(resident, multiplier.shuffle(x.to(gpu.device)), None, out, segments)
    assert_close(out, x.float() @ values[0].T)


@pytest.mark.full(but=["Q4_K-False-pairs-2", "INT4_G128-True-sorted-9", "BF16-False-streamed-40"])
@pytest.mark.parametrize(("way", "tokens"), [("pairs", 2), ("sorted", 9), ("sorted", 150), ("streamed", 40)])
@pytest.mark.parametrize(("kind", "is_reordered"), [("Q4_K", False), ("INT4_G128", True), ("BF16", False)])
def test_experts(gpu, kind, is_reordered, way, tokens, no_host_sync):
    count, width, members = 6, 256, [4, 1, 2, 5]
    multipliers, packed, (gate, up, down) = zip(
        *(random_matrices(gpu, kind, count, width, width, is_reordered and seed < 2, seed) for seed in range(3)),
        strict=True,
    )
    biases = torch.randn(3, count, width) / 4
    hidden, weights = torch.randn(tokens, width).bfloat16(), torch.rand(tokens, 3)
    ids = torch.rand(tokens, count + 1).argsort()[:, :3].int().contiguous()  # `count` is no expert
    rest = gpu.host_zeros((tokens, width), torch.float32).normal_(std=0.01)
    expected = rest.clone()
    for expert in members:
        gated, factors = hidden.float() @ gate[expert].T + biases[0, expert], hidden.float() @ up[expert].T
        result = (torch.nn.functional.silu(gated) * (factors + biases[1, expert])) @ down[expert].T + biases[2, expert]
        expected += result * (weights * (ids == expert)).sum(1, keepdim=True)

    expert_map = torch.tensor([members.index(expert) if expert in members else -1 for expert in range(count + 1)])
    hidden, ids, weights, expert_map, listed = (
        tensor.to(gpu.device) for tensor in (hidden, ids, weights, expert_map.int(), torch.tensor(members).int())
    )
    kernels = ExpertKernels(multipliers, biases.to(gpu.device), SILU)
    resident = [each[members].to(gpu.device) for each in packed]
    in_ram = [[gpu.host_zeros(each.shape, each.dtype).copy_(each)[:, None]] for each in packed]
    streamer = Streamer(gpu, 3 * packed[0].shape[1])

    def pieces(projection):
        if way == "pairs":
            return [(resident[projection], Segments(ids.flatten(), expert_map))]
        grouped = sort_pairs(ids.flatten(), count)
        found = streamer.stream(in_ram[projection], members) if way == "streamed" else [(resident[projection], ...)]
        return ((piece, Segments(listed[part], None, *grouped)) for piece, part in found)

    results, out = hidden.new_empty((ids.numel(), width)), torch.empty_like(hidden)
    with no_host_sync():
        kernels.apply(hidden, ids.flatten(), list(map(pieces, range(3))), results)
        combine(gpu, results, ids, weights, expert_map, rest, out)
    assert_close(out, expected, roundings=3)
