"""Whatever reaches the extension, it raises and goes on working."""

import gc

import numpy as np
import pytest

from ktransformers.kernels.cpu import native
from tests.support import blocks

cpu = native.Cpu(blocks.ISAS[0], 2)
rows = blocks.random_rows("Q8_0", 64, 64)
square = blocks.packed(cpu, "Q8_0", np.concatenate([rows] * 4), count=4)
on_two_nodes = native.Matrix("Q8_0", 4, 64, 64, node_bounds=[0, 2, 4])
experts = native.Experts([(square, square, square)], native.Gating())
x, ids, weights = np.ones((2, 64), np.float32), np.array([[0, 1], [2, 3]]), np.ones((2, 2), np.float32)
unaligned = np.frombuffer(bytes(1 + x.nbytes), np.float32, offset=1).reshape(x.shape)


def experts_of(*slices, **biases):
    return native.Experts(list(slices), native.Gating(), **biases)


CALLS = {
    "unknown isa": (lambda: native.Cpu("avx9", 1), ValueError),
    "no threads": (lambda: native.Cpu("portable", 0), ValueError),
    "too many threads": (lambda: native.Cpu("portable", 10**6), ValueError),
    "node: id": (lambda: native.Node(1024, 1, [0], 1), IndexError),
    "node: CPU": (lambda: native.Node(0, 1, [-1], 1), IndexError),
    "node: no CPUs": (lambda: native.Node(0, 1, [], 1), ValueError),
    "node: threads": (lambda: native.Cpu("portable", 2, nodes=[native.Node(0, 1, [0], 1)]), ValueError),
    "node_bounds: order": (lambda: native.Matrix("F32", 4, 1, 32, node_bounds=[0, 5, 4]), ValueError),
    "node_bounds: end": (lambda: native.Matrix("F32", 4, 1, 32, node_bounds=[0, 3]), ValueError),
    "node_bounds: pack without the nodes": (lambda: cpu.pack(on_two_nodes, 0, 0, rows), ValueError),
    "node_bounds: run without the nodes": (
        lambda: cpu.experts(experts_of([on_two_nodes] * 3), x, ids, weights),
        ValueError,
    ),
    "node_bounds: some slices": (lambda: experts_of([square] * 3, [on_two_nodes] * 3), ValueError),
    "gather: no such node": (lambda: cpu.gather(square, 0), IndexError),
    "gather: without the nodes": (lambda: cpu.gather(on_two_nodes, 0), ValueError),
    "unknown type": (lambda: native.Matrix("Q9", 1, 1, 32), ValueError),
    "negative size": (lambda: native.Matrix("F32", 1, -1, 32), ValueError),
    "part of a block": (lambda: native.Matrix("Q4_K", 1, 16, 128), ValueError),
    "overflowing size": (lambda: native.Matrix("F32", 2**31 - 1, 2**31 - 1, 2**31 - 1), ValueError),
    "unallocatable size": (lambda: native.Matrix("F32", 1, 2**30, 2**30), MemoryError),
    "pack: index": (lambda: cpu.pack(square, 4, 0, rows), IndexError),
    "pack: short rows": (lambda: cpu.pack(square, 0, 0, rows[:, :34]), ValueError),
    "pack: past the end": (lambda: cpu.pack(square, 0, 16, rows), ValueError),
    "pack: huge row": (lambda: cpu.pack(square, 0, 2**63 - 16, rows), ValueError),
    "pack: negative row": (lambda: cpu.pack(square, 0, -16, rows), ValueError),
    "pack: inside a panel": (lambda: cpu.pack(square, 0, 8, rows[:16]), ValueError),
    "pack: reversed bytes": (lambda: cpu.pack(square, 0, 0, rows[:, ::-1]), ValueError),
    "pack: flat": (lambda: cpu.pack(square, 0, 0, rows.ravel()), ValueError),
    "dequantize: row": (lambda: cpu.dequantize(square, 0, np.array([64])), IndexError),
    "dequantize: negative row": (lambda: cpu.dequantize(square, 0, np.array([-1])), IndexError),
    "quantize: type": (lambda: cpu.quantize("Q4_K", np.ones((1, 256), np.float32)), ValueError),
    "quantize: width": (lambda: cpu.quantize("Q8_0", np.ones((1, 40), np.float32)), ValueError),
    "linear: width": (lambda: cpu.linear(square, 0, x[:, :32].copy()), ValueError),
    "linear: scalar": (lambda: cpu.linear(square, 0, np.array(1, np.float32)), ValueError),
    "linear: index": (lambda: cpu.linear(square, -1, x), IndexError),
    "linear: dtype": (lambda: cpu.linear(square, 0, x.astype(np.float16)), TypeError),
    "linear: byte order": (lambda: cpu.linear(square, 0, x.astype(">f4")), TypeError),
    "linear: strided": (lambda: cpu.linear(square, 0, np.ones((2, 128), np.float32)[:, ::2]), TypeError),
    "linear: unaligned": (lambda: cpu.linear(square, 0, unaligned), ValueError),
    "linear: no matrix": (lambda: cpu.linear(None, 0, x), (TypeError, RuntimeError)),
    "linear: no columns": (lambda: cpu.linear(native.Matrix("F32", 1, 4, 0), 0, x[:, :0].copy()), ValueError),
    "experts: no slices": (experts_of, ValueError),
    "experts: no matrix": (lambda: experts_of((square, None, square)), ValueError),
    "experts: count": (lambda: experts_of((square, square, native.Matrix("Q8_0", 3, 64, 64))), ValueError),
    "experts: shape": (lambda: experts_of((square, native.Matrix("Q8_0", 4, 32, 64), square)), ValueError),
    "experts: formats": (lambda: experts_of([square] * 3, [native.Matrix("F32", 4, 64, 64)] * 3), ValueError),
    "experts: bias": (lambda: experts_of([square] * 3, down_bias=np.ones(64, np.float32)), ValueError),
    "experts: id too high": (lambda: cpu.experts(experts, x, ids + 2, weights), IndexError),
    "experts: negative id": (lambda: cpu.experts(experts, x, ids - 1, weights), IndexError),
    "experts: id past 32 bits": (lambda: cpu.experts(experts, x, ids + 2**32, weights), IndexError),
    "experts: id dtype": (lambda: cpu.experts(experts, x, ids.astype(np.int32), weights), TypeError),
    "experts: width": (lambda: cpu.experts(experts, x[:, :32].copy(), ids, weights), ValueError),
    "experts: tokens": (lambda: cpu.experts(experts, x, ids[:1], weights), ValueError),
    "experts: weights": (lambda: cpu.experts(experts, x, ids, weights[:, :1].copy()), ValueError),
    "experts: flat": (lambda: cpu.experts(experts, x[0], ids[0], weights[0]), ValueError),
}


@pytest.mark.parametrize("name", CALLS)
def test_raises_and_goes_on(name):
    before = cpu.experts(experts, x, ids, weights)
    call, error = CALLS[name]
    with pytest.raises(error):
        call()
    np.testing.assert_array_equal(cpu.experts(experts, x, ids, weights), before)


def test_experts_keep_their_matrices_alive():
    owner = experts_of([blocks.packed(cpu, "Q8_0", np.concatenate([rows] * 4), count=4) for _ in range(3)])
    gc.collect()
    np.testing.assert_array_equal(cpu.experts(owner, x, ids, weights), cpu.experts(experts, x, ids, weights))
