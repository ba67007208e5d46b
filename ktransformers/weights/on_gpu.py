"""Takes packed weights to a GPU, once its kernels have shown that they read them right."""

from typing import TYPE_CHECKING

import torch

from ktransformers.errors import KTransformersError, first_line, warn
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.weights.packed import PackedMatrix

if TYPE_CHECKING:
    from ktransformers.kernels.gpu.matrix import GpuMatrix

_COMPARED_ROWS = 64
_TOLERANCE = 0.02  # rounding to bf16 gives about 0.003


class GpuTypes:
    """Compares each type's kernel with the CPU's reading, on the first weights of that type."""

    def __init__(self) -> None:
        self._problems: dict[tuple[Gpu, str], str | None] = {}

    def can_run(self, gpu: Gpu, matrix: PackedMatrix, is_required: bool) -> bool:
        """If not, it warns once; or it raises, if a rule has asked for the kernel by name."""
        key, is_first_problem = (gpu, matrix.type.name), not any(self._problems.values())
        if key not in self._problems:
            self._problems[key] = _disagreement(gpu, matrix)
        if (problem := self._problems[key]) is None:
            return True
        message = f"the kernel for {matrix.type.name} weights cannot be used on {gpu.name}: {problem}"
        if is_required:
            raise KTransformersError(message)
        if is_first_problem:
            warn(f"{message}. Where a kernel fails, linear layers are held in bf16, and experts stay on the CPU.")
        return False


def upload(gpu: Gpu, matrix: PackedMatrix, rows: int | None = None) -> "GpuMatrix":
    """The first matrix, or its first rows."""
    from ktransformers.kernels.gpu.matrix import GpuMatrix, Multiplier

    rows, orders = min(rows or matrix.rows, matrix.rows), None if matrix.orders is None else matrix.orders[:1]
    panels = matrix.bytes()[0].view(-(-matrix.rows // 16), -1)[: -(-rows // 16)]
    return GpuMatrix(Multiplier(gpu, matrix.type.name, 1, rows, matrix.columns, orders), panels.to(gpu.device))


def _disagreement(gpu: Gpu, matrix: PackedMatrix) -> str | None:
    x = torch.randn(3, matrix.columns, generator=torch.Generator().manual_seed(0), dtype=torch.bfloat16, device="cpu")
    try:
        actual = upload(gpu, matrix, _COMPARED_ROWS).linear(x.to(gpu.device)).cpu().float()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # compilers and drivers raise all kinds
        return first_line(error).rstrip(".")
    expected = x.float() @ matrix.dequantize(torch.arange(actual.shape[1])).T
    # Weights that are not finite are reported when they are used.
    if expected.isfinite().all() and not (actual - expected).norm() <= _TOLERANCE * expected.norm():
        return "its result differs from the CPU's"
    return None
