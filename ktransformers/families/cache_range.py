"""Whether fp16 covers all that a layer can put into its KV cache.

fp16 is eight times as precise as bf16, but ends at 65,504 and loses its precision below 6e-5. Keys and values are
projections of an RMS norm's output, whose length is fixed. So the weights alone bound them, for any input.
"""

from dataclasses import dataclass
from typing import Any

import torch

from ktransformers.families.decoder import child
from ktransformers.operators.attention import KDeepseekV2Attention

_FP16 = torch.finfo(torch.float16)
_HEADROOM = 4  # RoPE adds two channels and may scale them, and the kernels round their inputs
_CHUNK_ROWS = 256


@dataclass(frozen=True)
class _Channels:
    """The magnitude of each of an activation's channels."""

    typical: torch.Tensor
    greatest: torch.Tensor


@torch.no_grad()
def fits_fp16(layer: Any, norm_offset: float) -> bool:
    """`norm_offset` is what the family's norms add to their weights."""
    attention = _Attention(layer, norm_offset)
    cached = attention.cached()
    if not cached.greatest.max() * _HEADROOM <= _FP16.max:
        return False
    is_used = cached.typical > 0
    if (cached.typical[is_used] >= _FP16.smallest_normal).all():
        return True
    # Trained models have dead channels. Rounding those away matters only if what reads them magnifies them again.
    gains = attention.gains() * is_used
    return bool((cached.typical * gains).norm() >= _FP16.smallest_normal * gains.norm())


class _Attention:
    """All is in fp64, where the square of any bf16 is finite."""

    def __init__(self, layer: Any, norm_offset: float) -> None:
        self._module, self._input_norm, self._norm_offset = layer.self_attn, layer.input_layernorm, norm_offset
        self._is_latent = isinstance(self._module, KDeepseekV2Attention)

    def cached(self) -> _Channels:
        """The keys and then the values, or the latent and then the rotated key."""
        module = self._module
        if self._is_latent:
            whole, rank = self._projected(module.kv_a_proj_with_mqa, self._input_norm), module.kv_lora_rank
            first = self._normed(_Channels(whole.typical[:rank], whole.greatest[:rank]), module.kv_a_layernorm)
            second = _Channels(whole.typical[rank:], whole.greatest[rank:])
        else:
            first = self._normed(self._projected(module.k_proj, self._input_norm), child(module, "k_norm"))
            second = self._projected(module.v_proj, self._input_norm)
        return _Channels(torch.cat([first.typical, second.typical]), torch.cat([first.greatest, second.greatest]))

    def gains(self) -> torch.Tensor:
        """How much each cached channel is multiplied by when it is read."""
        module = self._module
        if self._is_latent:
            has_rank = module.q_lora_rank is not None
            source = (module.q_b_proj, module.q_a_layernorm) if has_rank else (module.q_proj, self._input_norm)
            rotated = self._projected(*source).typical.view(module.num_heads, -1)[:, module.qk_nope_head_dim :]
            return torch.cat([_column_norms(module.kv_b_proj), rotated.norm(dim=0)])
        width, heads = module.head_dim, module.config.num_attention_heads
        queries = self._projected(module.q_proj, self._input_norm).typical.view(heads, -1)[:, :width].flatten()
        queries = self._normed(_Channels(queries, queries), child(module, "q_norm")).typical  # without their gates
        by_head = torch.cat([queries, _column_norms(module.o_proj)])
        return by_head.view(-1, module.num_key_value_groups, width).norm(dim=1).flatten()

    def _projected(self, linear: Any, norm: Any) -> _Channels:
        """Of linear(norm(x)). Before its weights, a norm's output has the length sqrt(width)."""
        weights = self._weights(norm)
        chunks = linear.weight.clone().split(_CHUNK_ROWS)  # cloning dequantizes a packed weight
        lengths = torch.cat([(rows.double() * weights).norm(dim=1) for rows in chunks])
        bias = 0 if linear.bias is None else linear.bias.double().abs()
        return _Channels(lengths + bias, lengths * len(weights) ** 0.5 + bias)

    def _normed(self, channels: _Channels, norm: Any) -> _Channels:
        """The norm, if there is one, takes all the channels or each head's."""
        if norm is None:
            return channels
        weights = self._weights(norm)
        groups = channels.typical.view(-1, len(weights))
        typical = groups * (groups.square().mean(1, keepdim=True) + torch.finfo(torch.float64).tiny).rsqrt() * weights
        return _Channels(typical.flatten(), weights.repeat(len(groups)) * len(weights) ** 0.5)

    def _weights(self, norm: Any) -> torch.Tensor:
        return (norm.weight.double() + self._norm_offset).abs()


def _column_norms(linear: Any) -> torch.Tensor:
    chunks = linear.weight.clone().split(_CHUNK_ROWS)
    return torch.stack([rows.double().norm(dim=0) for rows in chunks]).norm(dim=0)
