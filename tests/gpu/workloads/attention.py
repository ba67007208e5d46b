import torch

from ktransformers.kernels.gpu.attention import BLOCK_SIZE, DecodeMetadata, GroupedShape, LatentShape
from ktransformers.kernels.gpu.attention.triton_backend import TritonBackend
from ktransformers.kernels.gpu.matrix import Multiplier

QWEN3 = GroupedShape(32, 4, 128, 0.1)
GPT_OSS = GroupedShape(64, 8, 64, 0.1, window=128, has_sinks=True)
MIMO = GroupedShape(64, 8, 192, 0.1, window=128, has_sinks=True, value_width=128)
UNEQUAL = [GroupedShape(64, 4, 192, 0.1, value_width=128), GroupedShape(32, 4, 64, 0.1, value_width=256)]
OTHERS = [GroupedShape(32, 32, 80, 0.1), GroupedShape(48, 4, 96, 0.1), GroupedShape(16, 1, 256, 0.1)]
GEMMA4_GLOBAL = GroupedShape(16, 2, 512, 1.0)
WINDOWED = [GroupedShape(32, 8, 128, 0.1, window=4096), GroupedShape(16, 8, 256, 0.1, window=1024)]


def _empty(gpu, *sizes):
    return torch.empty(sizes, dtype=torch.bfloat16, device=gpu.device)


def _sinks(gpu, shape):
    return _empty(gpu, shape.heads).float() if shape.has_sinks else None


def _decode(gpu, shape, rows=1, shuffled=None):
    decoder = TritonBackend().decoder(shape, DecodeMetadata(gpu, rows, max_blocks=2048))
    queries, out = _empty(gpu, rows, shape.heads, shape.key_width), _empty(gpu, rows, shape.heads, shape.value_width)
    kv_cache = _empty(gpu, 4, BLOCK_SIZE, shape.kv_heads, shape.row_width)
    decoder(queries, kv_cache, out, _sinks(gpu, shape), shuffled)


def _grouped(gpu, shape):
    _decode(gpu, shape)
    for kind in ("Q4_K", "INT4_G128"):  # of the output projection, whose inputs the merge writes if it can
        layout = Multiplier(gpu, kind, 1, 16, shape.heads * shape.value_width).layout
        if layout.takes_blocks_of(shape.value_width):
            _decode(gpu, shape, shuffled=layout.empty(1))
    widths = [shape.key_width, shape.value_width]
    queries, out = (_empty(gpu, 512, shape.heads, width) for width in widths)
    keys, values = _empty(gpu, 999, shape.kv_heads, shape.row_width).split(widths, -1)
    TritonBackend().prefill(gpu, queries, keys, values, out, shape.scale, shape.window, _sinks(gpu, shape))


def _latent(gpu, heads, key_width=128, value_width=128):
    _decode(gpu, LatentShape(heads, 512, 64, 0.1))
    queries, keys, values = (_empty(gpu, 512, heads, width) for width in (key_width + 64, key_width, value_width))
    TritonBackend().prefill(gpu, queries, keys, values, values, 0.1, shared_keys=_empty(gpu, 512, 64))


def deepseek(gpu):
    _latent(gpu, 128)


def qwen3_and_gpt_oss(gpu):
    _grouped(gpu, QWEN3)
    _grouped(gpu, GPT_OSS)


def mimo(gpu):
    _grouped(gpu, MIMO)


def gemma4(gpu):
    _grouped(gpu, GEMMA4_GLOBAL)


def unequal_widths(gpu):
    for shape in UNEQUAL:
        _grouped(gpu, shape)


def other_models(gpu):
    _latent(gpu, 16)
    _latent(gpu, 20, key_width=192, value_width=256)
    _latent(gpu, 64)
    for shape in OTHERS + WINDOWED:
        _grouped(gpu, shape)


def batches(gpu):
    for rows in (8, 128):
        _decode(gpu, LatentShape(128, 512, 64, 0.1), rows)
        _decode(gpu, QWEN3, rows)


gemma4.full = unequal_widths.full = other_models.full = batches.full = True
