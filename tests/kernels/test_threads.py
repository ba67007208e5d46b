import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from ktransformers import machine, optimize_and_load_gguf
from ktransformers.errors import KTransformersWarning
from ktransformers.kernels.cpu import native, select_cpu
from tests.support import blocks, tiny

matrix = blocks.packed(native.Cpu("portable", 1), "Q4_K", blocks.random_rows("Q4_K", 512, 512))
x = np.random.default_rng(0).normal(size=(9, 512)).astype(np.float32)
expected = native.Cpu(blocks.ISAS[0], 1).linear(matrix, 0, x)

# With as many threads as torch, its team runs the kernels. Otherwise our own workers do.
on_both_kinds_of_worker = pytest.mark.parametrize("threads", [2, 3], ids=["torch's", "ours"])


@pytest.fixture(autouse=True)
def two_torch_threads():
    torch.set_num_threads(2)


def is_right(threads, repeats=1):
    cpu = native.Cpu(blocks.ISAS[0], threads)
    return all(np.array_equal(cpu.linear(matrix, 0, x), expected) for _ in range(repeats))


def succeeds_in_a_fork(check):
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(not check()))
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode == 0


def test_several_python_threads_at_once():
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, [2, 3, 5, 2], [200] * 4))


@on_both_kinds_of_worker
def test_fork_while_another_thread_is_inside_the_pool(threads):
    assert is_right(threads)
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(is_right, threads, 3000)
        assert all(succeeds_in_a_fork(lambda: is_right(threads, 10)) for _ in range(3))
        assert busy.result()
    assert is_right(threads)


def test_a_whole_model_runs_in_a_fork_and_in_two_threads(moe):
    model, ids = optimize_and_load_gguf(moe.empty()), tiny.ids(200)
    logits = tiny.logits(model, ids)
    assert succeeds_in_a_fork(lambda: torch.equal(tiny.logits(model, ids), logits))
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(lambda _: tiny.logits(model, ids), range(6)):
            assert torch.equal(result, logits)


@on_both_kinds_of_worker
def test_threads_persist_and_go_to_sleep(threads):
    def tasks():
        return {thread.id for thread in psutil.Process().threads()}

    def running():
        return [task for task in tasks() if task != os.getpid() and psutil.Process(task).status() == "running"]

    assert is_right(threads)
    before = tasks()
    assert is_right(threads, 20)
    assert tasks() <= before
    deadline = time.monotonic() + 30
    while running() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not running()


def test_too_many_threads_are_clamped():
    with pytest.warns(KTransformersWarning, match="threads=999 is more than"):
        assert select_cpu(999).threads == len(machine.usable_cpus())


def test_the_threads_option_binds_torch_too(moe):
    model = optimize_and_load_gguf(moe.empty(), threads=1)
    assert model.lm_head.weight.matrix.cpu.threads == torch.get_num_threads() == 1
