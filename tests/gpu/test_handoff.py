"""The hand-off between a GPU's stream and the CPU experts, against a direct call of the same experts."""

import gc
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest
import torch

from ktransformers.errors import KTransformersError, KTransformersWarning
from ktransformers.kernels.cpu import as_array, native
from ktransformers.kernels.gpu.handoff import SIGNALLINGS, Handoff, choose_signalling, fetch_kernel, random_experts
from tests.gpu.support import rates
from tests.gpu.support.rig import lagging

HIDDEN, EXPERTS, TOP_K, MAX_TOKENS = 1088, 6, 3, 5  # more than one block of columns
CPU = native.Cpu(native.supported_isas()[0], 2)
HANDOFF = "ktransformers.kernels.gpu.handoff"

with_a_worker = pytest.mark.parametrize("handoff", ["flags", "callbacks"], indirect=True)


class Stack:
    """Layers with experts and inputs of their own."""

    def __init__(self, handoff, tokens=(2, 2, 2), deferred=(0, 0, 0), has_expert_map=False):
        self.handoff, self.tokens, self.deferred = handoff, tokens, deferred
        device = handoff.gpu.device
        self.experts = [random_experts(CPU, EXPERTS, HIDDEN, 32) for _ in tokens]
        self.inputs = [[tensor.to(device) for tensor in self.random_inputs(count)] for count in tokens]
        self.expert_map = torch.full((EXPERTS,), -1, dtype=torch.int32, device=device) if has_expert_map else None
        self.results = [torch.zeros(count, HIDDEN, device=device) for count in tokens]

    @staticmethod
    def random_inputs(tokens):
        ids = torch.rand(tokens, EXPERTS + 1).topk(TOP_K).indices.int()  # "no expert" among them
        return torch.randn(tokens, HIDDEN).bfloat16(), ids, torch.rand(tokens, TOP_K)

    def change_inputs(self):
        for tensors, tokens in zip(self.inputs, self.tokens, strict=True):
            for tensor, new in zip(tensors, self.random_inputs(tokens), strict=True):
                tensor.copy_(new)
        if self.expert_map is not None:
            self.expert_map.copy_(torch.randint(-2, 2, (EXPERTS,)))

    def submit(self, layer):
        self.handoff.submit(self.experts[layer], *self.inputs[layer], self.expert_map, self.deferred[layer])

    def forward(self):
        for layer, result in enumerate(self.results):
            self.submit(layer)
            grid = (-(-result.numel() // 1024),)
            self.handoff.gpu.launch(fetch_kernel, grid, self.handoff.wait(), result, result.numel(), BLOCK=1024)

    def expected(self):
        carried = 0
        for experts, inputs, deferred in zip(self.experts, self.inputs, self.deferred, strict=True):
            hidden, ids, weights = (tensor.cpu() for tensor in inputs)
            if self.expert_map is not None:
                ids = ids.masked_fill(torch.isin(ids, (self.expert_map.cpu() >= 0).nonzero()), EXPERTS)
            is_late = weights.argsort().argsort() < deferred
            prompt, late = (
                torch.from_numpy(CPU.experts(experts, as_array(hidden), as_array(part, torch.int64), as_array(weights)))
                for part in (ids.masked_fill(is_late, EXPERTS), ids.masked_fill(~is_late, EXPERTS))
            )
            yield prompt + carried
            carried = late if deferred else 0

    def check(self, run=None, times=1, around=nullcontext):
        for _ in range(times):
            self.change_inputs()
            with self.handoff.session(), around():
                (run or self.forward)()
            for result, expected in zip(self.results, self.expected(), strict=True):
                torch.testing.assert_close(result.cpu(), expected, rtol=0, atol=0)

    def check_both_ways(self):
        self.check(times=2)
        if self.handoff.is_capturable:
            self.check(self.handoff.capture(self.forward), times=4)


def chosen(gpu, requested="auto", **broken):
    return choose_signalling(gpu, CPU, requested, broken)[0]


@pytest.fixture(params=SIGNALLINGS)
def handoff(request, gpu):
    return Handoff(gpu, CPU, HIDDEN, TOP_K, MAX_TOKENS, request.param)


@pytest.fixture
def mock_driver():
    from tests.gpu.support import mock_driver  # it registers the simulated devices

    return mock_driver


@pytest.mark.parametrize(
    "options",
    [
        {"tokens": (1, MAX_TOKENS, 2)},
        {"has_expert_map": True},
        {"deferred": (2, 1, 0)},
        {"deferred": (1, 0, 2), "has_expert_map": True},  # what the last layer defers does not reach the next session
        {"tokens": (MAX_TOKENS + 1, 1, 2 * MAX_TOKENS), "has_expert_map": True},
    ],
    ids=["sizes", "GPU experts", "deferral", "GPU experts and deferral", "rounds"],
)
def test_results_are_those_of_a_direct_call(handoff, options):
    Stack(handoff, **options).check_both_ways()


def test_a_job_of_several_rounds_defers_nothing_and_frees_its_inputs(handoff):
    stack = Stack(handoff, tokens=(2 * MAX_TOKENS + 1,), deferred=(0,))
    (expected,) = stack.expected()
    with handoff.session():
        handoff.submit(stack.experts[0], *stack.inputs[0], deferred=2)
        stack.inputs[0][0].zero_()
        sums = handoff.wait()
    assert torch.equal(sums.cpu(), expected)


def test_the_cpu_adds_nothing_when_every_expert_is_on_the_gpu(handoff):
    stack = Stack(handoff, has_expert_map=True)
    stack.check()
    stack.expert_map.zero_()
    with handoff.session():
        stack.forward()
    assert not torch.cat(stack.results).any()


@with_a_worker
def test_the_host_runs_ahead_and_never_waits(gpu, handoff, no_host_sync):
    stack = Stack(handoff, tokens=(3, 3, 1), deferred=(1, 0, 0))
    stack.check()
    replay = handoff.capture(stack.forward)

    def ahead():
        with lagging(gpu), no_host_sync():
            stack.forward()
            replay()

    stack.check(ahead)


@pytest.mark.simulated
@with_a_worker
def test_only_the_callback_that_signals_leaves_the_compute_stream(gpu, handoff, mock_driver, monkeypatch):
    stack, enqueue = Stack(handoff, tokens=(1,), deferred=(0,)), mock_driver.build().enqueue
    compute_streams, streams = [], []

    def forward():
        compute_streams.append(gpu.stream_handle())
        stack.forward()

    monkeypatch.setattr(mock_driver.build(), "enqueue", lambda *step: streams.append(step[0]) or enqueue(*step))
    stack.check(forward)
    stack.check(handoff.capture(forward), times=2)
    requests, waits = streams[0::2], streams[1::2]
    assert waits == compute_streams
    assert set(requests).isdisjoint(waits) if handoff.signalling == "callbacks" else requests == waits


@with_a_worker
def test_graphs_share_a_handoff_and_keep_their_experts(handoff):
    first, second = Stack(handoff), Stack(handoff, tokens=(1,), deferred=(0,))
    first.check()
    replays = handoff.capture(first.forward), handoff.capture(second.forward)
    for _ in range(2):
        first.check(replays[0])
        second.check(replays[1])
    expected = list(first.expected())
    first.experts.clear()
    first.results[0].zero_()
    gc.collect()
    with handoff.session():
        replays[0]()
    assert torch.equal(first.results[0].cpu(), expected[0])


@pytest.mark.parametrize("bad_id", [-1, EXPERTS + 1])
@pytest.mark.parametrize("weight", [0.0, 2.0], ids=["deferred", "prompt"])
def test_a_failing_worker_releases_the_stream(gpu, handoff, bad_id, weight):
    stack = Stack(handoff, deferred=(1, 1, 0), has_expert_map=True)
    stack.check()
    for run in [stack.forward] + ([handoff.capture(stack.forward)] if handoff.is_capturable else []):
        _, ids, weights = stack.inputs[1]
        ids[0, :1].fill_(bad_id)
        weights[0, :1].fill_(weight)
        with pytest.raises(IndexError, match=f"expert {bad_id} is outside"), handoff.session():
            run()
        gpu.synchronize()
        stack.check(run)


def test_a_deferred_sum_needs_a_next_job_of_its_size(handoff):
    stack = Stack(handoff, tokens=(5, 2), deferred=(2, 0))
    with pytest.raises(ValueError, match="tokens after a deferral is 2, expected 5"), handoff.session():
        stack.forward()


def test_an_exception_between_submit_and_wait_leaves_nothing_behind(gpu, handoff):
    stack = Stack(handoff, deferred=(2, 2, 0))

    def fail():
        stack.submit(0)
        handoff.wait()
        stack.submit(1)
        raise ZeroDivisionError

    for around in (nullcontext(), lagging(gpu)):
        with pytest.raises(ZeroDivisionError), handoff.session(), around:
            fail()
        stack.check()
    if handoff.is_capturable:
        with pytest.raises(ZeroDivisionError):
            handoff.capture(fail)
        with pytest.raises(RuntimeError, match="must wait"):
            handoff.capture(lambda: stack.submit(0))
    stack.check_both_ways()


@pytest.mark.simulated
@with_a_worker
def test_a_job_that_is_not_waited_for_leaves_no_request_on_its_way(gpu, handoff):
    """It would start the next job before that is posted."""
    with pytest.raises(ZeroDivisionError), handoff.session():
        Stack(handoff).submit(0)
        raise ZeroDivisionError
    assert not any(stream.pending for stream in gpu.card.streams)


def test_misuse_is_refused(handoff):
    stack = Stack(handoff)
    hidden, ids, weights = stack.inputs[0]
    with pytest.raises(RuntimeError, match="inside a session"):
        stack.submit(0)
    with handoff.session():
        for arguments, message in [
            ((hidden[:0], ids, weights), "no tokens"),
            ((hidden, ids.long(), weights), "ids is torch.int64"),
            ((hidden, ids, weights, ids[0]), "expert_map is"),
            ((hidden, ids, weights, None, TOP_K), "cannot be deferred"),
        ]:
            with pytest.raises(ValueError, match=message):
                handoff.submit(stack.experts[0], *arguments)
        with pytest.raises(ValueError, match="hidden size is 64"):
            handoff.submit(random_experts(CPU, 1, 64, 32), hidden, ids, weights)
        with pytest.raises(RuntimeError, match="nothing has been submitted"):
            handoff.wait()
        stack.submit(0)
        with pytest.raises(RuntimeError, match="not been waited for"):
            stack.submit(1)
    stack.check()


def test_threads_take_turns(handoff):
    stacks = [Stack(handoff, deferred=(1, 1, 0)) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda stack: stack.check(times=3), stacks))


def test_each_gpu_has_its_own(two_gpus):
    first, second = (Stack(Handoff(gpu, CPU, HIDDEN, TOP_K, MAX_TOKENS, "callbacks")) for gpu in two_gpus)
    first.check(around=second.handoff.session)
    second.check(around=first.handoff.session)


@pytest.mark.simulated
@with_a_worker
def test_a_faulted_gpu_is_reported(handoff, mock_driver, monkeypatch):
    stack = Stack(handoff)
    with monkeypatch.context() as patch:
        patch.setattr(mock_driver.build(), "enqueue", lambda *_: mock_driver.SUCCESS)
        patch.setattr(mock_driver.build(), "query", lambda _: mock_driver.ILLEGAL_ADDRESS)
        with pytest.raises(RuntimeError, match="CUDA_ERROR_ILLEGAL_ADDRESS"), handoff.session():
            stack.forward()
    stack.check()


@pytest.mark.simulated
@with_a_worker
def test_ctrl_c_ends_the_sleep_and_the_stream_is_still_served(gpu, handoff, mock_driver, monkeypatch):
    stack, signals = Stack(handoff, deferred=(1, 1, 0)), [signal.SIGINT]

    def stay_busy(_):
        if signals:  # from a process of its own, so that it arrives while Python is not running
            subprocess.Popen(["sh", "-c", f"sleep 0.02; kill -{signals.pop():d} {os.getpid()}"])
        return mock_driver.NOT_READY

    with lagging(gpu), monkeypatch.context() as patch:
        patch.setattr(mock_driver.build(), "query", stay_busy)
        with pytest.raises(KeyboardInterrupt), handoff.session():
            stack.forward()
    stack.check()


def test_every_signalling_can_be_timed(gpu):
    seconds = rates.time_signallings(gpu, CPU, SIGNALLINGS, hidden_size=64, layers=1)
    assert list(seconds) == list(SIGNALLINGS) and all(each > 0 for each in seconds.values())


@pytest.mark.parametrize(
    ("callbacks", "flags", "expected"),
    [
        ([50] * 9, [10] * 9, "flags"),
        ([10] * 9, [50] * 9, "callbacks"),
        ([21] * 9, [20] * 9, "callbacks"),
        ([50] * 9, [9000, 10, 10] * 3, "flags"),
        ([50, 50, 1] * 3, [10] * 9, "flags"),
    ],
    ids=["flags win", "callbacks win", "a tie", "stalls", "flukes"],
)
def test_the_faster_signalling_is_chosen(gpu, monkeypatch, callbacks, flags, expected):
    times = {"callbacks": callbacks, "flags": flags}
    monkeypatch.setattr(f"{HANDOFF}.check_signalling", lambda *_: None)
    monkeypatch.setattr(f"{HANDOFF}.time_signallings", rates.time_signallings)
    monkeypatch.setattr(f"{HANDOFF}._trials", lambda gpu, cpu, way, *sizes: iter(times[way]))
    assert chosen(gpu) == expected


def test_a_busy_spell_slows_both_signallings_alike(gpu, monkeypatch):
    slowdowns, times = iter([1] * 10 + [20] * 8), {"callbacks": 50, "flags": 10}
    monkeypatch.setattr(f"{HANDOFF}._trials", lambda gpu, cpu, way, *sizes: (times[way] * each for each in slowdowns))
    assert rates.time_signallings(gpu, CPU, list(times), layers=1) == times


@pytest.mark.filterwarnings("error")
def test_a_signalling_that_is_known_to_hang_is_never_run(gpu, monkeypatch):
    checked = []
    monkeypatch.setattr(f"{HANDOFF}.check_signalling", lambda gpu, cpu, way: checked.append(way))
    assert chosen(gpu, flags="it hangs") == "callbacks"
    assert chosen(gpu, flags="it hangs", callbacks="it hangs") == "blocking"
    with pytest.raises(KTransformersError, match="with flags: it hangs"):
        chosen(gpu, "flags", flags="it hangs")
    assert checked == ["callbacks"]


def test_without_a_driver_it_blocks_and_warns_once(gpu, monkeypatch, tmp_path):
    start_worker = native.Handoff
    monkeypatch.setattr(native, "Handoff", lambda *args: start_worker(*args[:-1], str(tmp_path / "libcuda.so")))
    with pytest.raises(KTransformersError, match="driver cannot be loaded"):
        Handoff(gpu, CPU, HIDDEN, TOP_K, MAX_TOKENS, "flags")
    with pytest.warns(KTransformersWarning, match="driver cannot be loaded") as warnings:
        assert chosen(gpu) == "blocking"
    assert len(warnings) == 1
    Stack(Handoff(gpu, CPU, HIDDEN, TOP_K, MAX_TOKENS, "blocking")).check()


@pytest.mark.simulated
def test_a_driver_without_flags_uses_callbacks(gpu, mock_driver, monkeypatch):
    monkeypatch.setattr(gpu, "driver_library", mock_driver.build("WITHOUT_STREAM_MEMORY").path)
    with pytest.raises(KTransformersError, match="has no cuMemHostGetDevicePointer_v2"):
        Handoff(gpu, CPU, HIDDEN, TOP_K, MAX_TOKENS, "flags")
    assert chosen(gpu) == "callbacks"
    with pytest.raises(KTransformersError, match=r"with flags: .*has no cuMemHostGetDevicePointer_v2"):
        chosen(gpu, "flags")


@pytest.mark.simulated
@pytest.mark.parametrize("flaw", ["refused", "refused in graphs", "dropped from graphs"])
def test_flags_that_fail_their_check_are_not_used(gpu, mock_driver, monkeypatch, flaw):
    enqueue = mock_driver.build().enqueue

    def flawed(stream, kind, *step):
        if kind == mock_driver.CALL or ("graphs" in flaw and not gpu.is_capturing()):
            return enqueue(stream, kind, *step)
        return mock_driver.NOT_SUPPORTED if "refused" in flaw else mock_driver.SUCCESS

    monkeypatch.setattr(mock_driver.build(), "enqueue", flawed)
    assert chosen(gpu) == "callbacks"


@pytest.mark.simulated  # the real driver starts threads of its own
def test_the_worker_ends_with_its_handoff(gpu):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    before = threads()
    handoff = Handoff(gpu, CPU, HIDDEN, TOP_K, MAX_TOKENS, "flags")
    (worker,) = threads() - before
    Stack(handoff).check()
    del handoff
    gc.collect()
    assert worker not in threads()


FORK_AND_EXIT = """
import os, sys
from tests.gpu.support import rig
rig.install()
from ktransformers.kernels.devices import all_gpus
from tests.gpu.test_handoff import *

stack = Stack(Handoff(all_gpus()[0], CPU, HIDDEN, TOP_K, MAX_TOKENS, "callbacks"))
stack.check()
if os.fork() == 0:
    with pytest.raises(RuntimeError, match="forked"):
        stack.check()
    del stack
    gc.collect()
    os._exit(0)
assert os.wait()[1] == 0
stack.check()
"""


@pytest.mark.full
@pytest.mark.simulated  # CUDA itself does not survive a fork
def test_forking_and_exiting_are_clean():
    result = subprocess.run([sys.executable, "-c", FORK_AND_EXIT], cwd=Path(__file__).parents[2], timeout=300)
    assert result.returncode == 0
