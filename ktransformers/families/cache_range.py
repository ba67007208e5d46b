"""Whether fp16 covers all that a layer can put into its KV cache.

fp16 is eight times as precise as bf16, but ends at 65,504 and loses its precision below 6e-5. Keys and values are
projections of an RMS norm's output, whose length is fixed. So the weights alone bound them, for any input.
"""

from dataclasses import dataclass

import torch

from ktransformers.families.layers import GroupedAttention, LatentAttention, Norm
from ktransformers.runtime.program import Linear

Attention = GroupedAttention | LatentAttention

_FP16 = torch.finfo(torch.float16)
_HEADROOM = 4  # RoPE adds two channels and may scale them, and the kernels round their inputs
_CHUNK_ROWS = 256


@dataclass(frozen=True)
class _Channels:
    """The magnitude of each of an activation's channels."""

    typical: torch.Tensor
    greatest: torch.Tensor


@torch.no_grad()
def fits_fp16(described: Attention, input_norm: Norm, norm_offset: float) -> bool:
    """`norm_offset` is what the family's norms add to their weights."""
    attention = _Bounds(described, input_norm, norm_offset)
    cached = attention.cached()
    if not cached.greatest.max() * _HEADROOM <= _FP16.max:
        return False
    if described.indexer is not None and not normed_keys_fit(described.indexer.key_norm, norm_offset):
        return False
    is_used = cached.typical > 0
    if (cached.typical[is_used] >= _FP16.smallest_normal).all():
        return True
    # Trained models have dead channels. Rounding those away matters only if what reads them magnifies them again.
    gains = attention.gains() * is_used
    return bool((cached.typical * gains).norm() >= _FP16.smallest_normal * gains.norm())


def normed_keys_fit(norm: Norm, norm_offset: float) -> bool:
    """For keys that come straight from a norm, as an indexer's do. It may be a LayerNorm."""
    weights = (norm.weight.double() + norm_offset).abs()
    bias = 0 if (stored := getattr(norm, "bias", None)) is None else stored.double().abs()
    greatest = (weights * len(weights) ** 0.5 + bias).max()
    return bool(greatest * _HEADROOM <= _FP16.max and weights.max() >= _FP16.smallest_normal)


class _Bounds:
    """All is in fp64, where the square of any bf16 is finite."""

    def __init__(self, attention: Attention, input_norm: Norm, norm_offset: float) -> None:
        self._attention, self._input_norm, self._norm_offset = attention, input_norm, norm_offset

    def cached(self) -> _Channels:
        """The keys and then the values, or the latent and then the rotated key."""
        attention = self._attention
        if isinstance(attention, LatentAttention):
            mla = attention.module
            whole, rank = self._projected(mla.kv_a_proj_with_mqa, self._input_norm), mla.kv_lora_rank
            first = self._normed(_Channels(whole.typical[:rank], whole.greatest[:rank]), mla.kv_a_layernorm)
            second = _Channels(whole.typical[rank:], whole.greatest[rank:])
        else:
            first = self._normed(self._projected(attention.module.k_proj, self._input_norm), attention.k_norm)
            values, scale = self._projected(attention.value_proj, self._input_norm), abs(attention.value_scale)
            values = self._normed(values, attention.v_norm, attention.cache_spec().paged[0].value_width)
            second = _Channels(values.typical * scale, values.greatest * scale)
        return _Channels(torch.cat([first.typical, second.typical]), torch.cat([first.greatest, second.greatest]))

    def gains(self) -> torch.Tensor:
        """How much each cached channel is multiplied by when it is read."""
        attention = self._attention
        if isinstance(attention, LatentAttention):
            mla = attention.module
            source = (mla.q_proj, self._input_norm) if mla.q_lora_rank is None else (mla.q_b_proj, mla.q_a_layernorm)
            rotated = self._projected(*source).typical.view(mla.num_heads, -1)[:, mla.qk_nope_head_dim :]
            return torch.cat([_column_norms(mla.kv_b_proj), rotated.norm(dim=0)])
        spec, outputs = attention.cache_spec().paged[0], _column_norms(attention.out_proj)
        queries = self._projected(attention.module.q_proj, self._input_norm).typical
        queries = queries.view(len(outputs) // spec.value_width, -1)[:, : spec.key_width].flatten()  # without the gates
        queries = self._normed(_Channels(queries, queries), attention.q_norm).typical
        by_head = (queries, spec.key_width), (outputs, spec.value_width)
        return torch.cat([gains.view(spec.kv_heads, -1, width).norm(dim=1).flatten() for gains, width in by_head])

    def _projected(self, linear: Linear, norm: Norm) -> _Channels:
        """Of linear(norm(x)). Before its weights, a norm's output has the length sqrt(width)."""
        weights = self._weights(norm)
        chunks = linear.weight.clone().split(_CHUNK_ROWS)  # cloning dequantizes a packed weight
        lengths = torch.cat([(rows.double() * weights).norm(dim=1) for rows in chunks])
        bias = 0 if (stored := getattr(linear, "bias", None)) is None else stored.double().abs()
        return _Channels(lengths + bias, lengths * len(weights) ** 0.5 + bias)

    def _normed(self, channels: _Channels, norm: Norm | None, width: int = 0) -> _Channels:
        """The norm, if there is one, takes all the channels or each head's. One without weights takes `width`."""
        if norm is None:
            return channels
        weights = self._weights(norm) if hasattr(norm, "weight") else channels.typical.new_ones(width)
        groups = channels.typical.view(-1, len(weights))
        typical = groups * (groups.square().mean(1, keepdim=True) + torch.finfo(torch.float64).tiny).rsqrt() * weights
        return _Channels(typical.flatten(), weights.repeat(len(groups)) * len(weights) ** 0.5)

    def _weights(self, norm: Norm) -> torch.Tensor:
        return (norm.weight.double() + self._norm_offset).abs()


def _column_norms(linear: Linear) -> torch.Tensor:
    chunks = linear.weight.clone().split(_CHUNK_ROWS)
    return torch.stack([rows.double().norm(dim=0) for rows in chunks]).norm(dim=0)
