"""The checks that `doctor` runs: those of loading, and every CPU kernel against plain Python on random weights."""

from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import cache, partial

import numpy as np
import torch

from ktransformers import machine
from ktransformers.kernels.cpu import native
from ktransformers.kernels.gpu.attention import GroupedShape, LatentShape, Shape, check_backend, has_flashinfer
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.isa import check_isa
from ktransformers.kernels.self_check import require_close
from ktransformers.runtime.experts.backend import Gating
from ktransformers.weights import types
from ktransformers.weights.loader import check_gpu_linear
from ktransformers.weights.packed import PackedMatrix

Checks = dict[str, Callable[[], object]]  # by name

_FP32_SUMS = 1e-5
_BF16_ROUNDING = 2**-8  # of the weights and the result of one product
_INT8_ACTIVATIONS = 0.03  # which the down projection of integer experts gets. They cost about 0.01.
_EXPERT_TOLERANCES = {"BF16": _FP32_SUMS, "Q4_K": _INT8_ACTIVATIONS, "INT4_G128": _INT8_ACTIVATIONS}
_EXPERTS, _EXPERT_WIDTH = 4, 256
_ROWS = 75  # which end inside a panel
_CPU_BATCHES = (1, 70)  # decode and prefill have kernels of their own
# Each type and tiling takes seconds to compile, so there is one type of each kind, and only the first has all tilings.
_GPU_TYPES = ("INT4_G128", "BF16", "FP8_G128", "Q8_0", "Q4_K", "IQ2_XS", "MXFP4", "NVFP4")
_SHAPES: dict[str, Shape] = {
    "latent": LatentShape(16, 512, 64, 192**-0.5),
    "grouped": GroupedShape(8, 2, 128, 128**-0.5),
}


def checks_for(target: str | Gpu) -> Checks:
    """For an instruction set or a GPU."""
    return _cpu_checks(target) if isinstance(target, str) else _gpu_checks(target)


def _cpu_checks(isa: str) -> Checks:
    cpu = native.Cpu(isa, min(machine.usable_cores(), native.MAX_THREADS))
    checks: Checks = {f"linear {type}": partial(_check_cpu_linear, cpu, type) for type in native.tile_columns()}
    checks |= {f"experts {type}": partial(_check_cpu_experts, cpu, type) for type in _EXPERT_TOLERANCES}
    return checks if isa == "portable" else checks | {"against portable": partial(check_isa, isa)}


def _gpu_checks(gpu: Gpu) -> Checks:
    from ktransformers.kernels.gpu.handoff import SIGNALLINGS, check_signalling
    from ktransformers.kernels.gpu.sparse import checks as sparse

    cpu = native.Cpu(native.supported_isas()[0], 1)
    return {
        **{f"linear {type}": partial(_check_gpu_linear, gpu, cpu, type) for type in _GPU_TYPES},
        "experts INT4_G128": partial(_check_gpu_experts, gpu, cpu, "INT4_G128"),
        **{
            f"{kind} attention by {backend}": partial(check_backend, gpu, [shape], backend)
            for backend in (["triton", "flashinfer"] if has_flashinfer() else ["triton"])
            for kind, shape in _SHAPES.items()
        },
        "indexer": partial(sparse.IndexerCheck(heads=16, width=128, budget=32), gpu),
        "block indexer": partial(sparse.BlockIndexerCheck(heads=4, width=128, budget=2, size=32, local_blocks=1), gpu),
        "compressor": partial(sparse.CompressorCheck(256, size=4, overlaps=True, has_gates=True, has_bias=True), gpu),
        "sparse attention": partial(sparse.AttentionCheck(16, kv_heads=1, widths=(512, 64, 0), budget=48), gpu),
        **{f"hand-off ({way})": partial(check_signalling, gpu, cpu, way) for way in SIGNALLINGS},
    }


def _check_cpu_linear(cpu: native.Cpu, type: str) -> None:
    matrix, values = random_weights(cpu, type, 1, _ROWS, 512)
    for tokens in _CPU_BATCHES:
        x = _random_activations(tokens, matrix.columns)
        _require_close(matrix.linear(x), x.double() @ values[0].T, _FP32_SUMS)


def _check_gpu_linear(gpu: Gpu, cpu: native.Cpu, type: str) -> None:
    matrix, _ = random_weights(cpu, type, 1, _ROWS, 1024)  # enough columns to be split
    for tokens in (1, 40, 140) if type == _GPU_TYPES[0] else (1,):
        check_gpu_linear(gpu, matrix, tokens, _ROWS, _BF16_ROUNDING, "worst row")


def _check_cpu_experts(cpu: native.Cpu, type: str) -> None:
    (gate, up, down), values = _random_experts(cpu, type)
    experts = native.Experts([(gate.native, up.native, down.native)], native.Gating())
    for tokens in _CPU_BATCHES:
        *inputs, expected = _experts_case(values, tokens)
        out = cpu.experts(experts, *(tensor.numpy() for tensor in inputs))
        _require_close(torch.from_numpy(out), expected, _EXPERT_TOLERANCES[type])


def _check_gpu_experts(gpu: Gpu, cpu: native.Cpu, type: str) -> None:
    from ktransformers.kernels.gpu.experts import ExpertKernels, ExpertResults, combine
    from ktransformers.kernels.gpu.inputs import Activations
    from ktransformers.kernels.gpu.matrix import Multiplier, Segments

    matrices, values = _random_experts(cpu, type)
    hidden, topk_ids, topk_weights, expected = _experts_case(values, 2)
    hidden, topk_ids, topk_weights = (x.to(gpu.device) for x in (hidden.bfloat16(), topk_ids.int(), topk_weights))
    expert_map = torch.arange(_EXPERTS, dtype=torch.int32, device=gpu.device)
    on_gpu = [matrix.bytes().to(gpu.device) for matrix in matrices]
    kernels = ExpertKernels([Multiplier(gpu, type, *each.shape) for each in values], [None] * 3, astuple(Gating()))
    results, out = hidden.new_empty((topk_ids.numel(), _EXPERT_WIDTH)), torch.empty_like(hidden)
    kernels.apply(Activations(hidden), on_gpu, Segments(topk_ids.flatten(), expert_map), results)
    combine(gpu, ExpertResults.of(results, topk_ids, topk_weights, expert_map, None), out)
    _require_close(out, expected, 3 * _BF16_ROUNDING)


def _require_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    require_close(f"its result for a batch of {len(expected)}", actual, expected, tolerance, "worst row")


def _random_experts(cpu: native.Cpu, type: str) -> tuple[Sequence[PackedMatrix], Sequence[torch.Tensor]]:
    """The gate, up and down projections, and their values."""
    projections = [random_weights(cpu, type, _EXPERTS, _EXPERT_WIDTH, _EXPERT_WIDTH, seed) for seed in range(3)]
    return [matrix for matrix, _ in projections], [values for _, values in projections]


def _experts_case(values: Sequence[torch.Tensor], tokens: int) -> tuple[torch.Tensor, ...]:
    """Hidden states, `topk_ids` and `topk_weights` for two experts a token, and the right output."""
    hidden, (gate, up, down) = _random_activations(tokens, _EXPERT_WIDTH), (each.mT for each in values)
    scores = np.random.default_rng(tokens).random((tokens, _EXPERTS), np.float32)
    topk_weights, topk_ids = torch.from_numpy(scores).topk(2)
    outputs = (torch.nn.functional.silu(hidden.double() @ gate) * (hidden.double() @ up)) @ down
    chosen = outputs.transpose(0, 1).take_along_dim(topk_ids[..., None], 1)
    return hidden, topk_ids, topk_weights, (chosen * topk_weights[..., None]).sum(1)


def _random_activations(tokens: int, columns: int) -> torch.Tensor:
    """Neither bf16 nor int8 with a scale for each 32 has to round these."""
    codes = np.random.default_rng(tokens).integers(-127, 128, (tokens, columns))
    codes[:, ::32] = 127
    return torch.from_numpy(codes).float() / 128


def random_weights(
    cpu: native.Cpu, type: str, count: int, rows: int, columns: int, seed: int = 0
) -> tuple[PackedMatrix, torch.Tensor]:
    """Packed, and as Python dequantizes them: fp64 [count, rows, columns]."""
    kind, random = types.BY_NAME[type], np.random.default_rng(seed)
    blocks, block_values = _ordinary_blocks(kind.blocks if isinstance(kind, types.RowScaledType) else kind)
    chosen = random.integers(len(blocks), size=(count * rows, columns // kind.block_columns))
    stored, values = blocks[chosen].reshape(count * rows, -1), block_values[torch.from_numpy(chosen)].flatten(1)
    if isinstance(kind, types.RowScaledType):
        scales = random.uniform(0.5, 1, count * rows).astype(np.float32)
        stored, values = kind.join(scales, stored), values * torch.from_numpy(scales)[:, None]
    matrix = PackedMatrix(cpu, kind, count, rows, columns)
    for index, part in enumerate(np.split(stored, count)):
        cpu.pack(matrix.native, index, 0, part)
    return matrix, values.view(count, rows, columns)


@cache
def _ordinary_blocks(kind: types.WeightType) -> tuple[types.Rows, torch.Tensor]:
    """Random bytes, sifted for the blocks whose weights are of a usual size, so that no layout has to be known here."""
    shape = (1 << 19) // kind.block_columns, kind.block_bytes
    blocks = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    if isinstance(kind, types.GroupType) and kind.has_zero_point:  # which is a code, in a byte of its own
        blocks[:, kind.scale_dtype.itemsize] >>= 8 - kind.element.bits
    with np.errstate(all="ignore"):
        values = kind.decode(blocks).double()
    largest = values.abs().amax(1)
    is_ordinary = (largest > 2**-6) & (largest < 2**-2)
    return blocks[is_ordinary.numpy()], values[is_ordinary]
