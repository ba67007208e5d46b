import torch

from ktransformers.kernels.cpu import native
from ktransformers.kernels.gpu import residual_streams, rope
from ktransformers.kernels.gpu.activation import apply_sigmoid
from ktransformers.kernels.gpu.attention import BLOCK_SIZE
from ktransformers.kernels.gpu.causal_conv import causal_conv
from ktransformers.kernels.gpu.gate import apply_gate, ngram_gate
from ktransformers.kernels.gpu.norm import Residual, RmsNorm, add_norm, layer_norm
from ktransformers.kernels.gpu.recurrent import delta_rule
from ktransformers.kernels.gpu.routing import ExpertsByToken, route
from ktransformers.kernels.gpu.sparse import indexer
from ktransformers.kernels.gpu.sparse.attention import Recent, Selected, attend
from ktransformers.kernels.gpu.sparse.compressor import compress
from ktransformers.kernels.gpu.sparse.contexts import ContextTable
from ktransformers.kernels.gpu.states import StateTable

CONTEXT = 131_072
PROMPT = 512  # tokens, which are too many to split their keys


def _empty(*sizes):
    return torch.empty(sizes, dtype=torch.bfloat16)


def _exact(*sizes):
    return torch.empty(sizes, dtype=torch.float32)


def _cache(gpu, heads, width, tokens_per_row=1):
    return ContextTable(gpu, PROMPT, 16).of(_empty(2, -(-BLOCK_SIZE // tokens_per_row), heads, width), tokens_per_row)


def _state(gpu):
    return StateTable(gpu, 2, 1, 1)[1]


def _select(gpu, heads, budget, tokens_per_row=1, is_weighted=True):
    keys, weights = _cache(gpu, 1, 128, tokens_per_row), _empty(1, 1, heads) if is_weighted else None
    indexer.select(gpu, _empty(1, heads, 128), weights, keys, CONTEXT, _exact(1, 1, budget))


def _attend(gpu, heads, width, recent, selected, sinks=None, rope_width=0):
    for tokens in (1, PROMPT):
        queries, turned = _empty(tokens, heads, width), _empty(tokens, heads, rope_width) if rope_width else None
        attend(gpu, queries, recent, selected, 0.1, torch.empty_like(queries), sinks, turned)


def _compress(gpu, width, size, overlaps=False, pairs=0):
    """With `pairs`, Qwen's mean."""
    values, cache, table = _empty(1, 1, width * (1 + overlaps)), _cache(gpu, 1, width, size), _exact(1, pairs or 32)
    gating = (None, None, (table, table)) if pairs else (values, _exact(size, values.shape[2]), None)
    entries = compress(gpu, values, *gating, overlaps, _state(gpu), cache)
    rotation = rope.Rope(table, table, native.Pairing.HALVES, 0 if pairs else width - 64)
    heads = rope.Heads(entries.pooled, RmsNorm(_exact(width), 1e-6, 0.0), rotation)
    rope.cache_rows(gpu, heads, None, entries.slots, cache.rows)


def _hyper_connection(gpu, width):
    streams, mixes, blended = _exact(1, 4, width), _exact(1, 1, 20), _empty(1, 1, width)
    weights = _exact(24, 4 * width), _exact(24), _exact(3)
    residual_streams.hyper_connection(gpu, streams, *weights, 1e-6, 1e-6, 20, mixes, blended)
    residual_streams.update_streams(gpu, streams, blended, *mixes.split([4, 16], 2))


def deepseek_v32(gpu):
    layer_norm(gpu, _empty(1, 1, 128), _empty(128), _empty(128), 1e-6)
    _select(gpu, 64, 2048)
    _attend(gpu, 128, 512, None, Selected(_cache(gpu, 1, 576), _exact(PROMPT, 1, 2048)), rope_width=64)


def deepseek_v4(gpu):
    for width, size in ((512, 4), (512, 128), (128, 4)):
        _compress(gpu, width, size, overlaps=size == 4)
    _select(gpu, 64, 512, 4)
    window, entries = Recent(_cache(gpu, 1, 512), 128), _exact(PROMPT, 1, 512)
    for selected in (None, Selected(_cache(gpu, 1, 512, 4), entries), Selected(_cache(gpu, 1, 512, 128), None)):
        _attend(gpu, 64, 512, window, selected, _exact(64))
    for width in (4096, 7168):
        _hyper_connection(gpu, width)
    by_token = ExpertsByToken(torch.empty(16, 6, dtype=torch.int64), torch.empty(1, dtype=torch.int64))
    settings = {"top_k": 6, "normalizes": True, "scale": 1.5, "groups": 1, "top_groups": 1, "group_votes": 1}
    chosen = torch.empty(1, 6, dtype=torch.int32), _exact(1, 6)
    route(gpu, _exact(1, 256), None, *chosen, by_token=by_token, scoring_func="sqrtsoftplus", **settings)


def glm5_next(gpu):
    _compress(gpu, 128, 4)
    _select(gpu, 32, 512, 4)
    latents, x = _cache(gpu, 1, 512), _empty(1, 64, 128)
    _attend(gpu, 64, 512, Recent(latents, tokens_per_entry=4), Selected(latents, _exact(PROMPT, 1, 512), 4))
    delta_rule(gpu, (x, x, x), x, _empty(1, 1, 64), _exact(64), _exact(8192), _state(gpu), x, lower_bound=-5)


def qwen4(gpu):
    _compress(gpu, 128, 4, pairs=32)
    _select(gpu, 4, 512, 4, is_weighted=False)
    cache = _cache(gpu, 2, 512)
    _attend(gpu, 24, 256, Recent(cache, tokens_per_entry=4), Selected(cache, _exact(PROMPT, 1, 512), 4))

    streams, normed, blended = _exact(2, 4, 2560), _empty(2, 4, 2560), _empty(2, 1, 2560)
    whole = normed.view(2, 1, -1)
    rope.transform(gpu, rope.Heads(streams, RmsNorm(_empty(4, 2560), 1e-6, 1.0)), normed)
    apply_sigmoid(gpu, _empty(2, 1, 320), 0.25, 1, is_silu=True)
    apply_gate(gpu, whole, whole, whole, "sigmoid")
    residual_streams.mean_of_streams(gpu, normed, blended)
    residual_streams.update_streams(gpu, streams, blended, _empty(2, 1, 4), None)
    ngram_gate(gpu, normed, normed, blended)
    for tokens in (1, 2):
        causal_conv(gpu, [whole[:tokens]], _empty(10240, 1, 4), None, True, _state(gpu), dilation=3)
    add_norm(gpu, streams.flatten(1), Residual([whole[:, 0]] * 2))


def minimax_m3(gpu):
    entries = _exact(PROMPT, 4, 16)
    indexer.select_blocks(gpu, _empty(1, 4, 128), _cache(gpu, 1, 128), CONTEXT, 128, 1, entries[:1])
    _attend(gpu, 64, 128, None, Selected(_cache(gpu, 4, 256), entries, 128))


deepseek_v32.full = deepseek_v4.full = glm5_next.full = qwen4.full = minimax_m3.full = True
