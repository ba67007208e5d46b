"""What the Triton attention kernels share. Their softmax is in base 2, which the hardware has an instruction for."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
LOWEST = tl.constexpr(-1e30)  # where a running maximum starts: finite, so that a wholly masked tile gives no NaN


@triton.jit
def load_rows(starts: tl.tensor, is_wanted: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """[rows, PADDED] from a pointer a row, with zeros in place of what is not read."""
    columns = tl.arange(0, PADDED)[None, :]
    mask = is_wanted[:, None]
    if WIDTH < PADDED:
        mask &= columns < WIDTH
    return tl.load(starts[:, None] + columns, mask=mask, other=0.0)


@triton.jit
def store_rows(starts: tl.tensor, is_wanted: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr) -> None:
    columns = tl.arange(0, rows.shape[1])[None, :]
    tl.store(starts[:, None] + columns, rows.to(starts.dtype.element_ty), mask=is_wanted[:, None] & (columns < WIDTH))
