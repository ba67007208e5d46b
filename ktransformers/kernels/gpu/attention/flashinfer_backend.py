"""Decode by FlashInfer, for the shapes that it has kernels for. The rest, and prefill, go to Triton.

A captured `run` stays right across plans because, for a fixed number of rows in graph mode, a plan changes only the
contents of device buffers: never their addresses, the grid or the kernel. So each decoder has its own wrapper.
"""

import importlib
from abc import abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate, chain
from types import ModuleType
from typing import Any

import torch

from ktransformers.kernels.gpu.attention.base import (
    BLOCK_SIZE,
    DecodeMetadata,
    Decoder,
    LatentShape,
    Shape,
    flashinfer_serves,
)
from ktransformers.kernels.gpu.attention.triton_backend import TritonBackend
from ktransformers.kernels.gpu.device import HOPPER


class FlashInferDecoder(Decoder):
    def __init__(self, library: ModuleType, shape: Shape, metadata: DecodeMetadata) -> None:
        super().__init__(shape, metadata)
        self.library = library
        self._last_plan: Any = None
        with self.gpu.current():
            self.wrapper = self._make_wrapper()
        self.plan()  # so that it can be captured before the first fill

    def __del__(self) -> None:
        with suppress(RuntimeError):  # a GPU that has faulted, or a forked child
            self._await_upload()

    def plan(self) -> None:
        self._await_upload()
        tables = self.metadata.host_block_tables
        with self.gpu.current():
            self._plan(self._staged(accumulate(map(len, tables), initial=0)), self._staged(chain(*tables)))
        self._last_plan = self.gpu.mark()

    def __call__(
        self, queries: torch.Tensor, kv_cache: torch.Tensor, out: torch.Tensor, sinks: torch.Tensor | None = None
    ) -> None:
        # Its kernels move 16 bytes at a time, and the grouped one ignores the output's strides.
        if not _is_aligned(queries):
            queries = queries.clone(memory_format=torch.contiguous_format)
        target = out if out.is_contiguous() and _is_aligned(out) else out.new_empty(out.shape)
        with self.gpu.current():
            self._run(queries, kv_cache, target)
        if target is not out:
            out.copy_(target)

    @abstractmethod
    def _make_wrapper(self) -> Any: ...

    @abstractmethod
    def _plan(self, starts: torch.Tensor, indices: torch.Tensor) -> None:
        """Row i's blocks are indices[starts[i] : starts[i + 1]]. Both are on the host."""

    @abstractmethod
    def _run(self, queries: torch.Tensor, kv_cache: torch.Tensor, out: torch.Tensor) -> None: ...

    def _await_upload(self) -> None:
        """FlashInfer uploads its schedule from pinned memory, unseen by torch. Planning again or freeing that memory
        first would give the earlier step another schedule. Once a token has been read back, this does not block."""
        if self._last_plan is not None:
            self._last_plan.synchronize()

    def _staged(self, numbers: Iterable[int]) -> torch.Tensor:
        listed = list(numbers)
        staged = self.gpu.host_zeros((len(listed),), torch.int32)
        staged.numpy()[:] = listed
        return staged

    def _reserved(self, count: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.zeros(count, dtype=dtype, device=self.gpu.device)

    def _workspace(self, partial_rows: int, element_bytes: int) -> torch.Tensor:
        """Room for that many partial outputs, an fp32 softmax total for each, and aligning the two."""
        return self._reserved(partial_rows * (self.shape.value_width * element_bytes + 4) + 64, torch.uint8)


class LatentDecoder(FlashInferDecoder):
    shape: LatentShape

    def _make_wrapper(self) -> Any:
        rows = self.metadata.rows
        return self.library.mla.BatchMLAPagedAttentionWrapper(
            self._workspace(2 * self.gpu.multiprocessors * 64, element_bytes=2),  # a tile has 64 heads
            use_cuda_graph=True,
            qo_indptr=self._reserved(rows + 1),
            kv_indptr=self._reserved(rows + 1),
            kv_indices=self._reserved(rows * self.metadata.max_blocks),
            kv_len_arr=self._reserved(rows),
            backend="fa3" if self.gpu.capability == HOPPER else "fa2",  # the two that allow planning again
        )

    def _plan(self, starts: torch.Tensor, indices: torch.Tensor) -> None:
        query_starts, lengths = self._staged(range(self.metadata.rows + 1)), self._staged(self.metadata.host_seq_lens)
        self.wrapper.plan(
            metadata=self.library.mla.MLAPlanMetadata.csr(query_starts, starts, indices, lengths),
            num_heads=self.shape.heads,
            head_dim_ckv=self.shape.rank,
            head_dim_kpe=self.shape.rope,
            page_size=BLOCK_SIZE,
            causal=False,  # a lone query sees all its keys
            sm_scale=self.shape.scale,
            q_data_type=torch.bfloat16,
            kv_data_type=torch.bfloat16,
            query_layout="split",
            kv_cache_layout="split",
        )

    def _run(self, queries: torch.Tensor, kv_cache: torch.Tensor, out: torch.Tensor) -> None:
        widths = [self.shape.rank, self.shape.rope]
        self.wrapper.run(query=queries.split(widths, -1), kv_cache=kv_cache[:, :, 0].split(widths, -1), out=out)


class GroupedDecoder(FlashInferDecoder):
    def _make_wrapper(self) -> Any:
        shape, rows = self.shape, self.metadata.rows
        self._indices = self._reserved(rows * self.metadata.max_blocks)
        parts = max(2 * self.gpu.multiprocessors // shape.kv_heads, rows)
        return self.library.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace(parts * shape.kv_heads * 16 + shape.heads, element_bytes=4),  # a tile has 16 queries
            kv_layout="NHD",
            use_cuda_graph=True,
            use_tensor_cores=True,  # the other kernel takes only a few group sizes
            paged_kv_indptr_buffer=self._reserved(rows + 1),
            paged_kv_indices_buffer=self._indices,
            paged_kv_last_page_len_buffer=self._reserved(rows),
            backend="fa2",
        )

    def _plan(self, starts: torch.Tensor, indices: torch.Tensor) -> None:
        in_last_block = (length and (length - 1) % BLOCK_SIZE + 1 for length in self.metadata.host_seq_lens)
        self.wrapper.plan(
            starts,
            self._indices[: len(indices)].copy_(indices, non_blocking=True),  # its own upload of them would block
            self._staged(in_last_block),
            self.shape.heads,
            self.shape.kv_heads,
            self.shape.key_width,
            BLOCK_SIZE,
            q_data_type=torch.bfloat16,
            kv_data_type=torch.bfloat16,
            sm_scale=self.shape.scale,
        )

    def _run(self, queries: torch.Tensor, kv_cache: torch.Tensor, out: torch.Tensor) -> None:
        self.wrapper.run(queries, kv_cache.chunk(2, -1), out=out)


class FlashInferBackend(TritonBackend):
    name = "flashinfer"

    def __init__(self) -> None:
        self.library = importlib.import_module("flashinfer")

    def decoder(self, shape: Shape, metadata: DecodeMetadata) -> Decoder:
        if not flashinfer_serves(shape):
            return super().decoder(shape, metadata)
        kind = LatentDecoder if isinstance(shape, LatentShape) else GroupedDecoder
        return kind(self.library, shape, metadata)


def _is_aligned(tensor: torch.Tensor) -> bool:
    return all(elements % 8 == 0 for elements in (tensor.storage_offset(), *tensor.stride()[:-1]))
