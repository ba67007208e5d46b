"""A GPU program's attention steps: they add the new tokens to the pages, and attend."""

import torch

from ktransformers.kernels.gpu import steps
from ktransformers.kernels.gpu.attention import Backend, GroupedShape, LatentShape
from ktransformers.runtime.gpu.frame import Frame, Span

_EXPANDED_VALUES = 1 << 27  # of keys and values at a time, for as many heads as that allows


def attend_grouped(
    frame: Frame,
    backend: Backend,
    shape: GroupedShape,
    pages: torch.Tensor,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    sinks: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    gpu = frame.pool.gpu
    steps.store(gpu, keys, values, frame.slots, pages)
    if frame.decoders:
        return frame.decoders[shape](queries, pages, out, sinks)
    for span in frame.spans:
        keys, values = _gathered(pages, span).chunk(2, dim=-1)
        backend.prefill(gpu, queries[span.rows], keys, values, out[span.rows], shape.scale, shape.window, sinks)


def attend_latent(
    frame: Frame,
    backend: Backend,
    shape: LatentShape,
    pages: torch.Tensor,
    queries: torch.Tensor,
    latents: torch.Tensor,
    up: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """`up` is [heads, plain + value, rank]: each head's W_k, then its W_v."""
    steps.store(frame.pool.gpu, latents[..., : shape.rank], latents[..., shape.rank :], frame.slots, pages)
    if frame.decoders:
        return _absorbed(frame, shape, pages, queries, up, out)
    for span in frame.spans:
        _expanded(frame, backend, shape, _gathered(pages, span)[:, 0], queries[span.rows], up, out[span.rows])


def _absorbed(
    frame: Frame, shape: LatentShape, pages: torch.Tensor, queries: torch.Tensor, up: torch.Tensor, out: torch.Tensor
) -> None:
    plain = queries.shape[-1] - shape.rope
    absorbed = queries.new_empty((frame.tokens, shape.heads, shape.row_width))
    torch.bmm(queries[..., :plain].transpose(0, 1), up[:, :plain], out=absorbed[..., : shape.rank].transpose(0, 1))
    absorbed[..., shape.rank :] = queries[..., plain:]
    attended = queries.new_empty((frame.tokens, shape.heads, shape.rank))
    frame.decoders[shape](absorbed, pages, attended)
    torch.bmm(attended.transpose(0, 1), up[:, plain:].mT, out=out.transpose(0, 1))


def _expanded(
    frame: Frame,
    backend: Backend,
    shape: LatentShape,
    cached: torch.Tensor,
    queries: torch.Tensor,
    up: torch.Tensor,
    out: torch.Tensor,
) -> None:
    latents, rotated = cached.tensor_split([shape.rank], dim=-1)
    step = max(1, _EXPANDED_VALUES // (len(cached) * up.shape[1]))
    for heads in (slice(first, first + step) for first in range(0, shape.heads, step)):
        expanded = (latents @ up[heads].flatten(0, 1).T).unflatten(1, (-1, up.shape[1]))
        keys, values = expanded.tensor_split([queries.shape[-1] - shape.rope], dim=-1)
        backend.prefill(
            frame.pool.gpu, queries[:, heads], keys, values, out[:, heads], shape.scale, shared_keys=rotated
        )


def _gathered(pages: torch.Tensor, span: Span) -> torch.Tensor:
    return pages.index_select(0, span.pages).flatten(0, 1)[: span.length]
