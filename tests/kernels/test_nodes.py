"""Weights on several NUMA nodes, and the real pinning and binding that one node and two CPUs can show."""

import ctypes
import errno
import mmap
import os
import platform
import re
import signal
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from ktransformers import machine
from ktransformers.kernels.cpu import native
from ktransformers.weights.packed import slice_experts
from ktransformers.weights.tensor import LazyTensor
from tests.kernels.test_experts import Layer, batch, worst_error
from tests.kernels.test_threads import succeeds_in_a_fork
from tests.support import blocks
from tests.support.topologies import cpu_with_nodes

ISA = blocks.ISAS[0]
CPUS = os.sched_getaffinity(0)
REAL_NODE = min(machine.usable_memory_nodes())
CALLS = {
    "x86_64": {"madvise": 28, "sched_setaffinity": 203, "mbind": 237, "set_mempolicy": 238, "get_mempolicy": 239},
    "aarch64": {"madvise": 233, "sched_setaffinity": 122, "mbind": 235, "set_mempolicy": 237, "get_mempolicy": 236},
}[platform.machine()]
libc = ctypes.CDLL(None)

with_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="this machine has one CPU")
with_memory_policies = pytest.mark.skipif(
    libc.syscall(CALLS["get_mempolicy"], *[None] * 5) != 0 or not Path("/proc/self/numa_maps").exists(),
    reason="this machine has no memory policies, or forbids them",
)


@pytest.fixture(scope="module")
def layer():
    return Layer(["Q4_K", "Q4_K", "Q6_K"], width=768, gpt_oss=True)


def on_two_cpus(first_threads, second_threads):
    threads = {min(CPUS): first_threads, max(CPUS): second_threads}
    nodes = [native.Node(REAL_NODE, count, [cpu], 1) for cpu, count in threads.items()]
    return native.Cpu(ISA, first_threads + second_threads, nodes=nodes)


def masks_of_other_threads():
    return [os.sched_getaffinity(thread.id) for thread in psutil.Process().threads() if thread.id != os.getpid()]


def comes_true(check):
    deadline = time.monotonic() + 30
    while not check():
        if time.monotonic() > deadline:
            return False
    return True


def populated(cpu, node_bounds=(), count=4):
    """16 MB of matrices, of which one panel is written."""
    matrix = native.Matrix("F32", count, 4096 // count, 1024, node_bounds=node_bounds)
    cpu.pack(matrix, 0, 0, np.ones((16, 4096), np.uint8))
    return matrix


def policies(matrix):
    """Of each quarter of its memory."""
    lines = [line.split() for line in Path("/proc/self/numa_maps").read_text().splitlines()]
    rows = np.frombuffer(matrix, np.uint8).reshape(4, -1)
    return [[policy for start, policy, *_ in lines if int(start, 16) <= row.ctypes.data][-1] for row in rows]


def flags_at(matrix, offset):
    """Linux's flags for the mapping that has this byte."""
    mappings = re.findall(r"^(\w+)-\w+ .*?^VmFlags:([^\n]*)", Path("/proc/self/smaps").read_text(), re.M | re.S)
    address = np.frombuffer(matrix, np.uint8).ctypes.data + offset
    return [flags for start, flags in mappings if int(start, 16) <= address][-1].split()


def is_resident(matrix):
    memory = np.frombuffer(matrix, np.uint8)
    pages = np.zeros(memory.size // mmap.PAGESIZE, np.uint8)
    libc.mincore(memory.ctypes, ctypes.c_size_t(memory.size), pages.ctypes)
    return (pages & 1).all()


def forbid(errors):
    """Makes these system calls fail in this thread and those that it starts, as a container's seccomp filter does."""
    load_number, skip_unless_equal, answer, allow, fail = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
    steps = [(load_number, 0, 0, 0)]
    for name, error in errors.items():
        steps += [(skip_unless_equal, 0, 1, CALLS[name]), (answer, 0, 0, fail | error)]
    steps.append((answer, 0, 0, allow))
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    assert libc.prctl(no_new_privileges, ctypes.c_ulong(1), None, None, None) == 0
    header = struct.pack("HP", len(steps), ctypes.addressof(program))
    assert libc.prctl(set_seccomp, ctypes.c_ulong(filter_mode), header, None, None) == 0


@pytest.mark.parametrize(
    ("kind", "width", "cores", "bounds", "shares"),
    [
        ("Q4_K", 2048, [32, 32], [0, 1024, 2048], [1 / 2] * 2),
        ("Q4_K", 2048, [32, 31], [0, 1024, 2048], [1 / 2] * 2),
        ("Q4_K", 2048, [24, 8], [0, 1536, 2048], [3 / 4, 1 / 4]),
        ("Q4_K", 768, [8, 8], [0, 256, 512, 768], [1 / 2] * 2),
        ("Q4_K", 768, [8] * 4, [0, 256, 512, 768], [1 / 4] * 4),
        ("Q4_K", 256, [8] * 4, [0, 256], [1 / 4] * 4),
        ("MXFP4", 2880, [8] * 4, [0, 704, 1440, 2176, 2880], [22 / 90, 23 / 90, 23 / 90, 22 / 90]),
        ("F32", 40, [1, 1], [0, 32, 40], [0.8, 0.2]),
    ],
)
def test_each_node_gets_its_share_however_few_the_blocks(kind, width, cores, bounds, shares):
    class Down(LazyTensor):
        read = None

    slicing = slice_experts(Down("down", blocks.BY_NAME[kind], (128, 64, width)), cpu_with_nodes(ISA, 1, cores).nodes)
    assert slicing.bounds == bounds
    assert [slicing.fraction(node) for node in range(len(cores))] == pytest.approx(shares)


@pytest.mark.parametrize("cores", [[1], [1, 1], [1, 1, 1], [1, 1, 1, 1], [5, 1, 2], [1, 60]], ids=str)
def test_nodes_change_only_rounding_and_threads_and_batches_change_nothing(layer, cores):
    inputs = batch(110)
    whole = layer.on(cpu_with_nodes(ISA, 1, cores))(*inputs)
    assert worst_error(whole, layer.ours()(*inputs)) < 1e-5
    for threads, count in [(2, 1), (3, 5), (9, 110)]:
        part = layer.on(cpu_with_nodes(ISA, threads, cores))(*(tensor[-count:] for tensor in inputs))
        assert torch.equal(part, whole[-count:])


@pytest.mark.parametrize("cores", [[1, 1], [1, 1, 1, 1], [5, 1, 2], [1, 60]], ids=str)
@pytest.mark.parametrize(("kind", "is_reordered"), [("Q4_K", False), ("BF16", False), ("INT4_G128", True)])
def test_nodes_change_no_bit_of_a_dense_product(cores, kind, is_reordered):
    alone, random = native.Cpu(ISA, 1), np.random.default_rng(0)
    # Rows that end inside a panel, too few for every node, and heads that outnumber the nodes or do not.
    for (count, rows), threads in product([(1, 421), (1, 33), (1, 1), (9, 37), (3, 16)], [1, 4, 7]):
        cpu = cpu_with_nodes(ISA, threads, cores)
        orders = np.stack([random.permutation(256) for _ in range(count)]).astype(np.int32) if is_reordered else None
        matrix = blocks.packed(cpu, kind, blocks.random_rows(kind, count * rows, 256), count, orders)
        for tokens, transposed in [(0, False), (1, False), (100, False), (2, True)]:
            x = random.normal(size=(count, tokens, rows if transposed else 256)).astype(np.float32)
            assert np.array_equal(cpu.linear_each(matrix, x, transposed), alone.linear_each(matrix, x, transposed))
        x = random.normal(size=256).astype(np.float32)
        assert np.array_equal(cpu.linear(matrix, count - 1, x), alone.linear(matrix, count - 1, x))


@pytest.mark.parametrize("cores", [[1, 1], [1, 1, 1, 1], [5, 1, 2]], ids=str)
@pytest.mark.parametrize(("hidden", "width"), [(256, 416), (256, 32), (32, 416)])
def test_nodes_change_no_bit_of_a_dense_mlp(cores, hidden, width):
    alone, shapes = native.Cpu(ISA, 1), [(width, hidden), (width, hidden), (hidden, width)]
    matrices = [blocks.packed(alone, "Q8_0", blocks.random_rows("Q8_0", *each, n)) for n, each in enumerate(shapes)]
    mlp = native.Experts([tuple(matrices)], native.Gating())
    for threads, tokens in product([1, 4, 7], [1, 100]):
        inputs = torch.randn(tokens, hidden).numpy(), np.zeros((tokens, 1), np.int64), np.ones((tokens, 1), np.float32)
        assert np.array_equal(cpu_with_nodes(ISA, threads, cores).experts(mlp, *inputs), alone.experts(mlp, *inputs))


def test_the_nodes_hold_one_copy(layer):
    def held(experts):
        return sum(part.nbytes for matrix in experts.matrices for part in matrix.bytes())

    assert held(layer.on(cpu_with_nodes(ISA, 2, [1] * 4))) == held(layer.ours())


def test_models_with_different_nodes_run_at_once_and_in_a_fork(layer):
    inputs = batch(3)
    models = [layer.on(cpu_with_nodes(ISA, threads, [1] * nodes)) for threads, nodes in [(2, 2), (5, 2), (3, 4)]]
    expected = {model: model(*inputs) for model in (*models, layer.ours())}

    def is_right(model):
        return all(np.array_equal(model(*inputs), expected[model]) for _ in range(30))

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(is_right, expected)
        assert succeeds_in_a_fork(lambda: all(map(is_right, models)))
        assert all(results)


@with_two_cpus
@pytest.mark.parametrize("torch_threads", [3, 1], ids=["torch's", "ours"])
def test_workers_stay_pinned_until_a_model_without_nodes_runs(layer, torch_threads):
    def leaves_pinned(experts, count):
        """At last: a worker that wakes late misses a job."""
        return comes_true(lambda: experts(*batch(4)).any() and masks_of_other_threads().count({max(CPUS)}) == count)

    def check():
        torch.set_num_threads(torch_threads)
        assert leaves_pinned(layer.on(on_two_cpus(1, 2)), 2) and os.sched_getaffinity(0) == CPUS
        return leaves_pinned(layer.ours(threads=3), 0) and all(mask == CPUS for mask in masks_of_other_threads())

    assert succeeds_in_a_fork(check)


@with_two_cpus
def test_the_caller_goes_to_its_node_for_the_length_of_a_job(layer):
    def check():
        experts, inputs = layer.on(on_two_cpus(1, 1)), batch(200)
        experts(*inputs)
        os.sched_setaffinity(0, {max(CPUS)})
        with ThreadPoolExecutor(1) as pool:
            seen = pool.submit(comes_true, lambda: os.sched_getaffinity(os.getpid()) == {min(CPUS)})
            while not seen.done():
                experts(*inputs)
                assert os.sched_getaffinity(0) == {max(CPUS)}
        return seen.result()

    assert succeeds_in_a_fork(check)


@with_two_cpus
@pytest.mark.parametrize("threads", [(1, 0), (2, 2)], ids=str)
def test_an_interrupt_leaves_the_caller_unpinned_and_the_nodes_usable(layer, threads):
    def interrupt(*_):
        raise KeyboardInterrupt

    def check():
        experts, inputs = layer.on(on_two_cpus(*threads)), batch(2)
        expected, prompt = experts(*inputs), batch(30_000)
        os.sched_setaffinity(0, {max(CPUS)})  # away from its node
        signal.signal(signal.SIGALRM, interrupt)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            while True:
                experts(*prompt)
        return os.sched_getaffinity(0) == {max(CPUS)} and torch.equal(experts(*inputs), expected)

    assert succeeds_in_a_fork(check)


@with_memory_policies
def test_slices_heads_and_rows_prefer_their_node():
    nodes = [native.Node(node, 1, sorted(CPUS), cores) for node, cores in [(1000, 3), (REAL_NODE, 1)]]
    cpu, real = native.Cpu(ISA, 2, nodes=nodes), f"prefer:{REAL_NODE}"  # the system has no node 1000
    sliced, heads, rows = populated(cpu, node_bounds=[0, 1, 4]), populated(cpu), populated(cpu, count=1)
    for matrix in sliced, rows:
        cpu.gather(matrix, 1)
    assert policies(sliced) == ["default", real, real, real]
    assert policies(heads) == policies(rows) == ["default", "default", "default", real]
    assert policies(populated(native.Cpu(ISA, 2))) == ["default"] * 4
    assert all(map(is_resident, (sliced, heads, rows)))


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="this system has no huge pages")
def test_no_huge_page_spans_two_nodes_that_cannot_be_bound():
    nodes = [native.Node(node, 1, sorted(CPUS), cores) for node, cores in [(1000, 3), (1001, 13)]]
    matrix, bound = populated(native.Cpu(ISA, 2, nodes=nodes), count=1), 3 << 20
    assert "nh" in flags_at(matrix, bound)
    assert "hg" in flags_at(matrix, bound - 1) and "hg" in flags_at(matrix, bound + mmap.PAGESIZE)


@with_memory_policies
def test_membind_is_seen_and_not_overridden():
    def check():
        bind, mask = 2, (1 << REAL_NODE).to_bytes(128, "little")
        assert libc.syscall(CALLS["set_mempolicy"], bind, mask, ctypes.c_ulong(1025)) == 0
        assert machine.usable_memory_nodes() == {REAL_NODE}
        cpu = native.Cpu(ISA, 1, nodes=[native.Node(REAL_NODE, 1, sorted(CPUS), 1)])
        return policies(populated(cpu, node_bounds=[0, 4])) == [f"bind:{REAL_NODE}"] * 4

    assert succeeds_in_a_fork(check)


@with_two_cpus
def test_an_old_kernel_in_a_container_that_forbids_binding(layer):
    inputs = batch(9)
    expected = layer.on(cpu_with_nodes(ISA, 1, [1, 1]))(*inputs)

    def check():
        forbid(dict.fromkeys(CALLS, errno.EPERM) | {"madvise": errno.EINVAL})
        with pytest.raises(PermissionError):
            os.sched_setaffinity(0, CPUS)
        cpu = on_two_cpus(2, 1)
        assert is_resident(populated(cpu, node_bounds=[0, 1, 4])) and is_resident(populated(cpu))
        return torch.equal(layer.on(cpu)(*inputs), expected) and all(mask == CPUS for mask in masks_of_other_threads())

    assert succeeds_in_a_fork(check)
