"""The fused experts call, against transformers' own experts modules on gguf-py's dequantized weights."""

import mmap

import numpy as np
import pytest
import torch
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from ktransformers.kernels.cpu import native
from ktransformers.runtime.experts.cpu import cpu_backend, pack_experts
from ktransformers.weights.tensor import LazyTensor
from tests.support import blocks, tiny
from tests.support.topologies import cpu_with_nodes

EXPERTS, HIDDEN = 5, 256


class Stored(LazyTensor):
    def __init__(self, kind, rows, columns, seed):
        super().__init__("test", blocks.BY_NAME[kind], (EXPERTS, rows, columns))
        self.data = blocks.random_rows(kind, EXPERTS * rows, columns, seed)
        self.values = torch.tensor(blocks.dequantize(self.data, kind)).view(self.shape)

    def read(self, start, stop):
        return self.data[start:stop]


class Layer:
    def __init__(self, kinds, width=512, activation="silu", gpt_oss=False, has_gate=True):
        self.gate, self.up = Stored(kinds[0], width, HIDDEN, 1), Stored(kinds[1], width, HIDDEN, 2)
        self.down = Stored(kinds[2], HIDDEN, width, 3)
        sizes = {"hidden_size": HIDDEN, "experts_implementation": "eager"}
        if gpt_oss:
            self.stock = GptOssExperts(
                tiny.config("gpt_oss", num_local_experts=EXPERTS, intermediate_size=width, **sizes)
            )
            self.stock.limit = 1.0
            self.stock.gate_up_proj.data = torch.stack([self.gate.values, self.up.values], 2).flatten(1, 2).mT
            self.stock.down_proj.data = self.down.values.mT
            self.stock.gate_up_proj_bias.data.normal_(std=0.3)
            self.stock.down_proj_bias.data.normal_(std=0.3)
        elif not has_gate:
            sizes |= {"n_routed_experts": EXPERTS, "moe_intermediate_size": width, "mlp_hidden_act": activation}
            self.stock = NemotronHExperts(tiny.config("nemotron_h", **sizes))
            self.stock.up_proj.data, self.stock.down_proj.data = self.up.values, self.down.values
        else:
            sizes |= {"num_local_experts": EXPERTS, "moe_intermediate_size": width, "hidden_act": activation}
            self.stock = Qwen3MoeExperts(tiny.config("qwen3_moe", **sizes))
            self.stock.gate_up_proj.data = torch.cat([self.gate.values, self.up.values], dim=1)
            self.stock.down_proj.data = self.down.values
        self.stock.requires_grad_(False)

    def ours(self, isa=blocks.ISAS[0], threads=2, slices=1, use_kernels=True):
        """The slices are those of so many NUMA nodes."""
        return self.on(
            cpu_with_nodes(isa, threads, [1] * slices) if slices > 1 else native.Cpu(isa, threads), use_kernels
        )

    def on(self, cpu, use_kernels=True):
        projections = [self.gate, self.up, self.down] if self.stock.has_gate else [self.up, self.down]
        matrices = pack_experts(cpu, projections, lambda _: None)
        return cpu_backend(self.stock, matrices, use_kernels)


def batch(tokens, top_k=3):
    return torch.randn(tokens, HIDDEN), torch.rand(tokens, EXPERTS).topk(top_k).indices, torch.rand(tokens, top_k)


def worst_error(actual, expected):
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.parametrize("isa", blocks.ISAS)
@pytest.mark.parametrize("slices", [1, 3])
@pytest.mark.parametrize(
    "kinds",
    [
        *(pytest.param([kind] * 3, marks=blocks.marks(kind)) for kind in blocks.TYPES),
        ["Q4_K", "BF16", "Q6_K"],
        ["F16", "Q5_0", "F32"],
    ],
    ids="-".join,
)
def test_matches_stock_experts(isa, slices, kinds):
    layer = Layer(kinds)
    ours = layer.ours(isa, slices=slices)
    assert ours.native is not None
    # Rounding to int8 costs 0.55% in each of gate and up, and more in their heavy-tailed product.
    limit = 1e-5 if set(kinds).isdisjoint(blocks.INTEGER_TYPES) else 0.025
    for tokens in (1, 7, 150):
        inputs = batch(tokens)
        assert worst_error(ours(*inputs), layer.stock(*inputs)) < limit


@pytest.mark.parametrize(
    ("kind", "width", "expected"),
    [
        ("Q4_K", 512, [256, 256]),
        ("Q6_K", 1536, [512, 512, 512]),
        ("Q8_0", 160, [32] * 5),
        ("F32", 40, [32, 8]),
    ],
)
def test_slices_are_block_aligned_in_pages_of_their_own_and_change_only_rounding(kind, width, expected):
    layer = Layer([kind] * 3, width)
    sliced = layer.ours(slices=3)
    assert [part.columns for part in sliced.matrices[-1].parts] == expected
    matrices = [part for matrix in sliced.matrices for part in matrix.parts]
    addresses = {np.frombuffer(matrix.native, np.uint8).ctypes.data for matrix in matrices}
    assert len(addresses) == len(matrices)
    assert all(address % mmap.PAGESIZE == 0 for address in addresses)
    inputs = batch(20)
    assert worst_error(sliced(*inputs), layer.ours()(*inputs)) < 1e-5


@pytest.mark.parametrize("isa", blocks.ISAS)
@pytest.mark.parametrize("slices", [1, 3])
@pytest.mark.parametrize(
    ("options", "is_fused"),
    [
        ({"gpt_oss": True}, True),
        ({"activation": "gelu_pytorch_tanh"}, True),
        ({"activation": "gelu"}, False),
        ({"activation": "relu"}, True),
        ({"activation": "relu2"}, False),
        ({"activation": "relu2", "has_gate": False}, True),
        ({"activation": "silu", "has_gate": False}, True),
        ({"activation": "gelu", "has_gate": False}, False),
    ],
)
def test_activations_and_biases(isa, slices, options, is_fused):
    layer = Layer(["F32"] * 3, width=100, **options)
    ours = layer.ours(isa, slices=slices)
    assert (ours.native is not None) == is_fused
    hidden, ids, weights = batch(30)
    hidden *= torch.logspace(-2, 3, 30)[:, None]
    assert worst_error(ours(hidden, ids, weights), layer.stock(hidden, ids, weights)) < 1e-4


@pytest.mark.parametrize("isa", blocks.ISAS)
@pytest.mark.parametrize("slices", [1, 3])
def test_quantized_experts_without_a_gate(isa, slices):
    layer = Layer(["F32", "Q5_0", "Q8_0"], width=160, activation="relu2", has_gate=False)
    ours, inputs = layer.ours(isa, slices=slices), batch(150)
    assert worst_error(whole := ours(*inputs), layer.stock(*inputs)) < 0.025
    assert torch.equal(layer.ours(isa, 3, slices)(*(tensor[:1] for tensor in inputs)), whole[:1])


def test_the_biases_of_experts_without_a_gate():
    layer, inputs = Layer(["F32"] * 3, width=100, activation="relu2", has_gate=False), batch(9)
    layer.stock.has_bias = True  # no stock module has both, so the torch op is the reference
    layer.stock.up_proj_bias, layer.stock.down_proj_bias = torch.randn(EXPERTS, 100), torch.randn(EXPERTS, HIDDEN)
    assert worst_error(layer.ours(slices=3)(*inputs), layer.ours(use_kernels=False)(*inputs)) < 1e-5


def test_all_slices_or_none_have_a_gate():
    square = native.Matrix("F32", 2, 32, 32)
    with pytest.raises(ValueError, match="a projection is missing"):
        native.Experts([(square, square, square), (None, square, square)], native.Gating())
    with pytest.raises(ValueError, match="cannot have a gate bias"):
        native.Experts([(None, square, square)], native.Gating(), gate_bias=np.zeros(64, np.float32))


@pytest.mark.parametrize("gpt_oss", [False, True])
def test_the_torch_op_rounds_nothing(gpt_oss):
    layer, inputs = Layer(["Q4_K", "Q5_K", "Q6_K"], gpt_oss=gpt_oss), batch(9)
    assert worst_error(layer.ours(slices=3, use_kernels=False)(*inputs), layer.stock(*inputs)) < 1e-5


@pytest.mark.parametrize("isa", blocks.ISAS)
@pytest.mark.parametrize("kinds", [["Q4_K", "Q4_K", "Q6_K"], ["BF16"] * 3], ids="-".join)
def test_a_token_is_bit_identical_in_any_batch_on_any_threads(isa, kinds):
    layer, inputs = Layer(kinds), batch(200)
    whole = layer.ours(isa, threads=1, slices=3)(*inputs)
    for threads, count in [(2, 1), (3, 2), (7, 5), (4, 130), (16, 200)]:
        part = layer.ours(isa, threads, slices=3)(*(tensor[-count:] for tensor in inputs))
        assert torch.equal(part, whole[-count:])


def test_a_prompt_longer_than_one_pass():
    layer, inputs = Layer(["F32"] * 3, width=32), batch(4096 + 3)
    assert worst_error(layer.ours()(*inputs), layer.stock(*inputs)) < 1e-5


@pytest.mark.parametrize("use_kernels", [True, False])
def test_skipped_and_repeated_experts_and_no_tokens(use_kernels):
    layer = Layer(["F32"] * 3, width=32)
    ours = layer.ours(use_kernels=use_kernels)
    hidden, _, weights = batch(3)
    ids = torch.tensor([[1, EXPERTS, 0], [2, 2, 2], [EXPERTS] * 3])
    expected = layer.stock(hidden, ids % EXPERTS, weights * (ids != EXPERTS))
    torch.testing.assert_close(ours(hidden, ids, weights), expected)
    assert not ours(hidden[2:], ids[2:], weights[2:]).any()
    assert ours(*batch(0)).shape == (0, HIDDEN)
