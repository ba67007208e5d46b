"""The PTX runner finds faults that are planted in Triton kernels, or in the PTX that they compile to."""

import re
from collections import namedtuple

import pytest
import torch
import triton
import triton.language as tl

from tests.gpu.support.compiled import execute
from tests.gpu.support.ptx import Fault

pytestmark = pytest.mark.simulated

Operand = namedtuple("Operand", ["data", "stride", "bias"])


@triton.jit
def matmul_kernel(operands, out, depth, factor, SIZE: tl.constexpr):
    a, b = operands
    across, total = tl.arange(0, SIZE), tl.zeros((SIZE, SIZE), tl.float32)
    for start in range(0, depth, SIZE):
        left = tl.load(a.data + across[:, None] * a.stride + start + across)
        total = tl.dot(left, tl.load(b.data + (start + across[:, None]) * SIZE + across * b.stride), total)
    if a.bias is not None:
        total += tl.load(a.bias + across)
    tl.store(out + across[:, None] * SIZE + across, total * factor)


def multiply(dtype=torch.bfloat16, rows=32, edit=str):
    a, b = torch.randint(-9, 9, (32, 160)).to(dtype), torch.randint(-9, 9, (160, 32)).to(dtype)
    out, bias = torch.empty(32, 32), torch.randn(32)
    operands = Operand(a[:rows], 160, bias), Operand(b, 1, None)  # Triton makes constants of 1 and None
    execute(matmul_kernel, (1,), (operands, out, 160), {"factor": 0.5, "SIZE": 32, "num_stages": 3}, edit)
    torch.testing.assert_close(out, (a.float() @ b.float() + bias) * 0.5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_pipelined_product_of_nested_arguments(dtype):
    multiply(dtype)


def test_a_fault_names_its_line_of_python():
    with pytest.raises(Fault, match=r"matmul_kernel: out-of-bounds .* `.*cp\.async.*` \(test_faults\.py:\d+\)"):
        multiply(rows=31)


@pytest.mark.parametrize(
    ("removed", "message"), [(r"bar\.sync\s+0;", "no barrier between"), (r"cp\.async\.wait_group\s+\d;", "waited for")]
)
def test_a_product_needs_its_barriers_and_waits(removed, message):
    with pytest.raises(Fault, match=f"race on shared memory.*{message}"):
        multiply(edit=lambda text: re.sub(removed, "", text))


@triton.jit
def copy_kernel(source, target, skipped):
    places = tl.arange(0, 512)
    tl.store(target + places, tl.load(source + tl.multiple_of(skipped + places, 4)))


def test_a_false_promise_of_alignment():
    source, target = torch.randn(520), torch.empty(512)
    execute(copy_kernel, (1,), (source, target, 4), {})
    assert torch.equal(target, source[4:516])
    with pytest.raises(Fault, match="misaligned access of 16 bytes"):
        execute(copy_kernel, (1,), (source, target, 2), {})


@triton.jit
def join_kernel(values, parts, counter, out, ORDER: tl.constexpr, EARLY: tl.constexpr, SPLITS: tl.constexpr):
    """The last program to arrive adds all programs' parts."""
    places = tl.arange(0, 128)
    if EARLY:
        arrived = tl.atomic_add(counter, 1, sem=ORDER)
    tl.store(parts + tl.program_id(0) * 128 + places, 2 * tl.load(values + tl.program_id(0) * 128 + places))
    if not EARLY:
        tl.debug_barrier()
        arrived = tl.atomic_add(counter, 1, sem=ORDER)
    if arrived == SPLITS - 1:
        total = tl.zeros((128,), tl.int32)
        for split in range(SPLITS):
            total += tl.load(parts + split * 128 + places)
        tl.store(out + places, total)
        tl.store(counter, 0)


def join(order="acq_rel", is_early=False, splits=3, **options):
    values, counter = torch.randint(99, (splits, 128), dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    parts, out = torch.empty_like(values), torch.empty_like(values[0])
    execute(join_kernel, (splits,), (values, parts, counter, out, order, is_early, splits), {}, **options)
    assert out.tolist() == (2 * values.sum(0)).tolist() and counter == 0


@pytest.mark.parametrize("splits", [3, 70])  # more than run at once
def test_splits_join_through_a_counter(splits):
    for seed in range(3):
        join(splits=splits, seed=seed)


def without_barriers_before_the_atomic(text):
    before, atomic, after = text.partition("atom.")
    return re.sub(r"bar\.sync\s+0;", "", before) + atomic + after


@pytest.mark.parametrize(
    "fault",
    [
        {"order": "relaxed"},
        {"order": "acquire"},
        {"order": "release"},
        {"is_early": True},
        {"edit": without_barriers_before_the_atomic},
    ],
    ids=["relaxed", "no release", "no acquire", "counted too early", "no barrier"],
)
def test_a_join_that_nothing_orders(fault):
    with pytest.raises(Fault, match=r"join_kernel: race on global memory: .* the write `.*st\.global.* the read `"):
        join(**fault)
