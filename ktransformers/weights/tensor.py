"""Tensors that know their shape and type from a header, and read their rows only when asked."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import torch

from ktransformers.errors import KTransformersError
from ktransformers.weights.files import ModelFile
from ktransformers.weights.types import Rows, WeightType

CHUNK_WEIGHTS = 1 << 22  # read at a time, so that loading needs little memory beyond the model's


class LazyTensor(ABC):
    """Blocks of quantized weights run along the last dimension. The others are flattened into rows."""

    def __init__(self, name: str, kind: WeightType, shape: tuple[int, ...]) -> None:
        self.name = name  # in the file, for messages
        self.type = kind
        self.shape = shape

    @property
    def stored_type(self) -> WeightType:
        """Its type before any quantization that the user asked for."""
        return self.type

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

    def decode(self, start: int, stop: int) -> torch.Tensor:
        return self.type.decode(self.read(start, stop))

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
        rows = np.empty((stop - start, self.type.row_bytes(self.columns)), np.uint8)
        try:
            with self.file.fetch().open("rb") as stream:
                stream.seek(self.offset + start * rows.shape[1])
                complete = stream.readinto(rows.data) == rows.size
        except OSError as error:
            raise KTransformersError(f"cannot read {self.name} from {self.file}: {error.strerror}") from error
        if not complete:
            raise KTransformersError(f"{self.file} ends inside {self.name}: it was cut short while loading.")
        return rows

    def check_inside(self, file_size: int) -> None:
        if (end := self.offset + self.nbytes) > file_size:
            raise KTransformersError(
                f"{self.file} is truncated: it has {file_size:,} bytes, but {self.name} ends at byte {end:,}. "
                "Download it again."
            )
