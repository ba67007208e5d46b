"""Consecutive layers on one GPU, called as the first of them would be."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ktransformers.errors import KTransformersError
from ktransformers.kernels.gpu.attention import LatentShape, choose_backend
from ktransformers.operators._gpu import pages
from ktransformers.operators._gpu.frame import Frame, Piece
from ktransformers.operators._gpu.graphs import Recorder, Replay, run_steps
from ktransformers.operators._gpu.program import GpuProgram
from ktransformers.operators._gpu.resources import GpuResources
from ktransformers.operators._stack import angles
from ktransformers.operators._stack.cache import layers_of
from ktransformers.operators._stack.run import Batch

_KEPT_GRAPHS = 8  # batch sizes
# So few tokens attend one by one, which spreads a long context over the GPU, and spares expanding its latents.
_FEW_TOKENS = 16
_FEW_LATENT_TOKENS = 512


class Stage:
    """What the runs on one GPU have in common. Which layers make up a run may change from call to call."""

    def __init__(self, resources: GpuResources, programs: Sequence[GpuProgram]) -> None:
        shapes = {layer: shape for program in programs for layer, shape in program.shapes.items()}
        self.resources = resources
        self.backend = choose_backend(resources.gpu, resources.setup.attention_backend, shapes.values())
        self.pool = pages.PagePool(resources.gpu, shapes, resources.setup.cache_tokens)
        self.recorder = Recorder(resources.setup.uses_graphs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stage":
        return self


@dataclass
class _Decoding:
    frame: Frame
    addresses: list[int]  # of the pages, which move only if the pool must grow
    replay: Replay | None = None


class GpuRun:
    def __init__(self, stage: Stage, program: GpuProgram, indices: range, pairs: int) -> None:
        program.backend = stage.backend
        self.indices = indices
        self._stage, self._program, self._pairs = stage, program, pairs
        self._shapes = set(program.shapes.values())
        self._decodings: dict[int, _Decoding] = {}  # by batch size, the last used last

    def __call__(self, batch: Batch, hidden: torch.Tensor, *, position_embeddings: Any, **kwargs: Any) -> torch.Tensor:
        try:
            return self._run(batch, hidden, position_embeddings, layers_of(kwargs, self.indices.stop))
        except torch.OutOfMemoryError:
            device = self._stage.resources.gpu.device
            raise KTransformersError(f"{device} has run out of memory. {pages.MORE_ROOM}") from None

    def _run(self, batch: Batch, hidden: torch.Tensor, position_embeddings: Any, layers: list[Any]) -> torch.Tensor:
        resources, handoff, (sequences, tokens, _) = self._stage.resources, self._program.handoff, hidden.shape
        turns = (part[..., : self._pairs].expand(sequences, -1, -1) for part in angles.as_tensors(position_embeddings))
        inputs = [tensor.to(resources.gpu.device) for tensor in (hidden, *turns)]
        is_decoding = tokens == 1 and max(batch.padding) < batch.cached and sequences <= resources.setup.chunk_tokens
        with resources.turn, torch.no_grad(), handoff.session() if handoff else nullcontext():
            lease = pages.reserve(self._stage.pool, layers, self.indices, batch.padding, batch.cached, tokens)
            out = (self._decode if is_decoding else self._prefill)(lease, batch, inputs)
        pages.commit(lease, layers, self.indices, batch.cached + tokens)
        return out[:, -batch.wanted :].to(hidden.device)

    def _decode(self, lease: pages.Lease, batch: Batch, inputs: list[torch.Tensor]) -> torch.Tensor:
        decoding = self._decoding(len(batch.padding))
        frame = decoding.frame
        frame.fill(lease, [Piece(sequence, batch.cached, batch.cached + 1) for sequence in range(frame.tokens)])
        for target, source in zip(self._inputs_of(frame), inputs, strict=True):
            target.copy_(source[:, 0])
        if decoding.replay is None:
            decoding.replay = self._stage.recorder.run_and_record(self._program, frame)
        else:
            decoding.replay()
        return frame.rows(self._program.hidden)[:, None].to(inputs[0].dtype, copy=True)

    def _decoding(self, sequences: int) -> _Decoding:
        addresses = [self._stage.pool.size, *(self._stage.pool.layers[index].data_ptr() for index in self.indices)]
        decoding = self._decodings.pop(sequences, None)
        if decoding is None or decoding.addresses != addresses:
            with torch.inference_mode(False):  # it is written to again, in any mode
                decoding = _Decoding(self._frame(sequences, is_decoding=True, has_decoders=True), addresses)
        self._decodings[sequences] = decoding
        if len(self._decodings) > _KEPT_GRAPHS:
            del self._decodings[next(iter(self._decodings))]
        return decoding

    def _prefill(self, lease: pages.Lease, batch: Batch, inputs: list[torch.Tensor]) -> torch.Tensor:
        out, end = torch.zeros_like(inputs[0]), batch.cached + inputs[0].shape[1]
        new = [Piece(sequence, max(batch.cached, padding), end) for sequence, padding in enumerate(batch.padding)]
        for pieces in _chunks(new, self._stage.resources.setup.chunk_tokens):
            places = [(each.sequence, slice(each.start - batch.cached, each.stop - batch.cached)) for each in pieces]
            sizes = [piece.stop - piece.start for piece in pieces]
            frame = self._frame(sum(sizes), is_decoding=False, has_decoders=self._are_few(sum(sizes), batch.cached))
            frame.fill(lease, pieces)
            for target, source in zip(self._inputs_of(frame), inputs, strict=True):
                for rows, place in zip(target.split(sizes), places, strict=True):
                    rows.copy_(source[place])
            run_steps(self._program.steps, frame)
            for rows, place in zip(frame.rows(self._program.hidden).split(sizes), places, strict=True):
                out[place] = rows
            del frame  # before the next one is allocated
        for hybrid in self._program.hybrids:
            hybrid.refresh()
        return out

    def _are_few(self, tokens: int, cached: int) -> bool:
        is_latent = any(isinstance(shape, LatentShape) for shape in self._shapes)
        return tokens <= _FEW_TOKENS or (is_latent and tokens <= min(_FEW_LATENT_TOKENS, cached // 16))

    def _frame(self, tokens: int, is_decoding: bool, has_decoders: bool) -> Frame:
        frame = Frame(self._stage.pool, self._program.registers, tokens, self._pairs, is_decoding)
        if has_decoders:
            frame.use_decoders(self._stage.backend, self._shapes)
        return frame

    def _inputs_of(self, frame: Frame) -> list[torch.Tensor]:
        return [frame.rows(self._program.hidden), frame.cos, frame.sin]


def _chunks(pieces: Sequence[Piece], limit: int) -> Iterator[list[Piece]]:
    """Of even sizes, so that the last is not too short to be streamed."""
    total = sum(max(0, piece.stop - piece.start) for piece in pieces)
    size = total and -(-total // -(-total // limit))
    chunk: list[Piece] = []
    room = size
    for piece in pieces:
        start = piece.start
        while start < piece.stop:
            chunk.append(Piece(piece.sequence, start, stop := min(piece.stop, start + room)))
            room, start = room - (stop - start), stop
            if not room:
                yield chunk
                chunk, room = [], size
    if chunk:
        yield chunk
