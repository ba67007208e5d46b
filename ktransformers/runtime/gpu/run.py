"""Consecutive layers on one GPU, called as the first of them would be."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from ktransformers.errors import KTransformersError
from ktransformers.kernels.gpu.attention import LatentShape, choose_backend
from ktransformers.runtime import rope
from ktransformers.runtime.cpu import Batch
from ktransformers.runtime.gpu.frame import Frame, Piece
from ktransformers.runtime.gpu.graphs import Recorder, Replay, run_steps
from ktransformers.runtime.gpu.program import GpuProgram
from ktransformers.runtime.gpu_resources import GpuResources
from ktransformers.runtime.kv_cache import gpu_pages
from ktransformers.runtime.kv_cache.adapter import layers_of
from ktransformers.runtime.kv_cache.manager import Feed

_GRAPH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16)  # of ragged batches
_KEPT_GRAPHS = len(_GRAPH_SIZES)
# So few tokens attend one by one, which spreads a long context over the GPU, and spares expanding its latents.
_FEW_TOKENS = 16
_FEW_LATENT_TOKENS = 512


class Stage:
    """What the runs on one GPU have in common. Which layers make up a run may change from call to call."""

    def __init__(self, resources: GpuResources, programs: Sequence[GpuProgram]) -> None:
        shapes = {layer: shape for program in programs for layer, shape in program.shapes.items()}
        self.resources = resources
        self.backend = choose_backend(resources.gpu, resources.setup.attention_backend, shapes.values())
        self.pool = gpu_pages.PagePool(resources.gpu, shapes, resources.setup.cache_tokens)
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
        self.stage, self._program, self._pairs = stage, program, pairs
        self._chunk_tokens = stage.resources.setup.chunk_tokens
        self._shapes = set(program.shapes.values())
        self._decodings: dict[int, _Decoding] = {}  # by batch size, the last used last

    def __call__(self, batch: Batch, hidden: torch.Tensor, *, position_embeddings: Any, **kwargs: Any) -> torch.Tensor:
        layers, (sequences, tokens, _) = layers_of(kwargs, self.indices.stop), hidden.shape
        end = batch.cached + tokens
        pieces = [Piece(sequence, max(batch.cached, padding), end) for sequence, padding in enumerate(batch.padding)]
        with self._turn():
            inputs = self._inputs(hidden, position_embeddings)
            lease = gpu_pages.reserve(self.stage.pool, layers, self.indices, batch.padding, batch.cached, tokens)
            if tokens == 1 and max(batch.padding) < batch.cached and sequences <= self._chunk_tokens:
                out = self._decode(lease, pieces, inputs)
            else:
                out = torch.zeros_like(inputs[0])
                self._prefill(
                    lease, pieces, [sequence * tokens - batch.cached for sequence in range(sequences)], inputs, out
                )
        gpu_pages.commit(lease, layers, self.indices, end)
        return out.view(hidden.shape)[:, -batch.wanted :].to(hidden.device)

    def ragged(
        self,
        feeds: Sequence[Feed],
        held: gpu_pages.GpuPages,
        hidden: torch.Tensor,
        position_embeddings: Any,
        last_only: bool,
    ) -> torch.Tensor:
        """As on the CPU. The feeds of one token at the start of the batch go through a graph."""
        ends = list(accumulate(len(feed.tokens) for feed in feeds))
        pieces = [Piece(index, feed.cached, feed.cached + len(feed.tokens)) for index, feed in enumerate(feeds)]
        decoded = sum(end == count for count, end in enumerate(ends, 1))
        with self._turn():
            inputs, tables = self._inputs(hidden, position_embeddings), held.tables([feed.pages for feed in feeds])
            out = torch.empty_like(inputs[0])
            if decoded:
                # Repeating the last one costs little, as it has the same experts, and it keeps the graphs few.
                size = next((size for size in _GRAPH_SIZES if size >= decoded), decoded)
                padded = [torch.cat([rows[:decoded], rows[decoded - 1].expand(size - decoded, -1)]) for rows in inputs]
                repeated = pieces[:decoded] + [pieces[decoded - 1]] * (size - decoded)
                out[:decoded] = self._decode(tables, repeated, padded)[:decoded]
            if decoded < len(feeds):
                origins = [end - piece.stop for end, piece in zip(ends, pieces, strict=True)]
                self._prefill(tables, pieces[decoded:], origins, inputs, out)
        if last_only and decoded < len(feeds):
            out = torch.stack([out[end - 1] for end in ends])
        return out[None].to(hidden.device)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        resources, handoff = self.stage.resources, self._program.handoff
        try:
            with resources.turn, torch.no_grad(), handoff.session() if handoff else nullcontext():
                yield
        except torch.OutOfMemoryError:
            raise KTransformersError(f"{resources.gpu.device} has run out of memory. {gpu_pages.MORE_ROOM}") from None

    def _inputs(self, hidden: torch.Tensor, position_embeddings: Any) -> list[torch.Tensor]:
        """The hidden states, cos and sin, with a row for each token of the batch."""
        turns = (part[..., : self._pairs].expand(len(hidden), -1, -1) for part in rope.as_tensors(position_embeddings))
        return [tensor.to(self.stage.resources.gpu.device).flatten(0, 1) for tensor in (hidden, *turns)]

    def _decode(self, tables: gpu_pages.Tables, pieces: Sequence[Piece], inputs: list[torch.Tensor]) -> torch.Tensor:
        decoding = self._decoding(len(pieces))
        frame = decoding.frame
        frame.fill(tables, pieces)
        for target, source in zip(self._inputs_of(frame), inputs, strict=True):
            target.copy_(source)
        if decoding.replay is None:
            decoding.replay = self.stage.recorder.run_and_record(self._program, frame)
        else:
            decoding.replay()
        return frame.rows(self._program.hidden).to(inputs[0].dtype, copy=True)

    def _decoding(self, sequences: int) -> _Decoding:
        addresses = [self.stage.pool.size, *(self.stage.pool.layers[index].data_ptr() for index in self.indices)]
        decoding = self._decodings.pop(sequences, None)
        if decoding is None or decoding.addresses != addresses:
            with torch.inference_mode(False):  # it is written to again, in any mode
                decoding = _Decoding(self._frame(sequences, is_decoding=True, has_decoders=True), addresses)
        self._decodings[sequences] = decoding
        if len(self._decodings) > _KEPT_GRAPHS:
            del self._decodings[next(iter(self._decodings))]
        return decoding

    def _prefill(
        self,
        tables: gpu_pages.Tables,
        new: Sequence[Piece],
        origins: Sequence[int],
        inputs: list[torch.Tensor],
        out: torch.Tensor,
    ) -> None:
        """Token t of sequence s is row origins[s] + t of the inputs and of `out`."""
        cached = min(piece.start for piece in new)
        for pieces in _chunks(new, self._chunk_tokens):
            places = [slice(origins[each.sequence] + each.start, origins[each.sequence] + each.stop) for each in pieces]
            sizes = [piece.stop - piece.start for piece in pieces]
            frame = self._frame(sum(sizes), is_decoding=False, has_decoders=self._are_few(sum(sizes), cached))
            frame.fill(tables, pieces)
            for target, source in zip(self._inputs_of(frame), inputs, strict=True):
                for rows, place in zip(target.split(sizes), places, strict=True):
                    rows.copy_(source[place])
            run_steps(self._program.steps, frame)
            for rows, place in zip(frame.rows(self._program.hidden).split(sizes), places, strict=True):
                out[place] = rows
            del frame  # before the next one is allocated
        for hybrid in self._program.hybrids:
            hybrid.refresh()

    def _are_few(self, tokens: int, cached: int) -> bool:
        is_latent = any(isinstance(shape, LatentShape) for shape in self._shapes)
        return tokens <= _FEW_TOKENS or (is_latent and tokens <= min(_FEW_LATENT_TOKENS, cached // 16))

    def _frame(self, tokens: int, is_decoding: bool, has_decoders: bool) -> Frame:
        frame = Frame(self.stage.pool, self._program.registers, tokens, self._pairs, is_decoding)
        if has_decoders:
            frame.use_decoders(self.stage.backend, self._shapes)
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
