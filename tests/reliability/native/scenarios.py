"""What threads can do to the extension, run with another build of it. It ends with work in flight.

python -m tests.reliability.native.scenarios EXTENSION ISA MODEL...
"""

import gc
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch

EXTENSION, ISA, *MODELS = sys.argv[1:]
_loader = ExtensionFileLoader("ktransformers.kernels._native", EXTENSION)
sys.modules[_loader.name] = native = module_from_spec(spec_from_loader(_loader.name, _loader))
_loader.exec_module(native)

from ktransformers import load_config, optimize_and_load_gguf  # noqa: E402
from ktransformers.engine.scheduler import Scheduler  # noqa: E402
from tests.support import blocks, tiny, topologies  # noqa: E402
from tests.support.engine import finish, prompt, start  # noqa: E402

CPU = native.Cpu(ISA, 3)
WIDTH = 256


def load(source, nodes=("0-7",), **options):
    with pytest.MonkeyPatch.context() as patch, TemporaryDirectory() as root:
        topologies.describe(patch, Path(root), nodes)
        patch.setattr("ktransformers.kernels.cpu.select_isa", lambda _: ISA)  # the build lacks what that compares
        # ThreadSanitizer cannot see OpenMP's barriers. While torch has one thread, our own workers do the work.
        patch.setattr(torch, "set_num_threads", lambda _: None)
        return optimize_and_load_gguf(tiny.empty(load_config(source)), None, source, threads=3, **options)


def random_matrix(count, rows=WIDTH):
    matrix = native.Matrix("Q4_K", count, rows, WIDTH)
    for index in range(count):
        CPU.pack(matrix, index, 0, blocks.random_rows("Q4_K", rows, WIDTH, seed=index))
    return matrix


def models_run_at_once():
    def answers(model):
        scheduler = Scheduler(model, max_context=256, chunk_size=48)
        started = [start(scheduler, prompt(length), 3) for length in (67, 70, 5)]
        finish(scheduler)
        assert not any(answer.result.error for answer in started)
        return [answer.tokens for answer in started], model.generate(tiny.ids(9), max_new_tokens=3).tolist()

    first, second, *others = MODELS
    models = [load(first), load(second, ["0", "1-4", "5-7"]), load(first, fuse=False), *map(load, others)]
    alone = list(map(answers, models))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answers, models)) == alone


def a_model_is_freed_during_a_call():
    model, is_inside = load(MODELS[0], ["0-3", "4-7"]), threading.Event()
    outcomes = []

    def watch(frame, event, function):
        if getattr(function, "__name__", None) == "run" and event.startswith("c_"):
            outcomes.append((event, is_freed))
            is_inside.set()

    def call():
        sys.setprofile(watch)
        with suppress(AttributeError):  # of the Python that follows
            tiny.logits(model, tiny.ids(500))

    is_freed, caller = False, threading.Thread(target=call)
    gc.freeze()  # or the collection below could outlast the call
    caller.start()
    is_inside.wait()
    gc.unfreeze()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)  # the call goes on, and cannot return before all is freed
    for module in list(model.modules()):
        vars(module).clear()
    gc.collect()
    is_freed = True
    sys.setswitchinterval(interval)
    caller.join()
    assert outcomes[:2] == [("c_call", False), ("c_return", True)], outcomes


def a_signal_ends_a_call():
    matrix, inputs = random_matrix(1, rows=8192), np.ones((512, WIDTH), np.float32)
    expected = CPU.linear(matrix, 0, inputs[:2])
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    with pytest.raises(KeyboardInterrupt):
        while True:
            CPU.linear(matrix, 0, inputs)
    assert np.array_equal(CPU.linear(matrix, 0, inputs[:2]), expected)


def a_handoff_is_freed_while_it_works():
    experts = native.Experts([(random_matrix(2), random_matrix(2), random_matrix(2))], native.Gating())
    hidden = torch.randn(4, WIDTH).bfloat16()
    ids, weights = np.tile(np.arange(2, dtype=np.int32), (4, 1)), np.ones((4, 2), np.float32)
    header, result = np.array([0, 4, 0], np.int32), np.empty((4, WIDTH), np.float32)
    mailbox = native.Mailbox(CPU, header, hidden.view(torch.uint16).numpy(), ids, weights, result)
    mailbox.add_layer(experts)
    done = np.zeros(1, np.int32)
    handoff = native.Handoff(mailbox, np.zeros(1, np.int32), done, "callbacks", EXTENSION)
    expected = CPU.experts(experts, hidden.float().numpy(), ids.astype(np.int64), weights)

    handoff.expect(21, 0)
    for _ in range(20):
        done[0] = result[:] = 0
        handoff.enqueue_request(0)
        handoff.enqueue_wait(0)
        assert np.array_equal(result, expected)
    handoff.enqueue_request(0)
    del handoff, mailbox, experts, result


def work_is_left_in_flight():
    """Short calls come back while Python is finalized, and long ones last until the process ends."""
    matrix, have_begun = random_matrix(1, rows=8192), threading.Barrier(4)

    def work(cpu, tokens):
        inputs = np.ones((tokens, WIDTH), np.float32)
        have_begun.wait()
        while True:
            cpu.linear(matrix, 0, inputs)

    for arguments in (native.Cpu(ISA, 1), 1), (CPU, 64), (topologies.cpu_with_nodes(ISA, 3, [1, 1]), 2048):
        threading.Thread(target=work, args=arguments, daemon=True).start()
    have_begun.wait()


for scenario in (
    models_run_at_once,
    a_model_is_freed_during_a_call,
    a_signal_ends_a_call,
    a_handoff_is_freed_while_it_works,
    work_is_left_in_flight,
):
    scenario()
    print(scenario.__name__, flush=True)
