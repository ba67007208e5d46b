"""Consecutive native layers on the CPU."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from numpy.typing import NDArray

from ktransformers.kernels.cpu import as_array, native
from ktransformers.runtime import rope
from ktransformers.runtime.experts.backend import ExpertsBackend, RouterConfig
from ktransformers.runtime.kv_cache.adapter import RowLayout, layers_of, reserve
from ktransformers.runtime.kv_cache.manager import CpuPages, Feed
from ktransformers.weights.packed import PackedMatrix

Slice = native.Slice


class CpuProgram:
    def __init__(self, hidden_size: int, cache_dtypes: Sequence[type]) -> None:
        self._cache_dtypes = iter(cache_dtypes)  # of each layer
        self.native = program = native.Program(hidden_size)
        self.layouts: list[RowLayout] = []  # of each layer's cache
        self.hidden = program.hidden
        self.clamp, self.rotate, self.activate = program.clamp, program.rotate, program.activate
        self.gate, self.add, self.drop_unwanted = program.gate, program.add, program.drop_unwanted

    def add_register(self, width: int, is_exact: bool = False) -> Slice:
        return self.native.add_register(width)

    def norm(self, source: Slice, weights: torch.Tensor, epsilon: float, offset: float, out: Slice) -> None:
        self.native.norm(source, as_array(weights), epsilon, offset, out)

    def linears(self, source: Slice, linears: Sequence[tuple[Any, Slice]]) -> None:
        packed = []
        for linear, out in linears:
            bias = _array(getattr(linear, "bias", None))
            if matrix := _matrix(linear):
                packed.append((matrix.native, bias, out))
            else:
                self.native.dense(source, as_array(linear.weight), bias, out)
        if packed:
            self.native.linear(source, packed)

    def grouped_attention(
        self,
        queries: Slice,
        keys: Slice,
        values: Slice,
        scale: float,
        window: int,
        sinks: torch.Tensor | None,
        out: Slice,
    ) -> None:
        self.native.grouped_attention(queries, keys, values, scale, window, _array(sinks), out)
        self.layouts.append(RowLayout.of_keys_and_values(keys.count, keys.width, next(self._cache_dtypes), window))

    def latent_attention(self, queries: Slice, latents: Slice, attention: Any, out: Slice) -> None:
        up = attention._packed
        weights = up.keys.native, up.values.native, up.keys_are_transposed
        self.native.latent_attention(queries, latents, *weights, attention.scaling, attention.absorb_for_prefill, out)
        widths = attention.kv_lora_rank, attention.qk_rope_head_dim
        self.layouts.append(RowLayout.of_latents(*widths, next(self._cache_dtypes)))

    def route(self, logits: Slice, config: RouterConfig, bias: torch.Tensor | None) -> None:
        self.native.route(logits, native.Router(**asdict(config)), _array(bias))

    def submit_experts(self, source: Slice, backend: ExpertsBackend) -> None:
        assert backend.native is not None
        self.native.submit_experts(source, backend.native)

    def wait_experts(self, out: Slice) -> None:
        self.native.wait_experts(out)

    def fused_mlp(self, source: Slice, gate: Any, up: Any, down: Any, out: Slice) -> bool:
        """As one expert, the wide middle is never stored in fp32. But that would copy the biases."""
        first, second, last = _matrix(gate), _matrix(up), _matrix(down)
        if not (first and second and last) or last.is_reordered or any(x.bias is not None for x in (gate, up, down)):
            return False
        self.native.mlp(source, native.Experts([(first.native, second.native, last.native)], native.Gating()), out)
        return True


def _matrix(linear: Any) -> PackedMatrix | None:
    return getattr(linear.weight, "matrix", None)


def _array(tensor: torch.Tensor | None) -> NDArray[Any] | None:
    return None if tensor is None else as_array(tensor)


CHUNK_TOKENS = 2048  # in flight at a time. More would give each expert more tokens, and take more scratch memory.


@dataclass(frozen=True)
class Batch:
    """What the stock loop over the layers does not tell them."""

    cached: int
    padding: list[int]  # for each sequence, how many of its first tokens are padding
    wanted: int = 0  # only so many of each sequence's last outputs are used; 0 for all


class Run:
    def __init__(self, program: CpuProgram, indices: range, cpu: native.Cpu) -> None:
        self.indices = indices
        self.layouts = program.layouts
        self._program = program.native
        self._cpu = cpu

    def __call__(self, batch: Batch, hidden: torch.Tensor, *, position_embeddings: Any, **kwargs: Any) -> torch.Tensor:
        sequences, tokens, width = hidden.shape
        layers = layers_of(kwargs, self.indices.stop)[self.indices.start : self.indices.stop]
        buffers = [
            reserve(layer, layout, sequences, batch.cached, tokens)
            for layer, layout in zip(layers, self.layouts, strict=True)
        ]

        cos, sin = (
            (part if len(part) == sequences else part.repeat(sequences, 0)).reshape(sequences * tokens, -1)
            for part in rope.as_arrays(position_embeddings)
        )
        wanted = min(batch.wanted or tokens, tokens)
        out = self._program.run(
            self._cpu,
            as_array(hidden.cpu()).reshape(-1, width),
            cos,
            sin,
            [(tokens, batch.cached, padding, wanted, [page]) for page, padding in enumerate(batch.padding)],
            [(buffer.array, buffer.origin) for buffer in buffers],
            CHUNK_TOKENS,
        )
        for layer, buffer in zip(layers, buffers, strict=True):
            buffer.commit(layer, batch.cached + tokens, lazily=tokens == 1)
        return torch.from_numpy(out.reshape(sequences, wanted, width)).to(hidden)

    def ragged(
        self, feeds: Sequence[Feed], pages: CpuPages, hidden: torch.Tensor, position_embeddings: Any, last_only: bool
    ) -> torch.Tensor:
        """From the feeds' tokens, as [1, tokens, width], to the outputs of all of them or of each feed's last."""
        cos, sin = rope.as_arrays(position_embeddings)
        sequences = [(len(f.tokens), f.cached, 0, 1 if last_only else len(f.tokens), f.pages) for f in feeds]
        caches = [(pages.layers[index], 0) for index in self.indices]
        out = self._program.run(self._cpu, as_array(hidden.cpu())[0], cos[0], sin[0], sequences, caches, CHUNK_TOKENS)
        return torch.from_numpy(out[None]).to(hidden)
