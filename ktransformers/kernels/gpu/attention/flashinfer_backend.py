"""Decode by FlashInfer, for the shapes that it has kernels for. The rest, and prefill, go to Triton.

A captured `run` stays right across plans because, for a fixed number of rows in graph mode, a plan changes only the
contents of device buffers: never their addresses, the grid or the kernel. So each decoder has its own wrapper.

A wrapper's own `plan` is called once, to compile the kernel and fix all of that. It makes copies that a step does not
need, so later plans only run the scheduler, as they do in vLLM and SGLang.
"""

import importlib
from abc import abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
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
from ktransformers.kernels.gpu.device import HOPPER, Gpu

_DTYPES = {"q_data_type": torch.bfloat16, "kv_data_type": torch.bfloat16}


class FlashInferDecoder(Decoder):
    """Its kernels give zeros for a padding row, and never load a value from past a sequence's end."""

    follows_output_strides: bool

    def __call__(
        self, queries: torch.Tensor, kv_cache: torch.Tensor, out: torch.Tensor, sinks: torch.Tensor | None = None
    ) -> None:
        if not _is_aligned(queries):
            queries = queries.clone(memory_format=torch.contiguous_format)
        is_direct = _is_aligned(out) and (self.follows_output_strides or out.is_contiguous())
        target = out if is_direct else out.new_empty(out.shape)
        with self.gpu.current():
            self._run(queries, kv_cache, target)
        if not is_direct:
            out.copy_(target)

    @staticmethod
    @abstractmethod
    def workspace_bytes(gpu: Gpu, shape: Shape) -> int:
        """For the partial outputs of contexts that are split, and their fp32 softmax totals, with any rows."""

    @abstractmethod
    def _run(self, queries: torch.Tensor, kv_cache: torch.Tensor, out: torch.Tensor) -> None: ...


class LatentDecoder(FlashInferDecoder):
    """The kernel finds a row's blocks by where they start, so it reads our own block tables."""

    shape: LatentShape
    follows_output_strides = True

    def __init__(self, library: ModuleType, workspace: torch.Tensor, shape: Shape, metadata: DecodeMetadata) -> None:
        super().__init__(shape, metadata)
        rows, self._workspace = metadata.rows, workspace
        self._query_starts = _on_host(range(rows + 1))
        self._table_starts = self._query_starts * metadata.max_blocks
        unread = partial(torch.empty, dtype=torch.int32, device=self.gpu.device)  # which the wrapper insists on
        no_keys = _on_host([0] * (rows + 1)), _on_host([]), _on_host([0] * rows)
        with self.gpu.current():
            self.wrapper = library.mla.BatchMLAPagedAttentionWrapper(
                workspace,
                use_cuda_graph=True,
                qo_indptr=unread(rows + 1),
                kv_indptr=unread(rows + 1),
                kv_indices=metadata.block_tables.view(-1),
                kv_len_arr=unread(rows),
                backend="fa3" if self.gpu.capability == HOPPER else "fa2",  # the two that allow planning again
            )
            self.wrapper.plan(
                metadata=library.mla.MLAPlanMetadata.csr(self._query_starts, *no_keys),
                num_heads=shape.heads,
                head_dim_ckv=self.shape.rank,
                head_dim_kpe=self.shape.rope,
                page_size=BLOCK_SIZE,
                causal=False,  # a lone query sees all its keys
                sm_scale=shape.scale,
                **_DTYPES,
            )
        self.plan()

    @staticmethod
    def workspace_bytes(gpu: Gpu, shape: Shape) -> int:
        return 2 * gpu.multiprocessors * 64 * (2 * shape.value_width + 4)  # a tile has 64 heads, in bf16

    def plan(self) -> None:
        """The wrapper shows these attributes for this purpose. Each schedule is uploaded from a copy of its own."""
        wrapper = self.wrapper
        buffers = self._workspace, wrapper._int_workspace_buffer, wrapper._pin_memory_int_workspace_buffer
        batch = self._query_starts, self._table_starts, _on_host(self.metadata.host_seq_lens)
        with self.gpu.current():
            wrapper._cached_module.plan(*buffers, *batch, self.shape.heads, self.shape.rank, False)

    def _run(self, queries: torch.Tensor, kv_cache: torch.Tensor, out: torch.Tensor) -> None:
        self.wrapper.run(query=queries, kv_cache=kv_cache[:, :, 0], out=out)


class GroupedDecoder(FlashInferDecoder):
    """The kernel takes a row's length from where the next row's blocks start, so it needs tables without gaps."""

    follows_output_strides = False
    _last_plan: Any = None

    def __init__(self, library: ModuleType, workspace: torch.Tensor, shape: Shape, metadata: DecodeMetadata) -> None:
        super().__init__(shape, metadata)
        sizes = [metadata.rows + 1, metadata.rows, metadata.block_tables.numel()]
        self._tables = torch.empty(sum(sizes), dtype=torch.int32, device=self.gpu.device)
        starts, in_last_block, self._blocks = self._tables.split(sizes)
        with self.gpu.current():
            self.wrapper = library.BatchDecodeWithPagedKVCacheWrapper(
                workspace,
                kv_layout="NHD",
                use_cuda_graph=True,
                use_tensor_cores=True,  # the other kernel takes only a few group sizes
                paged_kv_indptr_buffer=starts,
                paged_kv_indices_buffer=self._blocks,
                paged_kv_last_page_len_buffer=in_last_block,
                backend="fa2",
            )
        self._schedule = self.wrapper.plan
        self.plan()
        self._schedule = partial(library.fast_decode_plan, self.wrapper)

    def __del__(self) -> None:
        with suppress(RuntimeError):  # a GPU that has faulted, or a forked child
            self._await_upload()

    @staticmethod
    def workspace_bytes(gpu: Gpu, shape: Shape) -> int:
        return (2 * gpu.multiprocessors * 16 + shape.heads) * (4 * shape.value_width + 4)  # a tile has 16, in fp32

    def plan(self) -> None:
        shape, rows, tables = self.shape, self.metadata.rows, self.metadata.host_block_tables
        in_last_block = (length and (length - 1) % BLOCK_SIZE + 1 for length in self.metadata.host_seq_lens)
        numbers = [*accumulate(map(len, tables), initial=0), *in_last_block, *chain(*tables)]
        staged = self.gpu.staging_zeros((len(numbers),), torch.int32)
        staged.numpy()[:] = numbers
        starts, last_lengths, blocks = staged.tensor_split([rows + 1, 2 * rows + 1])
        self._await_upload()
        with self.gpu.current():
            self._tables[: len(staged)].copy_(staged, non_blocking=True)
            batch = starts, self._blocks[: len(blocks)], last_lengths
            self._schedule(
                *batch, shape.heads, shape.kv_heads, shape.key_width, BLOCK_SIZE, sm_scale=shape.scale, **_DTYPES
            )
        self._last_plan = self.gpu.mark()

    def _run(self, queries: torch.Tensor, kv_cache: torch.Tensor, out: torch.Tensor) -> None:
        self.wrapper.run(queries, kv_cache.chunk(2, -1), out=out)

    def _await_upload(self) -> None:
        """This wrapper uploads its schedule from pinned memory, unseen by torch. Planning again or freeing that memory
        first would give the earlier step another schedule. Once a token has been read back, this does not block."""
        if self._last_plan is not None:
            self._last_plan.synchronize()


class FlashInferBackend(TritonBackend):
    """Its decoders must run on one stream for each GPU, because those of one shape share a workspace."""

    name = "flashinfer"

    def __init__(self) -> None:
        self.library = importlib.import_module("flashinfer")
        self._workspaces: dict[tuple[Gpu, Shape], torch.Tensor] = {}

    def decoder(self, shape: Shape, metadata: DecodeMetadata) -> Decoder:
        if not flashinfer_serves(shape):
            return super().decoder(shape, metadata)
        gpu, kind = metadata.gpu, LatentDecoder if isinstance(shape, LatentShape) else GroupedDecoder
        if (gpu, shape) not in self._workspaces:
            size = kind.workspace_bytes(gpu, shape)
            self._workspaces[gpu, shape] = torch.empty(size, dtype=torch.uint8, device=gpu.device)
        return kind(self.library, self._workspaces[gpu, shape], shape, metadata)


def _on_host(numbers: Iterable[int]) -> torch.Tensor:
    return torch.tensor(list(numbers), dtype=torch.int32, device="cpu")


def _is_aligned(tensor: torch.Tensor) -> bool:
    """Its kernels move 16 bytes at a time."""
    return all(elements % 8 == 0 for elements in (tensor.storage_offset(), *tensor.stride()[:-1]))
