"""What becomes of one source tensor: a float copy, or integer codes with their scales."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ktransformers.errors import KTransformersError
from ktransformers.weights.tensor import LazyTensor, row_chunks

Layout = dict[str, tuple[torch.dtype, tuple[int, ...]]]  # by name
Pieces = Iterator[dict[str, torch.Tensor]]  # by name, the next rows of some tensors


@dataclass(frozen=True)
class Scheme:
    """Symmetric integers, with a scale for each group of columns."""

    bits: int
    group_size: int


@dataclass(frozen=True)
class Copied:
    name: str
    source: LazyTensor

    def layout(self) -> Layout:
        return {self.name: (_dtype(self.source), self.source.shape)}

    def pieces(self) -> Pieces:
        return ({self.name: rows} for rows in _finite_rows(self.source))


@dataclass(frozen=True)
class Rounded:
    """compressed-tensors' round-to-nearest, to the bit. That is why it computes in the weights' own type."""

    name: str  # ends in "weight"
    source: LazyTensor
    scheme: Scheme

    def layout(self) -> Layout:
        *leading, columns = self.source.shape
        return {
            f"{self.name}_packed": (torch.int32, (*leading, columns * self.scheme.bits // 32)),
            f"{self.name}_scale": (_dtype(self.source), (*leading, columns // self.scheme.group_size)),
            f"{self.name}_shape": (torch.int64, (len(self.source.shape),)),
        }

    def pieces(self) -> Pieces:
        yield {f"{self.name}_shape": torch.tensor(self.source.shape)}
        offset = 1 << (self.scheme.bits - 1)
        for rows in _finite_rows(self.source):
            groups = rows.unflatten(1, (-1, self.scheme.group_size))
            scales = groups.abs().amax(-1, keepdim=True) / (offset - 0.5)
            scales[scales == 0] = torch.finfo(scales.dtype).eps
            codes = (groups / scales).clamp_(-offset, offset - 1).round_().add_(offset).to(torch.uint8).flatten(1)
            if self.scheme.bits == 4:
                codes = codes[:, 0::2] | codes[:, 1::2] << 4
            yield {f"{self.name}_packed": codes, f"{self.name}_scale": scales}


Entry = Copied | Rounded


def _dtype(tensor: LazyTensor) -> torch.dtype:
    """FP8 models compute in bf16."""
    return tensor.type.dtype or torch.bfloat16


def _finite_rows(tensor: LazyTensor) -> Iterator[torch.Tensor]:
    for start, stop in row_chunks(tensor.rows, tensor.columns):
        rows = tensor.decode(start, stop).to(_dtype(tensor))
        if rows.is_floating_point() and not torch.stack(rows.aminmax()).isfinite().all():
            raise KTransformersError(
                f"{tensor.name} holds a NaN or an infinity. Compare the file's checksum with its source."
            )
        yield rows
