"""Attention in plain fp32 torch: the reference, and the last resort."""

import torch

from ktransformers.kernels.gpu.attention.base import Backend, DecodeMetadata, Decoder, Shape
from ktransformers.kernels.gpu.device import Gpu

MAX_SCORES = 1 << 24  # held at once


class TorchDecoder(Decoder):
    def __call__(
        self, queries: torch.Tensor, kv_cache: torch.Tensor, out: torch.Tensor, sinks: torch.Tensor | None = None
    ) -> None:
        shape, metadata = self.shape, self.metadata
        for row, (table, length) in enumerate(zip(metadata.host_block_tables, metadata.host_seq_lens, strict=True)):
            if not length:
                out[row].zero_()
                continue
            cached = kv_cache.index_select(0, metadata.block_tables[row, : len(table)]).flatten(0, 1)[:length]
            keys, values = cached[..., : shape.key_width], cached.narrow(-1, shape.value_start, shape.value_width)
            TorchBackend().prefill(
                self.gpu, queries[row : row + 1], keys, values, out[row : row + 1], shape.scale, shape.window, sinks
            )


class TorchBackend(Backend):
    name = "torch"
    is_capturable = False  # its tensors' shapes follow the lengths

    def decoder(self, shape: Shape, metadata: DecodeMetadata) -> Decoder:
        return TorchDecoder(shape, metadata)

    def prefill(
        self,
        gpu: Gpu,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        out: torch.Tensor,
        scale: float,
        window: int = 0,
        sinks: torch.Tensor | None = None,
        shared_keys: torch.Tensor | None = None,
    ) -> None:
        count, length, kv_heads = len(queries), len(keys), keys.shape[1]
        group, window = queries.shape[1] // kv_heads, window or length
        first = max(length - count - window + 1, 0)
        positions = torch.arange(first, length, device=queries.device)
        step = max(MAX_SCORES // max(group * len(positions), 1), 1)
        for kv_head in range(kv_heads):
            heads = slice(kv_head * group, (kv_head + 1) * group)
            key, value = keys[first:, kv_head].float(), values[first:, kv_head].float()
            if shared_keys is not None:
                key = torch.cat([key, shared_keys[first:].float()], dim=-1)
            for start in range(0, count, step):
                tokens = slice(start, start + step)
                age = positions[-count:][tokens, None, None] - positions
                scores = queries[tokens, heads].float() @ key.T * scale
                scores = scores.masked_fill((age < 0) | (age >= window), -torch.inf)
                lse = scores.logsumexp(-1, keepdim=True)
                if sinks is not None:
                    lse = torch.logaddexp(lse, sinks[heads, None])
                out[tokens, heads].copy_((scores - lse).exp() @ value)
