from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ktransformers.kernels.cpu import native
from tests.support import blocks

every_kernel = pytest.mark.parametrize(
    ("isa", "kind"), [pytest.param(isa, kind, marks=blocks.marks(kind)) for isa in blocks.ISAS for kind in blocks.TYPES]
)


@every_kernel
@settings(max_examples=15, deadline=None, derandomize=True)
@given(rows=st.integers(1, 300), steps=st.integers(1, 19), tokens=st.integers(1, 140), threads=st.integers(1, 5))
def test_ragged_products(isa, kind, rows, steps, tokens, threads):
    columns = steps * (17 if kind in blocks.FLOAT_TYPES else blocks.block_columns(kind))
    x = np.random.default_rng(tokens).normal(size=(tokens, columns)).astype(np.float32)
    cpu, stored = native.Cpu(isa, threads), blocks.random_rows(kind, rows, columns)
    blocks.check_product(cpu.linear(blocks.packed(cpu, kind, stored), 0, x), kind, stored, x)


@every_kernel
def test_a_token_is_bit_identical_in_any_batch_on_any_threads(isa, kind):
    matrix = blocks.packed(native.Cpu(isa, 1), kind, blocks.random_rows(kind, 150, 768))
    x = np.random.default_rng(0).normal(size=(131, 768)).astype(np.float32)
    whole = native.Cpu(isa, 1).linear(matrix, 0, x)
    for threads, count in enumerate([1, 2, 3, 4, 5, 6, 7, 64, 65], 1):
        np.testing.assert_array_equal(native.Cpu(isa, threads).linear(matrix, 0, x[-count:]), whole[-count:])


def test_so_is_its_product_with_a_transpose():
    cpu = native.Cpu(blocks.ISAS[0], 2)
    matrix = blocks.packed(cpu, "Q4_K", blocks.random_rows("Q4_K", 2 * 37, 256), 2)
    x = np.random.default_rng(0).normal(size=(2, 19, 37)).astype(np.float32)
    alone = np.concatenate([cpu.linear_each(matrix, x[:, [token]].copy(), True) for token in range(19)], axis=1)
    for count in (2, 8, 9, 19):
        np.testing.assert_array_equal(cpu.linear_each(matrix, x[:, :count].copy(), True), alone[:, :count])


@every_kernel
def test_streams_change_no_bit(isa, kind):
    """The bands have whole runs, ragged ones and runs without a partner, and the longest passes a block's 768 rows."""
    cpu, x = native.Cpu(isa, 1), np.random.default_rng(0).normal(size=(17, 256)).astype(np.float32)
    for rows in (5, 90, 420, 1700):
        matrix = blocks.packed(cpu, kind, blocks.random_rows(kind, rows, 256))
        by_strips = cpu.linear(matrix, 0, x)
        for cpu.streams, count in product((1, 2, 3, 8), (1, 2, 7, 8, 9, 16)):
            np.testing.assert_array_equal(cpu.linear(matrix, 0, x[:count]), by_strips[:count])


@pytest.mark.parametrize("streams", [0, 9])
def test_a_number_of_streams_without_room_is_refused(streams):
    with pytest.raises(ValueError, match="between 1 and 8"):
        native.Cpu(blocks.ISAS[0], 1).streams = streams


def test_leading_dimensions_and_empty_batches():
    cpu = native.Cpu(blocks.ISAS[0], 2)
    matrix = blocks.packed(cpu, "Q8_0", blocks.random_rows("Q8_0", 5, 32))
    for shape in [(), (2, 3), (0,), (2, 0)]:
        assert cpu.linear(matrix, 0, np.ones((*shape, 32), np.float32)).shape == (*shape, 5)


@pytest.mark.parametrize("isa", blocks.ISAS)
@pytest.mark.parametrize("kind", ["BF16", "Q4_K", "IQ2_XS", "INT4_G128", "FP8_G64"])
@pytest.mark.parametrize("reordered", [False, True])
def test_a_product_for_each_matrix_and_for_its_transpose(isa, kind, reordered):
    cpu, rng = native.Cpu(isa, 3), np.random.default_rng(0)
    count, rows, columns = 3, 37, 75 if kind == "BF16" else 512
    orders = np.stack([rng.permutation(columns) if reordered else np.arange(columns) for _ in range(count)])
    stored = blocks.random_rows(kind, count * rows, columns)
    plain = blocks.packed(cpu, kind, stored, count)
    matrix = blocks.packed(cpu, kind, stored, count, orders.astype(np.int32) if reordered else None)
    weights = np.take_along_axis(blocks.dequantize(stored, kind).reshape(count, rows, -1), orders.argsort()[:, None], 2)
    np.testing.assert_array_equal(
        cpu.dequantize(matrix, 2, np.arange(rows)), cpu.dequantize(plain, 2, np.arange(rows))[:, orders[2].argsort()]
    )

    for tokens in (0, 1, 70):
        x = rng.normal(size=(count, tokens, columns)).astype(np.float32)
        expected = [
            cpu.linear(plain, index, np.ascontiguousarray(x[index][:, orders[index]])) for index in range(count)
        ]
        np.testing.assert_array_equal(cpu.linear_each(matrix, x), expected)
        np.testing.assert_array_equal(cpu.linear(matrix, 1, x[1]), expected[1])
        y = rng.normal(size=(count, tokens, rows)).astype(np.float32)
        np.testing.assert_allclose(
            cpu.linear_each(matrix, y, transposed=True), y @ weights.astype(np.float64), atol=1e-6
        )
