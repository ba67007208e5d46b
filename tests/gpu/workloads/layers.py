import torch

from ktransformers.kernels.cpu import native
from ktransformers.kernels.gpu import steps
from ktransformers.kernels.gpu.experts import ExpertKernels, combine, route
from ktransformers.kernels.gpu.matrix import GpuMatrix, Multiplier, Segments
from tests.support import blocks

SILU = (1.0, 0.0, torch.inf, torch.inf, torch.inf, 0.0)
COMMON_TYPES = ["INT4_G128", "Q4_K"]


def _empty(*sizes, dtype=torch.bfloat16):
    return torch.empty(sizes, dtype=dtype)


def _products(gpu, kind):
    data = _empty(16, dtype=torch.uint8)
    matrix = GpuMatrix(Multiplier(gpu, kind, 1, 7168, 2048), data)
    for tokens in (1, 64):
        matrix.linear(_empty(tokens, 2048))
    matrix.multiplier.dequantize(data, 0, 256, torch.bfloat16)

    sizes = [(2048, 7168), (2048, 7168), (7168, 2048)]
    kernels = ExpertKernels([Multiplier(gpu, kind, 64, *size) for size in sizes], [None] * 3, SILU)
    for tokens in (1, 512):
        ids = _empty(8 * tokens, dtype=torch.int32)
        segments = Segments(ids, ids) if tokens == 1 else Segments(ids[:16], None, ids, ids)
        kernels.apply(_empty(tokens, 7168), ids, [[(data, segments)]] * 3, _empty(8 * tokens, 7168))


def common_types(gpu):
    for kind in COMMON_TYPES:
        _products(gpu, kind)


def other_types(gpu):
    for kind in blocks.TYPES:
        if kind not in COMMON_TYPES:
            _products(gpu, kind)


def small_steps(gpu):
    hidden, heads, angles = _empty(4, 1, 7168, dtype=torch.float32), _empty(4, 128, 128), _empty(4, 64).float()
    steps.norm(gpu, hidden, _empty(7168), 1e-6, 0, _empty(4, 1, 7168))
    steps.norm(gpu, heads, _empty(128), 1e-6, 0, heads)
    for pairing in native.Pairing.__members__.values():
        steps.rotate(gpu, heads, angles, angles, pairing)
    steps.store(gpu, _empty(4, 1, 512), _empty(4, 1, 64), _empty(4, dtype=torch.int64), _empty(2, 64, 1, 576))
    steps.apply_gating(gpu, heads, heads, SILU)

    ids, weights = _empty(4, 8, dtype=torch.int32), _empty(4, 8, dtype=torch.float32)
    settings = {"top_k": 8, "normalizes": True, "scale": 2.5, "group_votes": 2}
    for experts, groups, is_sigmoid in ((256, 8, True), (384, 1, True), (512, 1, False)):
        logits = _empty(4, experts, dtype=torch.float32)
        bias = logits[0] if is_sigmoid else None
        route(gpu, logits, bias, ids, weights, is_sigmoid=is_sigmoid, groups=groups, top_groups=4, **settings)
    combine(gpu, _empty(32, 7168), ids, weights, ids, hidden, _empty(4, 7168))


other_types.full = True
