"""Products with packed weights on the GPU, against gguf-py's reading of the same blocks."""

from dataclasses import astuple

import numpy as np
import pytest
import torch

from ktransformers.kernels.cpu import native
from ktransformers.kernels.gpu import matrix as matrices
from ktransformers.kernels.gpu.experts import ExpertKernels, ExpertResults, combine, sort_pairs
from ktransformers.kernels.gpu.inputs import Activations
from ktransformers.kernels.gpu.matrix import GpuMatrix, Multiplier, Projection, Segments, multiply, multiply_gated
from ktransformers.kernels.gpu.streaming import Streamer
from ktransformers.runtime.experts.backend import Gating
from tests.support import blocks

SILU = astuple(Gating())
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


@pytest.mark.parametrize("kind", ["INT4_G128", "Q6_K", "FP8_G32", "NVFP4_G16"])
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


def pretend_multiprocessors(gpu, monkeypatch, count):
    """So many that small matrices are split into as many programs as they can be."""
    monkeypatch.setattr(gpu, "multiprocessors", count)


@pytest.mark.parametrize(("tokens", "multiprocessors"), [(1, 1), (3, 128), (70, 1)])
def test_projections_of_one_type_share_a_launch(gpu, launched, monkeypatch, tokens, multiprocessors):
    pretend_multiprocessors(gpu, monkeypatch, multiprocessors)
    shapes = [("Q4_K", 141), ("Q6_K", 32), ("Q4_K", 64), ("Q8_0", 20), ("Q4_K", 1)]
    linears = [random_linear(gpu, kind, rows, 512) for kind, rows in shapes]
    x, biases = torch.randn(tokens, 512).bfloat16(), [torch.randn(rows) for _, rows in shapes]
    outs = [torch.empty(tokens, rows, dtype=torch.bfloat16, device=gpu.device) for _, rows in shapes]
    projections = [Projection(matrix, bias.to(gpu.device)) for (matrix, _), bias in zip(linears, biases, strict=True)]
    multiply(Activations(x.to(gpu.device)), projections, outs)
    expected = [x.float() @ values.T + bias for (_, values), bias in zip(linears, biases, strict=True)]
    for members in ([0, 2, 4], [1], [3]):
        assert_close(torch.cat([outs[i].cpu() for i in members], 1), torch.cat([expected[i] for i in members], 1))
    assert launched == {"product_kernel": 3, "shuffle_kernel": 2}  # the K-quants have one layout


def test_only_some_projections_have_a_bias(gpu):
    (matrix, values), x, bias = random_linear(gpu, "Q8_0", 32, 128), torch.randn(2, 128).bfloat16(), torch.randn(32)
    outs = torch.empty(2, 2, 32, dtype=torch.bfloat16, device=gpu.device)
    multiply(Activations(x.to(gpu.device)), [Projection(matrix, None), Projection(matrix, bias.to(gpu.device))], outs)
    assert_close(outs, torch.stack([x.float() @ values.T, x.float() @ values.T + bias]))


@pytest.mark.full(but=["Q4_K-Q4_K-Q5_0-352-1-1-1", "INT4_G128-INT4_G128-INT4_G128-256-16-128-1"])
@pytest.mark.parametrize(
    ("gate_kind", "up_kind", "down_kind", "width", "tokens", "multiprocessors", "launches"),
    [
        ("Q4_K", "Q4_K", "Q5_0", 352, 1, 1, 1),  # down's inputs are padded
        ("Q4_K", "Q4_K", "Q6_K", 256, 5, 128, 1),
        ("Q4_K", "Q4_K", "Q6_K", 256, 17, 1, 2),
        ("Q4_K", "Q5_K", "Q6_K", 256, 2, 1, 3),
        ("IQ2_XXS", "IQ2_XXS", "BF16", 77, 2, 128, 1),
        ("INT4_G128", "INT4_G128", "INT4_G128", 256, 16, 128, 1),
        ("NVFP4_G16", "NVFP4_G16", "NVFP4_G16", 80, 2, 128, 1),  # down ends inside a tile
        ("Q4_K", "Q4_K", "INT4_G64", 192, 2, 128, 1),
        ("Q4_K", "Q4_K", "INT4_G128", 256, 2, 1, 2),  # a program has half of what a sum covers
    ],
)
def test_gate_and_up_are_activated_into_the_inputs_of_down(
    gpu, launched, monkeypatch, gate_kind, up_kind, down_kind, width, tokens, multiprocessors, launches
):
    pretend_multiprocessors(gpu, monkeypatch, multiprocessors)
    sizes = [(gate_kind, width, 512), (up_kind, width, 512), (down_kind, 48, width)]
    multipliers, packed, values = zip(
        *(random_matrices(gpu, kind, 1, *size, seed=seed) for seed, (kind, *size) in enumerate(sizes)), strict=True
    )
    gate, up, down = (GpuMatrix(each, data.to(gpu.device)) for each, data in zip(multipliers, packed, strict=True))
    biases = torch.randn(2, width)
    projections = [Projection(matrix, bias.to(gpu.device)) for matrix, bias in zip((gate, up), biases, strict=True)]
    for _ in range(2):  # the counters are ready for the next launch
        x = torch.randn(tokens, 512).bfloat16()
        activations, out = Activations(x.to(gpu.device)), x.new_empty((tokens, 48), device=gpu.device)
        activations.shuffled(gate.layout)
        launched.clear()
        activated = multiply_gated(activations, *projections, SILU, down.layout)
        assert launched.total() == launches
        down.apply(activated, None, out)
        gated, factors = (x.float() @ each[0].T + bias for each, bias in zip(values[:2], biases, strict=True))
        assert_close(out, (torch.nn.functional.silu(gated) * factors) @ values[2][0].T, roundings=3)


@pytest.mark.full
def test_split_columns_give_the_same_bits_on_every_replay(gpu):
    matrix, values = random_linear(gpu, "INT4_G128", 100, 4096)
    inputs = torch.randn(2, 5, 4096).bfloat16() + 1  # a mean, which the raised codes multiply
    x, out = inputs[0].to(gpu.device), torch.empty(5, 100, dtype=torch.bfloat16, device=gpu.device)
    expected = [matrix.linear(each.to(gpu.device)).cpu() for each in inputs]
    assert_close(torch.stack(expected), inputs.float() @ values.T)
    replay = gpu.capture(lambda: matrix.apply(matrix.layout.shuffle(x), None, out))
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
    GpuMatrix(multiplier, resident).apply(multiplier.layout.shuffle(x.to(gpu.device)), None, out, segments)
    assert_close(out, x.float() @ values[0].T)


@pytest.mark.full(but=["Q4_K-False-pairs-2", "INT4_G128-True-sorted-9", "BF16-False-streamed-40"])
@pytest.mark.parametrize(("way", "tokens"), [("pairs", 2), ("sorted", 9), ("sorted", 150), ("streamed", 40)])
@pytest.mark.parametrize(
    ("kind", "is_reordered"), [("Q4_K", False), ("INT4_G128", True), ("BF16", False), ("NVFP4", False)]
)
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

    results, out, pairs = hidden.new_empty((ids.numel(), width)), torch.empty_like(hidden), ids.flatten()

    def pieces(projection, grouped):
        for piece, part in streamer.stream(in_ram[projection], members):
            yield piece, Segments(pairs, None, listed[part], *grouped)

    with no_host_sync():
        x, grouped = Activations(hidden), sort_pairs(pairs, count)
        if way == "streamed":
            kernels.apply_in_pieces(x, pairs, [pieces(projection, grouped) for projection in range(3)], results)
        else:
            segments = Segments(pairs, expert_map) if way == "pairs" else Segments(pairs, None, listed, *grouped)
            kernels.apply(x, resident, segments, results)
        combine(gpu, ExpertResults.of(results, ids, weights, expert_map, rest), out)
    assert_close(out, expected, roundings=3)


@pytest.mark.parametrize("tokens", [1, 19])
def test_each_group_of_the_inputs_has_its_own_matrix(gpu, tokens):
    multiplier, packed, values = random_matrices(gpu, "Q8_0", 3, 24, 64)
    x, out = torch.randn(tokens, 3, 64).bfloat16(), torch.empty(tokens * 3, 24, dtype=torch.bfloat16, device=gpu.device)
    inputs, segments = (
        multiplier.layout.shuffle(x.flatten(0, 1).to(gpu.device)),
        Segments.in_turn(3, tokens, gpu.device),
    )
    GpuMatrix(multiplier, packed.to(gpu.device)).apply(inputs, None, out, segments)
    assert_close(out, torch.einsum("tgc,grc->tgr", x.float(), values).flatten(0, 1), roundings=2)
