"""Tensors that know their shape and type, and read their rows only when asked, from a file or from a model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from ktransformers.errors import KTransformersError
from ktransformers.weights.files import ModelFile
from ktransformers.weights.types import Rows, WeightType, type_of

ColumnOrder = NDArray[np.int32]  # column i of the rows that are read is column order[i] of the tensor
RowReader = Callable[[int, int], torch.Tensor]  # gives the values of rows [start, stop)

CHUNK_WEIGHTS = 1 << 22  # read at a time, so that loading needs little memory beyond the model's


class LazyTensor(ABC):
    """Blocks of quantized weights run along the last dimension. The others are flattened into rows."""

    is_reordered = False  # if so, each of its matrices may have a column order

    def __init__(self, name: str, kind: WeightType, shape: tuple[int, ...]) -> None:
        self.name = name  # in the file, for messages
        self.type = kind
        self.stored_type = kind  # in a view that widens or quantizes, its source's
        self.shape = shape

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def nbytes(self) -> int:
        return self.rows * self.type.row_bytes(self.columns)

    @abstractmethod
    def read(self, start: int, stop: int) -> Rows:
        """Rows [start, stop), in this tensor's type."""

    def column_order(self, row: int) -> ColumnOrder | None:
        """Of the matrix that the row is in. GPTQ's act-order makes blocks of scattered columns."""
        return None

    def transposed(self) -> "LazyTensor | None":
        """With the last two dimensions swapped, if it knows a way that does not cut across blocks."""
        return None

    def decode(self, start: int, stop: int) -> torch.Tensor:
        values = self.type.decode(self.read(start, stop))
        if self.is_reordered:
            height = self.shape[-2]
            for first in range(start - start % height, stop, height):
                if (order := self.column_order(first)) is not None:
                    matrix = values[max(first - start, 0) : first + height - start]
                    matrix.copy_(matrix[:, np.argsort(order)])
        return values

    def to_torch(self, dtype: torch.dtype, device: torch.device | str = "cpu") -> torch.Tensor:
        values = torch.empty(self.rows, self.columns, dtype=dtype, device=device)
        for start, stop in row_chunks(self.rows, self.columns):
            values[start:stop] = self.decode(start, stop)
        return values.view(self.shape)


def row_chunks(rows: int, columns: int) -> Iterator[tuple[int, int]]:
    """Cuts a matrix into (start, stop) runs of whole 16-row panels."""
    if columns:
        step = max(1, CHUNK_WEIGHTS // columns // 16) * 16
        yield from ((start, min(start + step, rows)) for start in range(0, rows, step))


class FileTensor(LazyTensor):
    """Read with plain reads. A memory map would count against the process beside the packed copy."""

    def __init__(self, name: str, kind: WeightType, shape: tuple[int, ...], file: ModelFile, offset: int) -> None:
        super().__init__(name, kind, shape)
        self.file = file
        self.offset = offset

    def read(self, start: int, stop: int) -> Rows:
        return self.read_as_rows(self.rows, start, stop)

    def peek(self) -> torch.Tensor:
        """The first row, read as a header is: a hub file is not downloaded for it."""
        with self.file.open() as (stream, _):
            stream.seek(self.offset)
            row = bytearray(stream.read(self.type.row_bytes(self.columns)))
        return self.type.decode(np.frombuffer(row, np.uint8)[None])[0].float()

    def read_as_rows(self, rows: int, start: int, stop: int) -> Rows:
        """Rows [start, stop) of its bytes, were they cut into `rows` rows."""
        row_bytes = self.nbytes // max(rows, 1)
        return self._read_runs([start * row_bytes], (stop - start) * row_bytes).reshape(stop - start, row_bytes)

    def read_columns(self, start: int, stop: int) -> Rows:
        """Those columns of every row."""
        left, right, row_bytes = map(self.type.row_bytes, (start, stop, self.columns))
        if 4 * (right - left) >= row_bytes:  # one read is faster, and takes little more memory
            return np.ascontiguousarray(self.read(0, self.rows)[:, left:right])
        return self._read_runs(range(left, self.nbytes, row_bytes), right - left)

    def _read_runs(self, starts: Sequence[int], length: int) -> Rows:
        runs = np.empty((len(starts), length), np.uint8)
        try:
            with self.file.on_disk() as stream:
                for start, run in zip(starts, runs, strict=True):
                    stream.seek(self.offset + start)
                    if stream.readinto(run.data) != length:
                        raise KTransformersError(f"{self.file} ends inside {self.name}.")
        except OSError as error:
            raise KTransformersError(f"cannot read {self.name} from {self.file}: {error.strerror}") from error
        return runs

    def check_inside(self, file_size: int) -> None:
        if (end := self.offset + self.nbytes) > file_size:
            raise KTransformersError(
                f"{self.file} is truncated: it has {file_size:,} bytes, but {self.name} ends at byte {end:,}. "
                "Download it again."
            )


class InMemoryTensor(LazyTensor):
    """It reads the model's own tensor and, once that has been let go, the loaded copy if that is exact."""

    def __init__(self, name: str, like: torch.Tensor, fetch: Callable[[], torch.Tensor]) -> None:
        super().__init__(name, type_of(like.dtype), tuple(like.shape))
        self._read_rows: RowReader | None = self.reader_of(fetch)

    def reader_of(self, fetch: Callable[[], torch.Tensor]) -> RowReader:
        shape = self.rows, self.columns
        return lambda start, stop: fetch().detach().reshape(shape)[start:stop]

    def read_from(self, read_rows: RowReader | None) -> None:
        self._read_rows = read_rows

    def read(self, start: int, stop: int) -> Rows:
        if self._read_rows is None:
            raise KTransformersError(
                f"{self.name} came from the model's memory, and was freed after loading. Read it in an operator's "
                "load(), or load the model from files."
            )
        return self.type.encode(self._read_rows(start, stop).cpu())

    def peek(self) -> torch.Tensor:
        return self.decode(0, 1)[0].float()


@dataclass(frozen=True)
class InMemoryModel:
    """The weights that a model holds, as a source in place of files."""

    tensors: dict[str, InMemoryTensor]  # by state-dict name; tied weights are one object
    files: list[ModelFile] = field(default_factory=list)

    def __str__(self) -> str:
        return "the model in memory"
