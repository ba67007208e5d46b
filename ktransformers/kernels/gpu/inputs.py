"""Activations in the column order that a matrix's kernel reads, which formats.py explains.

The kernel that computes them writes them in that order if it can. Otherwise they are shuffled by a launch of their own.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from ktransformers.kernels.gpu.activation import activate
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.formats import Format

_SHUFFLED_COLUMNS = 512  # by each program


class Inputs(NamedTuple):
    """Kernels take this whole, and a flag says if they have one: Triton 3.6 cannot test a tuple that holds a None."""

    rows: torch.Tensor  # [count, columns padded to whole steps]
    sums: torch.Tensor | None  # [count, steps]: each step's, for Marlin's zero points
    positions: torch.Tensor | None  # [STEP]: where each column of a step goes; None with act-order
    COLUMNS: tl.constexpr
    STEP: tl.constexpr


@dataclass(frozen=True, eq=False)
class InputLayout:
    """Matrices that have the same one can share their inputs."""

    gpu: Gpu
    columns: int
    step: int
    has_sums: bool
    is_identity: bool  # neither reordered nor padded
    orders: torch.Tensor  # [1 or experts + 1, padded columns]: where each input comes from
    positions: torch.Tensor | None

    @staticmethod
    def of(gpu: Gpu, format: Format, columns: int, orders: NDArray[np.int32] | None) -> "InputLayout":
        """`orders` is each matrix's act-order."""
        plain = _plain_layout(gpu, tuple(format.step_order), columns, format.family == "MARLIN")
        if orders is None:
            return plain
        padding = (0, len(orders) > 1), (0, plain.orders.shape[1] - columns)  # the last row serves the id "no expert"
        orders = np.pad(orders, padding, constant_values=columns)[:, plain.orders[0].tolist()]
        return replace(plain, is_identity=False, orders=torch.from_numpy(orders.copy()).to(gpu.device), positions=None)

    @property
    def is_per_expert(self) -> bool:
        return len(self.orders) > 1

    def takes_blocks_of(self, columns: int) -> bool:
        """Whether `store_inputs` can write it, in programs that each hold so many neighbouring columns."""
        return self.positions is not None and not (self.has_sums and columns % self.step)

    def empty(self, count: int) -> Inputs:
        width, device = self.orders.shape[1], self.gpu.device
        sums = torch.empty((count, width // self.step), dtype=torch.float32, device=device) if self.has_sums else None
        return self._holding(torch.empty((count, width), dtype=torch.bfloat16, device=device), sums)

    def shuffle(
        self,
        x: torch.Tensor,
        factors: torch.Tensor | None = None,
        gating: tuple[float, ...] | None = None,
        experts: torch.Tensor | None = None,
        out: Inputs | None = None,
    ) -> Inputs:
        """From x [tokens, columns], or gating(x, factors). Experts with orders of their own get a row each."""
        if self.is_identity and factors is None and out is None and x.dtype == torch.bfloat16:
            return self._holding(x, None)
        experts = experts if self.is_per_expert else None
        count, width = len(x if experts is None else experts), self.orders.shape[1]
        out = out or self.empty(count)
        self.gpu.launch(
            shuffle_kernel,
            (count, triton.cdiv(width, _SHUFFLED_COLUMNS)),
            *(x, factors, gating, self.orders, experts, out.rows, out.sums, count // len(x), self.columns, width),
            STEP=self.step,
            BLOCK=_SHUFFLED_COLUMNS,
        )
        return out

    def _holding(self, rows: torch.Tensor, sums: torch.Tensor | None) -> Inputs:
        return Inputs(rows, sums, self.positions, tl.constexpr(self.columns), tl.constexpr(self.step))


@cache
def _plain_layout(gpu: Gpu, step_order: tuple[int, ...], columns: int, has_sums: bool) -> InputLayout:
    order = (np.arange(0, columns, len(step_order))[:, None] + np.array(step_order)).reshape(1, -1)
    is_identity = np.array_equal(order[0], np.arange(columns))
    tables = (torch.from_numpy(table.astype(np.int32)).to(gpu.device) for table in (order, np.argsort(step_order)))
    return InputLayout(gpu, columns, len(step_order), has_sums, is_identity, *tables)


class Activations:
    """Contiguous rows [tokens, columns] that several matrices multiply. They are shuffled once for each layout."""

    def __init__(self, rows: torch.Tensor, shuffled: dict[InputLayout, Inputs] | None = None) -> None:
        self.rows, self._shuffled = rows, shuffled or {}

    def shuffled(self, layout: InputLayout, experts: torch.Tensor | None = None) -> Inputs:
        """`experts` are each pair's."""
        if layout.is_per_expert:  # a row for each pair is too much to keep
            return layout.shuffle(self.rows, experts=experts)
        if layout not in self._shuffled:
            self._shuffled[layout] = layout.shuffle(self.rows)
        return self._shuffled[layout]


@triton.jit
def store_inputs(
    inputs: tl.tuple, rows: tl.tensor, is_wanted: tl.tensor, first: tl.tensor, stop: tl.tensor, values: tl.tensor
) -> None:
    """`values` [rows, a block] are the columns from `first` on, of which those before `stop` exist.

    `rows` and `is_wanted` are [rows, 1]. The block that starts a row also writes its padding.
    """
    STEP: tl.constexpr = inputs.STEP
    STEPS: tl.constexpr = (inputs.COLUMNS + STEP - 1) // STEP
    column, starts = first + tl.arange(0, values.shape[1])[None, :], inputs.rows + rows * (STEPS * STEP)
    values = tl.where(column < stop, values, 0).to(tl.bfloat16)
    tl.store(starts + _position(inputs, column), values, is_wanted & (column < stop))
    if inputs.sums is not None:
        steps = first // STEP + tl.arange(0, values.shape[1] // STEP)[None, :]
        totals = tl.sum(tl.reshape(values.to(tl.float32), (values.shape[0], values.shape[1] // STEP, STEP)), 2)
        tl.store(inputs.sums + rows * STEPS + steps, totals, is_wanted & (steps * STEP < stop))
    if inputs.COLUMNS < STEPS * STEP:
        last = (STEPS - 1) * STEP + tl.arange(0, STEP)[None, :]
        tl.store(starts + _position(inputs, last), 0.0, is_wanted & (last >= inputs.COLUMNS) & (first == 0))


@triton.jit
def _position(inputs: tl.tuple, column: tl.tensor) -> tl.tensor:
    return column - column % inputs.STEP + tl.load(inputs.positions + column % inputs.STEP)


@triton.jit(do_not_specialize=["copies", "columns"])
def shuffle_kernel(
    source: tl.tensor,
    factors: tl.tensor,
    gating: tl.tuple,
    orders: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    copies: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Gathers, and so serves act-order too. With `factors`, it activates the values first."""
    row, positions = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if experts is not None:
        orders += tl.load(experts + row).to(tl.int64) * width
    column = tl.load(orders + positions, positions < width, columns)
    offsets = row // copies * columns + column
    values = tl.load(source + offsets, column < columns, 0).to(tl.float32)
    if factors is not None:
        values = activate(values, tl.load(factors + offsets, column < columns, 0).to(tl.float32), gating)
    values = values.to(tl.bfloat16)
    tl.store(out + row * width + positions, values, positions < width)
    if sums is not None:
        steps = tl.program_id(1) * (BLOCK // STEP) + tl.arange(0, BLOCK // STEP)
        totals = tl.sum(tl.reshape(values.to(tl.float32), (BLOCK // STEP, STEP)), 1)
        tl.store(sums + row * (width // STEP) + steps, totals, steps * STEP < width)
