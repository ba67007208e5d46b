"""Each instruction set's kernels, against what Python makes of the same random inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch

from ktransformers import machine
from ktransformers.errors import KTransformersError
from ktransformers.kernels.cpu import native
from ktransformers.weights import types
from ktransformers.weights.types import TYPES, Rows, WeightType

EXPERTS = 4
WIDTH = 256  # of the experts, inside and out

_CANDIDATE_WEIGHTS = 1 << 19
_GROUP_TYPES = [
    types.group_type(element, columns, dtype, has_zero_points)
    for element in (*types.INTEGERS.values(), types.FP8, types.MXFP4)
    for columns in (32, 64, 128)
    for dtype in (torch.float32, torch.float16, torch.bfloat16)
    for has_zero_points in (False, True)
]
_BY_NAME = TYPES | {kind.name: kind for kind in _GROUP_TYPES}


@dataclass(frozen=True)
class Weights:
    packed: native.Matrix
    values: torch.Tensor  # fp64 [count, rows, columns]


def random_weights(cpu: native.Cpu, type: str, count: int, rows: int, columns: int, seed: int = 0) -> Weights:
    blocks, values = _ordinary_blocks(_BY_NAME[type])
    chosen = np.random.default_rng(seed).integers(len(blocks), size=(count, rows, columns // values.shape[1]))
    packed = native.Matrix(type, count, rows, columns)
    for index in range(count):
        cpu.pack(packed, index, 0, blocks[chosen[index]].reshape(rows, -1))
    return Weights(packed, values[torch.from_numpy(chosen)].flatten(2))


def random_experts(cpu: native.Cpu, type: str) -> list[Weights]:
    """Gate, up and down."""
    return [random_weights(cpu, type, EXPERTS, WIDTH, WIDTH, seed) for seed in range(3)]


def random_activations(tokens: int, columns: int) -> torch.Tensor:
    """Neither bf16 nor int8 with a scale for each 32 has to round these."""
    codes = np.random.default_rng(tokens).integers(-127, 128, (tokens, columns))
    codes[:, ::32] = 127
    return torch.from_numpy(codes).float() / 128


def random_routing(tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids and weights of two experts a token."""
    weights, ids = torch.from_numpy(np.random.default_rng(tokens).random((tokens, EXPERTS), np.float32)).topk(2)
    return ids, weights


def experts_in_torch(
    experts: Sequence[Weights], hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    gate, up, down = (each.values.mT for each in experts)
    outputs = (torch.nn.functional.silu(hidden.double() @ gate) * (hidden.double() @ up)) @ down
    return (outputs.transpose(0, 1).take_along_dim(ids[..., None], 1) * weights[..., None]).sum(1)


def require_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    """For each token, relative to its norm."""
    error = float(((actual.cpu().double() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    if not error <= tolerance:
        raise KTransformersError(
            f"in a batch of {len(expected)}, it differs from torch by {error:.2g}, where {tolerance:.2g} is allowed"
        )


@cache
def _ordinary_blocks(kind: WeightType) -> tuple[Rows, torch.Tensor]:
    """Random bytes, sifted for the blocks whose weights are of a usual size. So no type's layout has to be known."""
    shape = _CANDIDATE_WEIGHTS // kind.block_columns, kind.block_bytes
    blocks = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    if isinstance(kind, types.GroupType) and kind.has_zero_point:  # which is a code, in a byte of its own
        blocks[:, kind.scale_dtype.itemsize] >>= 8 - kind.element.bits
    with np.errstate(all="ignore"):
        values = kind.decode(blocks).double()
    largest = values.abs().amax(1)
    is_ordinary = (largest > 2**-6) & (largest < 2**-2)
    return blocks[is_ordinary.numpy()], values[is_ordinary]


_BATCHES = (1, 70)  # decode and prefill have kernels of their own
_FP32_SUMS = 1e-5
_INT8_ACTIVATIONS = 0.03  # which the down projection of integer experts gets. They cost about 0.01.
_EXPERT_TOLERANCES = {"BF16": _FP32_SUMS, "Q4_K": _INT8_ACTIVATIONS, "INT4_G128": _INT8_ACTIVATIONS}


def cpu_checks(isa: str) -> dict[str, Callable[[], object]]:
    cpu = native.Cpu(isa, min(machine.usable_cores(), native.MAX_THREADS))
    return {
        **{f"linear {type}": partial(_check_linear, cpu, type) for type in native.tile_columns()},
        **{f"experts {type}": partial(_check_experts, cpu, type) for type in _EXPERT_TOLERANCES},
    }


def _check_linear(cpu: native.Cpu, type: str) -> None:
    matrix = random_weights(cpu, type, 1, 75, 512)
    for tokens in _BATCHES:
        x = random_activations(tokens, 512)
        out = cpu.linear(matrix.packed, 0, x.numpy())
        require_close(torch.from_numpy(out), x.double() @ matrix.values[0].T, _FP32_SUMS)


def _check_experts(cpu: native.Cpu, type: str) -> None:
    gate, up, down = experts = random_experts(cpu, type)
    fused = native.Experts([(gate.packed, up.packed, down.packed)], native.Gating())
    for tokens in _BATCHES:
        hidden, (ids, weights) = random_activations(tokens, WIDTH), random_routing(tokens)
        out = cpu.experts(fused, hidden.numpy(), ids.numpy(), weights.numpy())
        expected = experts_in_torch(experts, hidden, ids, weights)
        require_close(torch.from_numpy(out), expected, _EXPERT_TOLERANCES[type])
