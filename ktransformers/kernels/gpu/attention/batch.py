"""Where the keys of each query in a decode step are."""

from collections.abc import Sequence

import torch

from ktransformers.kernels.gpu.device import Gpu

PAGE_TOKENS = 64


class PagedBatch:
    """The page tables and lengths of `rows` queries, at fixed addresses, so that a graph can replay on new ones."""

    def __init__(self, gpu: Gpu, rows: int, max_pages: int) -> None:
        self.gpu, self.rows, self.max_pages = gpu, rows, max_pages
        self._buffer = torch.zeros(rows * (max_pages + 1), dtype=torch.int32, device=gpu.device)
        self.tables = self._buffer[: rows * max_pages].view(rows, max_pages)
        self.lengths = self._buffer[rows * max_pages :]
        self.host_tables: list[Sequence[int]] = [()] * rows  # only the pages in use
        self.host_lengths = [0] * rows

    def fill(self, tables: Sequence[Sequence[int]], lengths: Sequence[int]) -> None:
        """Enqueues one upload. Rows of length 0, and those left out, are padding: their output is zeros."""
        padding = self.rows - len(lengths)
        if padding < 0:
            raise ValueError(f"{len(lengths)} sequences do not fit a batch of {self.rows}")
        # A new buffer each time, because the GPU may not have read the last one yet.
        staged = self.gpu.host_zeros((len(self._buffer),), torch.int32)
        entries = staged.numpy()
        used = []
        for row, (table, length) in enumerate(zip(tables, lengths, strict=True)):
            count = -(-length // PAGE_TOKENS)
            if not 0 <= count <= min(len(table), self.max_pages):
                raise ValueError(f"{length} tokens do not fit {min(len(table), self.max_pages)} pages")
            used.append(table[:count])
            entries[row * self.max_pages : row * self.max_pages + count] = used[-1]
        self.host_tables = used + [()] * padding
        self.host_lengths = [*lengths] + [0] * padding
        entries[-self.rows :] = self.host_lengths
        self._buffer.copy_(staged, non_blocking=True)
