"""Products with packed weights on a GPU: bf16 inputs, fp32 scales and sums."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from triton import cdiv, next_power_of_2

from ktransformers.errors import KTransformersError
from ktransformers.kernels.gpu.device import HOPPER, Gpu
from ktransformers.kernels.gpu.formats import Format, format_of, table_of
from ktransformers.kernels.gpu.products import product_kernel, shuffle_kernel, widen_kernel

_FEW_TOKENS = 16
_FUSED_TOKENS = 128  # for more, it pays to widen the weights once and leave the product to cuBLAS
_WIDENED_WEIGHTS = 1 << 25  # at a time
_SHUFFLED_COLUMNS = 512  # by each program
_MOST_SPLITS = 8
_LEAST_SPLIT_COLUMNS = 512


@dataclass(frozen=True)
class Tiling:
    rows: int
    tokens: int
    warps: int
    stages: int
    programs: int  # for each multiprocessor; the columns are split until there are that many
    registers: int | None = None  # where the assembler would spill a few to fit more programs


def choose_tiling(capability: tuple[int, int], format: Format, tokens: int) -> Tiling:
    """Registers set the limits: the more a type needs for decoding, the fewer are left for tokens."""
    if format.family.startswith(("IQ1", "IQ2", "IQ3")):
        return Tiling(128, 16, warps=8, stages=2 if capability == HOPPER else 1, programs=1, registers=255)
    if tokens <= _FEW_TOKENS:
        rows, stages = (128, 4) if format.family == "MARLIN" else (64, 3)
        return Tiling(rows, 16, warps=4, stages=stages, programs=2)
    if format.step_columns == 256 and (capability != HOPPER or format.bits == 3):
        return Tiling(64, 32, warps=8, stages=2, programs=1, registers=255)
    return Tiling(64, 64, warps=4, stages=2, programs=2, registers=None if capability == HOPPER else 255)


@dataclass(frozen=True)
class Inputs:
    """As a matrix's kernel reads them."""

    values: torch.Tensor  # [count, padded columns]
    sums: torch.Tensor | None  # [steps, count]
    orders: torch.Tensor  # that they were made with


@dataclass(frozen=True)
class Segments:
    """Which matrix makes which outputs.

    With `places`, segment i is output i alone, by the matrix places[experts[i]], or by none if that is negative.
    With `bounds`, it is matrix i and the outputs order[bounds[e] : bounds[e + 1]], where e = experts[i].
    """

    experts: torch.Tensor
    places: torch.Tensor | None = None
    bounds: torch.Tensor | None = None
    order: torch.Tensor | None = None


class Multiplier:
    """For `count` matrices of one type and shape, wherever on the GPU their bytes lie."""

    def __init__(
        self, gpu: Gpu, type: str, count: int, rows: int, columns: int, orders: NDArray[np.int32] | None = None
    ) -> None:
        self.gpu, self.count, self.rows, self.columns = gpu, count, rows, columns
        self.format = format_of(type)
        self._tiles = cdiv(columns, self.format.tile_columns)
        self._steps = cdiv(columns, self.format.step_columns)
        self._table = _table(gpu, type)
        self._arrivals = torch.zeros(count * cdiv(rows, 16), dtype=torch.int32, device=gpu.device)
        # [1 or count + 1, padded columns]: where each input comes from. The last row serves the id "no expert".
        self.orders = _plain_order(gpu, tuple(self.format.step_order), columns)
        if orders is not None:
            orders = np.pad(orders, ((0, count > 1), (0, self.orders.shape[1] - columns)), constant_values=columns)
            self.orders = torch.from_numpy(orders[:, self.orders[0].tolist()].copy()).to(gpu.device)

    def shuffle(
        self,
        x: torch.Tensor,
        factors: torch.Tensor | None = None,
        gating: tuple[float, ...] | None = None,
        experts: torch.Tensor | None = None,
    ) -> Inputs:
        """From x [tokens, columns], or gating(x, factors). Experts with orders of their own get a row each."""
        experts = experts if len(self.orders) > 1 else None
        count, width = len(x if experts is None else experts), self.orders.shape[1]
        values = x.new_empty((count, width), dtype=torch.bfloat16)
        sums = x.new_empty((self._steps, count), dtype=torch.float32) if self.format.family == "MARLIN" else None
        self.gpu.launch(
            shuffle_kernel,
            (count, cdiv(width, _SHUFFLED_COLUMNS)),
            *(x, factors, gating, self.orders, experts, values, sums),
            *(count, count // len(x), x.stride(0), self.columns, width),
            STEP=self.format.step_columns,
            BLOCK=_SHUFFLED_COLUMNS,
        )
        return Inputs(values, sums, self.orders)

    def multiply(
        self,
        matrices: torch.Tensor,
        inputs: Inputs,
        bias: torch.Tensor | None,
        out: torch.Tensor,
        segments: Segments | None = None,
    ) -> None:
        """`out` is contiguous, and has one or several rows for each of the inputs."""
        count, listed = len(out), 0 if segments is None else len(segments.experts)
        is_sorted = segments is not None and segments.bounds is not None
        tiling = choose_tiling(
            self.gpu.capability, self.format, count // self.count if is_sorted else 1 if segments else count
        )
        # Each sorted expert may end in a block that is not full.
        blocks = listed + (0 if segments and not is_sorted else cdiv(count, tiling.tokens))
        programs = blocks, cdiv(self.rows, tiling.rows)
        splits = self._splits(blocks * programs[1], tiling) if blocks <= self.count and not is_sorted else 1
        partials = out.new_empty((splits, *out.shape), dtype=torch.float32) if splits > 1 else None
        self.gpu.launch(
            product_kernel,
            (*programs, splits),
            *(inputs.values, inputs.sums, matrices, self._table, bias, out, partials, self._arrivals),
            *((segments.experts, segments.places, segments.bounds, segments.order) if segments else [None] * 4),
            *(count, count // len(inputs.values), listed, len(inputs.values), self.rows, self._tiles, self._steps),
            FORMAT=self.format,
            ROWS=tiling.rows,
            TOKENS=tiling.tokens,
            SPLITS=splits,
            STAGES=tiling.stages,
            SEGMENTS=next_power_of_2(self.count) if is_sorted else 0,
            num_warps=tiling.warps,
            num_stages=1,
            maxnreg=tiling.registers,
        )

    def widen(self, matrix: torch.Tensor, start: int, stop: int, dtype: torch.dtype) -> torch.Tensor:
        """Rows from the first of a panel on, in the order of `orders`."""
        out = matrix.new_empty((stop - start, self.orders.shape[1]), dtype=dtype)
        arguments = matrix, self._table, out, start // 16, len(out), self._tiles
        self.gpu.launch(widen_kernel, (cdiv(len(out), 32), self._steps), *arguments, FORMAT=self.format, ROWS=32)
        return out

    def _splits(self, programs: int, tiling: Tiling) -> int:
        splits, most = 1, min(_MOST_SPLITS, self.columns // _LEAST_SPLIT_COLUMNS)
        while programs * splits < tiling.programs * self.gpu.multiprocessors and 2 * splits <= most:
            splits *= 2
        return splits


class GpuMatrix:
    """A linear layer's weights."""

    def __init__(self, multiplier: Multiplier, data: torch.Tensor) -> None:
        self.multiplier, self.data = multiplier, data
        self.rows, self.columns = multiplier.rows, multiplier.columns

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if x.device != self.data.device or x.shape[-1] != self.columns:
            raise KTransformersError(
                f"the input must be {self.columns} wide and on {self.data.device}, not {x.shape[-1]} on {x.device}."
            )
        out = x.new_empty((*x.shape[:-1], self.rows))
        if out.numel():
            inputs = self.multiplier.shuffle(x.reshape(-1, self.columns).contiguous())
            self.apply(inputs, bias, out.view(-1, self.rows))
        return out

    def apply(self, inputs: Inputs, bias: torch.Tensor | None, out: torch.Tensor) -> None:
        if len(out) <= _FUSED_TOKENS or out.dtype != torch.bfloat16:
            return self.multiplier.multiply(self.data, inputs, bias, out)
        step = cdiv(_WIDENED_WEIGHTS, 256 * self.columns) * 256
        for start in range(0, self.rows, step):
            weights = self.multiplier.widen(self.data, start, min(start + step, self.rows), out.dtype)
            torch.mm(inputs.values, weights.T, out=out[:, start : start + step])
        if bias is not None:
            out += bias

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        places = self.multiplier.orders[0].argsort()[: self.columns]
        return self.multiplier.widen(self.data, 0, self.rows, dtype).index_select(1, places)

    def __deepcopy__(self, memo: dict[int, Any]) -> "GpuMatrix":
        return self  # never changed after loading


@cache
def _table(gpu: Gpu, type: str) -> torch.Tensor:
    return torch.from_numpy(table_of(type)).to(gpu.device)


@cache
def _plain_order(gpu: Gpu, step_order: tuple[int, ...], columns: int) -> torch.Tensor:
    """Matrices that get the same tensor can share their inputs."""
    order = np.arange(0, columns, len(step_order))[:, None] + np.array(step_order)
    return torch.from_numpy(order.astype(np.int32).reshape(1, -1)).to(gpu.device)
