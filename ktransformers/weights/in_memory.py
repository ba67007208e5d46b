"""The weights that a model holds in memory, as a source in place of files."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from ktransformers.errors import KTransformersError
from ktransformers.weights.files import ModelFile
from ktransformers.weights.tensor import LazyTensor
from ktransformers.weights.types import Rows, type_of

RowReader = Callable[[int, int], torch.Tensor]  # gives the values of rows [start, stop)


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
    tensors: dict[str, InMemoryTensor]  # by state-dict name; tied weights are one object
    files: list[ModelFile] = field(default_factory=list)

    def __str__(self) -> str:
        return "the model in memory"
