from dataclasses import astuple

import torch

from ktransformers.kernels.cpu import native
from ktransformers.kernels.gpu import rope
from ktransformers.kernels.gpu.activation import apply_gating
from ktransformers.kernels.gpu.experts import ExpertKernels, ExpertResults, combine
from ktransformers.kernels.gpu.inputs import Activations
from ktransformers.kernels.gpu.matrix import GpuMatrix, Multiplier, Projection, Segments, multiply, multiply_gated
from ktransformers.kernels.gpu.norm import Residual, RmsNorm, add_norm
from ktransformers.kernels.gpu.routing import RouterProduct, route
from ktransformers.runtime.experts.backend import Gating
from tests.support import blocks

SILU = astuple(Gating())
COMMON_TYPES = ["INT4_G128", "Q4_K"]


def _empty(*sizes, dtype=torch.bfloat16):
    return torch.empty(sizes, dtype=dtype)


def _products(gpu, kind):
    data = _empty(16, dtype=torch.uint8)

    def projections(*heights, columns=2048):
        return [Projection(GpuMatrix(Multiplier(gpu, kind, 1, rows, columns), data), None) for rows in heights]

    (wide, _), (narrow, _) = projections(7168, 512)
    narrow.linear(_empty(30, 2048))
    wide.multiplier.dequantize(data, 0, 256, torch.bfloat16)
    narrow.linear(_empty(1, 2048))
    x = Activations(_empty(1, 2048))
    multiply(x, projections(4096, 512, 512), [_empty(1, rows) for rows in (4096, 512, 512)])
    multiply_gated(x, *projections(2048, 2048), SILU, wide.layout)
    multiply_gated(x, None, *projections(2048), SILU, wide.layout)

    sizes = [(2048, 7168), (2048, 7168), (7168, 2048)]
    kernels = ExpertKernels([Multiplier(gpu, kind, 64, *size) for size in sizes], [None] * 3, SILU)
    for tokens in (1, 512):
        ids = _empty(8 * tokens, dtype=torch.int32)
        segments = Segments(ids, ids) if tokens == 1 else Segments(ids, None, ids[:16], ids, ids)
        kernels.apply(Activations(_empty(tokens, 7168)), [data] * 3, segments, _empty(8 * tokens, 7168))


def common_types(gpu):
    for kind in COMMON_TYPES:
        _products(gpu, kind)


def other_types(gpu):
    for kind in blocks.TYPES:
        if kind not in COMMON_TYPES:
            _products(gpu, kind)


def small_steps(gpu):
    hidden, normed = _empty(4, 7168, dtype=torch.float32), _empty(4, 7168)
    ids, weights = _empty(4, 8, dtype=torch.int32), _empty(4, 8, dtype=torch.float32)
    experts = ExpertResults.of(_empty(32, 7168), ids, weights, ids, hidden)
    combine(gpu, experts, normed)
    for kind in COMMON_TYPES:
        shuffled = Multiplier(gpu, kind, 1, 16, 7168).layout.empty(4)
        add_norm(gpu, hidden, Residual([normed], experts), _norm(7168), normed, shuffled)
    x, shuffled = hidden[:, :5120], Multiplier(gpu, "INT4_G128", 1, 16, 5120).layout.empty(4)
    add_norm(gpu, x, Residual([normed]), _norm(5120), normed, shuffled)
    apply_gating(gpu, normed, normed, SILU)

    slots = _empty(4, dtype=torch.int64)
    queries, keys = (rope.Heads(_empty(4, heads, 128), _norm(128), _rope(64, "HALVES")) for heads in (32, 4))
    rope.transform_and_cache(gpu, queries, queries.source, keys, keys.source, slots, _empty(2, 64, 4, 256))
    for pairing in ("NEIGHBOURS", "NEIGHBOURS_TO_HALVES"):
        queries = rope.Heads(_empty(4, 128, 192)[..., 128:], rope=_rope(32, pairing))
        latents = rope.Heads(_empty(4, 1, 576), _norm(512), _rope(32, pairing, first=512))
        rope.transform_and_cache(gpu, queries, queries.source, latents, None, slots, _empty(2, 64, 1, 576))

    settings = {"top_k": 8, "normalizes": True, "scale": 2.5, "group_votes": 2, "top_groups": 4}
    for count, groups, scoring in ((256, 8, "sigmoid"), (384, 1, "sigmoid"), (512, 1, "softmax")):
        logits, router = _empty(4, count, dtype=torch.float32), _empty(count, 7168, dtype=torch.float32)
        bias = logits[0] if scoring == "sigmoid" else None
        for product in (None, RouterProduct(normed, router, None, ids)):
            route(gpu, logits, bias, ids, weights, product, scoring_func=scoring, groups=groups, **settings)
    route(gpu, logits, None, ids, weights, None, _empty(512), scoring_func="softmax", groups=1, **settings)


def _norm(width):
    return RmsNorm(_empty(width), 1e-6, 0.0)


def _rope(pairs, pairing, first=0):
    table = _empty(4, pairs, dtype=torch.float32)
    return rope.Rope(table, table, getattr(native.Pairing, pairing), first)


other_types.full = True
