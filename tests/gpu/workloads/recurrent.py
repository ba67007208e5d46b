import torch

from ktransformers.kernels.gpu.causal_conv import causal_conv
from ktransformers.kernels.gpu.gate import apply_gate
from ktransformers.kernels.gpu.matrix import Multiplier
from ktransformers.kernels.gpu.norm import RmsNorm
from ktransformers.kernels.gpu.recurrent import delta_rule, selective_scan
from ktransformers.kernels.gpu.states import StateTable


def _empty(*sizes):
    return torch.empty(sizes, dtype=torch.bfloat16)


def _state(gpu, tokens=1):
    return StateTable(gpu, 2, 1, tokens)[1]


def _conv(gpu, parts, size=4, has_bias=False, has_silu=True):
    """`parts` have two tokens."""
    channels = sum(part[0].numel() for part in parts)
    for tokens in (1, 2):
        weights = _empty(channels, 1, size), _empty(channels) if has_bias else None
        causal_conv(gpu, [part[:tokens] for part in parts], *weights, has_silu, _state(gpu, tokens))


def _gate(gpu, values, gate, activation, weights=0, norm_before_gate=True):
    norm = RmsNorm(_empty(weights), 1e-6, 0.0) if weights else None
    for kind in ("Q4_K", "INT4_G128"):
        shuffled = Multiplier(gpu, kind, 1, 16, values[0].numel()).layout.empty(2)
        apply_gate(gpu, values, gate, values, activation, norm, norm_before_gate, shuffled)


def qwen3_5(gpu):
    mixed, heads, out = _empty(2, 64, 128), _empty(2, 1, 32), _empty(2, 32, 128)
    _conv(gpu, [mixed.view(2, 1, -1)])
    delta_rule(gpu, mixed.split([16, 16, 32], 1), heads, heads, _empty(32), _empty(32), _state(gpu), out)
    _gate(gpu, out, out, "silu", 128)
    _gate(gpu, _empty(2, 16, 256), _empty(2, 16, 512)[..., 256:], "sigmoid")
    _gate(gpu, _empty(2, 1, 2048), _empty(2, 1, 1), "sigmoid")


def qwen3_next(gpu):
    *qkv, gate = _empty(2, 16, 768).split([128, 128, 256, 256], 2)
    (beta, dt), out = _empty(2, 16, 4).split(2, 2), _empty(2, 32, 128)
    _conv(gpu, qkv)
    delta_rule(gpu, qkv, dt, beta, _empty(32), _empty(32), _state(gpu), out)
    _gate(gpu, out, gate, "silu", 128)


def kimi_linear(gpu):
    x = _empty(2, 32, 128)
    _conv(gpu, [x] * 3)
    delta_rule(gpu, (x, x, x), x, _empty(2, 1, 32), _empty(32), _empty(4096).float(), _state(gpu), x)
    _gate(gpu, x, x, "sigmoid", 128)


def nemotron_h(gpu):
    for heads, width, size in ((64, 64, 128), (128, 80, 128), (256, 64, 256)):
        inner, out = heads * width, _empty(2, heads, width)
        gate, mixed, dt = _empty(2, 1, 2 * inner + 16 * size + heads).split([inner, inner + 16 * size, heads], 2)
        x, B, C = mixed[:, 0].split([inner, 8 * size, 8 * size], 1)
        xbc = x.unflatten(1, (heads, width)), B.unflatten(1, (8, size)), C.unflatten(1, (8, size))
        _conv(gpu, [mixed], has_bias=True)
        selective_scan(gpu, xbc, dt, *[_empty(heads)] * 3, (0.0, torch.inf), _state(gpu), out)
        _gate(gpu, out.view(2, 8, -1), gate, "silu", inner, norm_before_gate=False)


def lfm2(gpu):
    B, _, x = _empty(2, 1, 3 * 2048).split(2048, 2)
    apply_gate(gpu, x, B, _empty(2, 1, 2048), "identity")
    _conv(gpu, [x], size=3, has_silu=False)


qwen3_next.full = kimi_linear.full = lfm2.full = True
