"""The parts that mix tokens through a state of fixed size. transformers calls all their layers linear attention."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ktransformers.families.layers import LayerBuilder, epsilon_of
from ktransformers.kernels.cpu import native
from ktransformers.runtime.kv_cache.spec import CacheSpec, StateSpec
from ktransformers.runtime.program import Conv, Decay, GatedNorm, Linear, ScanWeights, Slice, Unsupported

_CONV, _RECURRENT = range(2)  # a layer's states
_SILU = ("silu", "swish")


class DeltaInputs(NamedTuple):
    """Projections of a layer's input. The heads of the last four may each span several value heads."""

    queries: Slice  # in key heads, like the keys
    keys: Slice
    values: Slice
    dt: Slice
    beta: Slice
    gate: Slice


@dataclass(frozen=True)
class DeltaNet:
    """A gated delta net, or KDA if it has a `dt` for each channel of a key."""

    project: Callable[[LayerBuilder, Slice], DeltaInputs]
    conv: Conv
    activation: str  # after the convolution
    decay: Decay
    state_shape: tuple[int, int, int]  # value heads, key width, value width
    norm: Any  # a gated one, whose `activation` is SiLU unless it says otherwise
    out_proj: Linear

    def cache_spec(self) -> CacheSpec:
        return _cache_spec(self.conv, self.state_shape)

    def compose(self, build: LayerBuilder, x: Slice, attended: Slice) -> None:
        if (gating := getattr(self.norm, "activation", "silu")) not in (*_SILU, "sigmoid"):
            raise Unsupported(f"has a {gating} gate", self.norm)
        inputs, heads = self.project(build, x), attended.heads(self.state_shape[2])
        qkv = inputs.queries, inputs.keys, inputs.values
        _convolve(build, qkv, self.conv, self.activation)
        build.program.delta_rule(qkv, inputs.dt, inputs.beta, self.decay, (build.layer, _RECURRENT), heads)
        norm = GatedNorm(self.norm.weight, epsilon_of(self.norm), is_sigmoid=gating == "sigmoid")
        build.program.gated_norm(heads, inputs.gate, norm)


@dataclass(frozen=True)
class Mamba2:
    mixer: Any  # the stock one, with a gated norm that takes groups of `group_size`

    @property
    def out_proj(self) -> Linear:
        return self.mixer.out_proj

    def cache_spec(self) -> CacheSpec:
        mixer = self.mixer
        return _cache_spec(mixer.conv1d, (mixer.num_heads, mixer.head_dim, mixer.ssm_state_size))

    def compose(self, build: LayerBuilder, x: Slice, attended: Slice) -> None:
        mixer, program = self.mixer, build.program
        inner, groups = mixer.intermediate_size, mixer.n_groups * mixer.ssm_state_size
        [projected] = build.linears(x, projected=mixer.in_proj)
        gate, convolved, dt = split(projected, inner, mixer.conv_dim, mixer.num_heads)
        _convolve(build, (convolved,), mixer.conv1d, mixer.activation)
        inputs, b, c = split(convolved, inner, groups, groups)
        xbc = inputs.heads(mixer.head_dim), b.heads(mixer.ssm_state_size), c.heads(mixer.ssm_state_size)
        least, most = map(float, mixer.time_step_limit)
        weights = ScanWeights(Decay(mixer.A_log, mixer.dt_bias), mixer.D, (least, most))
        program.selective_scan(xbc, dt, weights, (build.layer, _RECURRENT), attended.heads(mixer.head_dim))
        norm = GatedNorm(mixer.norm.weight, epsilon_of(mixer.norm), norm_before_gate=False)
        program.gated_norm(attended.heads(mixer.norm.group_size), gate, norm)


@dataclass(frozen=True)
class ShortConv:
    """LFM2's: C * conv(B * x), where one projection gives B, C and x."""

    in_proj: Linear
    conv: Conv
    out_proj: Linear

    def cache_spec(self) -> CacheSpec:
        return _cache_spec(self.conv)

    def compose(self, build: LayerBuilder, x: Slice, attended: Slice) -> None:
        [projected] = build.linears(x, projected=self.in_proj)
        b, c, inputs = split(projected, *[attended.width] * 3)
        build.program.multiply(b, inputs, attended)
        _convolve(build, (attended,), self.conv, activation=None)
        build.program.multiply(attended, c, attended)


def split(whole: Slice, *widths: int) -> list[Slice]:
    """The columns of each of its heads, in runs of those widths."""
    return [whole.columns(sum(widths[:number]), width) for number, width in enumerate(widths)]


def _convolve(build: LayerBuilder, parts: tuple[Slice, ...], conv: Conv, activation: str | None) -> None:
    if activation not in (None, *_SILU):
        raise Unsupported("has another activation than SiLU", conv)
    if conv.weight.shape[-1] > native.MAX_KERNEL_SIZE:
        raise Unsupported(f"spans more than {native.MAX_KERNEL_SIZE} tokens", conv)
    build.program.causal_conv(parts, conv, activation is not None, (build.layer, _CONV))


def _cache_spec(conv: Conv, *recurrent: tuple[int, ...]) -> CacheSpec:
    weight = conv.weight
    tail = StateSpec((weight.shape[0], weight.shape[-1]), weight.dtype, weight.device)
    return CacheSpec(
        states=(tail, *(StateSpec(shape, torch.float32, weight.device, "recurrent") for shape in recurrent))
    )
