"""The rig itself. What is not marked `simulated` also runs on CUDA, which shows that the two behave alike."""

import ast
import ctypes
import gc
import inspect
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

from ktransformers.kernels import devices
from tests.gpu.support import rig, torch_cuda
from tests.gpu.support.rig import lagging


@triton.jit
def scale_kernel(source, target, count, factor, BLOCK: tl.constexpr):
    for start in range(0, count, BLOCK):
        places = start + tl.arange(0, BLOCK)
        tl.store(target + places, tl.load(source + places, places < count) * factor, places < count)


@triton.jit
def bf16_kernel(pair, products, sums, SIZE: tl.constexpr):
    places = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)
    a, b = tl.load(pair[0] + places), tl.load(pair[1] + places)
    tl.store(products + places, tl.dot(a, b))
    tl.store(sums + places, tl.where((a > 0) & (b > 0), a + b, places.to(tl.bfloat16)))


def scale(gpu, source, target, factor, count=None):
    gpu.launch(scale_kernel, (1,), source, target, count or source.numel(), factor, BLOCK=16, num_warps=1)


SYNCS = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x[0]),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "list index": lambda x: x[[0, 2]],
    "tensor": lambda x: torch.tensor([1, 2], device=x.device),
    "upload": lambda x: torch.ones(2).to(x.device),
}


def test_cuda_names_the_gpu(gpu):
    assert devices.resolve("cuda") == devices.resolve("cuda:0") == gpu.device


@pytest.mark.simulated
def test_tensors_take_free_memory_for_as_long_as_a_view_lives(gpu):
    gpu.free_bytes = 4096
    torch.cuda.reset_peak_memory_stats(gpu.device)
    before = torch.cuda.memory_allocated(gpu.device)
    view = torch.zeros(700, device=gpu.device)[:1]
    assert devices.available_memory(gpu.device) == 1024
    with pytest.raises(torch.OutOfMemoryError):
        view.repeat(257)
    del view
    gc.collect()
    assert gpu.free_memory() == 4096 and not gpu.fatal_error()
    assert torch.cuda.max_memory_allocated(gpu.device) == before + 3072


def test_kernels_loop_and_round_as_torch_does(gpu, launched):
    source, target = torch.randn(1000), torch.empty(1000, dtype=torch.bfloat16, device=gpu.device)
    scale(gpu, source.to(gpu.device), target, 0.3)
    assert torch.equal(target.cpu(), (source * 0.3).bfloat16())
    assert launched == {"scale_kernel": 1}


def test_bf16_arithmetic_is_torchs(gpu):
    a, b = torch.randn(2, 32, 32).bfloat16()
    products, sums = torch.empty(2, 32, 32, device=gpu.device)
    gpu.launch(bf16_kernel, (1,), (a.to(gpu.device), b.to(gpu.device)), products, sums, SIZE=32)
    torch.testing.assert_close(products.cpu(), a.float() @ b.float())
    expected = torch.where((a > 0) & (b > 0), a + b, torch.arange(1024).view(32, 32).bfloat16())
    assert torch.equal(sums.cpu(), expected.float())


@pytest.mark.simulated
@pytest.mark.parametrize("sizes", [(20, 21), (21, 20)], ids=["load", "store"])
def test_a_kernel_cannot_leave_its_tensors(gpu, sizes):
    source, target = (torch.zeros(64, device=gpu.device)[:size] for size in sizes)
    with pytest.raises(InterpreterError, match="out-of-bounds"):
        scale(gpu, source, target, 1.0, count=21)


def test_kernels_reach_pinned_memory_but_no_other_ram(gpu):
    ones, pinned = torch.ones(4, device=gpu.device), gpu.host_zeros((8,), torch.float32)
    scale(gpu, ones, pinned[4:], 2.0)
    gpu.synchronize()
    assert pinned.tolist() == [0] * 4 + [2] * 4
    with pytest.raises(ValueError, match="access"):
        scale(gpu, ones, torch.zeros(4), 2.0)


def test_tensors_do_not_mix_with_the_hosts(gpu):
    ones = torch.ones(4, device=gpu.device)
    assert (ones * torch.tensor(2.0)).tolist() == [2] * 4
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(4)


def test_two_gpus_do_not_mix(two_gpus):
    first, second = (torch.ones(4, device=gpu.device) for gpu in two_gpus)
    assert (first.to(second.device) + second).device == two_gpus[1].device
    with pytest.raises(RuntimeError, match="same device"):
        first + second


@pytest.mark.simulated
def test_a_kernel_cannot_reach_the_other_gpu(two_gpus):
    with pytest.raises(ValueError, match="access"):
        scale(two_gpus[0], *(torch.ones(4, device=gpu.device) for gpu in two_gpus), 1.0)


@pytest.mark.simulated
def test_empty_tensors_hold_garbage(gpu):
    values = torch.empty(4, dtype=torch.bfloat16, device=gpu.device)
    assert values.isnan().all() and torch.empty_like(values).isnan().all()
    assert (values.new_empty(4, dtype=torch.int32) > 10**9).all()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modules_move_and_run(gpu, mode):
    layer, inputs = torch.nn.Linear(8, 4), torch.randn(3, 8)
    expected = layer(inputs).double()
    layer.to(gpu.device).double()
    with mode():
        outputs = layer(inputs.to(gpu.device, torch.float64)).unsqueeze_(0)
        torch.testing.assert_close(outputs.cpu(), expected[None], atol=1e-6, rtol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("sync", SYNCS)
def test_host_syncs_can_be_forbidden(gpu, no_host_sync, sync, mode):
    values = torch.ones(4, device=gpu.device)
    with mode(), no_host_sync(), pytest.raises(RuntimeError, match="synchronizing"):
        SYNCS[sync](values)


@pytest.mark.simulated  # a failed capture can spoil a real process
@pytest.mark.parametrize("work", [*SYNCS.values(), lambda x: x.copy_(torch.ones(4), non_blocking=True)])
def test_a_capture_refuses_syncs_and_pageable_copies(gpu, work):
    values = torch.ones(4, device=gpu.device)
    with pytest.raises(RuntimeError, match="during a capture"):
        gpu.capture(lambda: work(values))
    assert not gpu.is_capturing()


def test_a_graph_runs_only_when_replayed_with_new_tensors_and_old_python_values(gpu):
    inputs, total = gpu.host_zeros((4,), torch.float32), torch.zeros(4, device=gpu.device)
    factor, outputs = 2.0, []

    def work():
        scaled = torch.empty_like(total)
        scale(gpu, inputs.to(gpu.device, non_blocking=True), scaled, factor)
        total.add_(scaled[scaled.argsort()])
        outputs[:] = [total + torch.arange(4, device=gpu.device)]

    work()
    total.fill_(1)
    replay = gpu.capture(work)
    assert total.tolist() == [1] * 4
    factor, expected = 5.0, torch.ones(4)
    for _ in range(3):
        expected += 2 * inputs.normal_().sort().values
        replay()
        assert torch.equal(outputs[0].cpu(), expected + torch.arange(4))


def test_the_host_can_run_ahead(gpu):
    values = torch.ones(4, device=gpu.device)
    with lagging(gpu):
        assert (values.mul_(2) + 1).tolist() == [3] * 4


@pytest.mark.simulated
def test_a_side_stream_is_late_until_it_is_waited_for(gpu):
    buffers, marks = torch.zeros(2, 4, device=gpu.device), []
    zeroed = gpu.mark()
    with gpu.on_stream(gpu.new_stream()):
        gpu.wait_for(zeroed)
        for buffer in buffers:
            buffer.copy_(torch.ones(4), non_blocking=True)
            marks.append(gpu.mark())
    assert buffers.sum().item() == 0
    gpu.wait_for(marks[0])
    assert buffers.sum(1).tolist() == [4, 0]


@pytest.mark.simulated
def test_a_side_stream_must_wait_before_it_overwrites(gpu):
    first, second = torch.zeros(2, 4, device=gpu.device)
    gpu.synchronize()
    first.sum()
    with gpu.on_stream(gpu.new_stream()):
        second.fill_(1)
        with pytest.raises(RuntimeError, match="without waiting"):
            first.fill_(1)


def forked_graph(gpu, waits_at_fork=True, waits_before_use=True, joins=True):
    """Returns what computes (x + 1) * 2 + 1 for x, with the product on a branch."""
    x, y, z, stream = *torch.zeros(3, 1, device=gpu.device), gpu.new_stream()
    out = torch.zeros_like(x)

    def work():
        early = gpu.mark()
        torch.add(x, 1, out=y)
        forked = gpu.mark() if waits_at_fork else early
        with gpu.on_stream(stream):
            gpu.wait_for(forked)
            torch.mul(y, 2, out=z)
            done = gpu.mark()
        if waits_before_use:
            gpu.wait_for(done)
        torch.add(z, 1, out=out)
        if joins:
            gpu.wait_for(done)

    replay = gpu.capture(work)
    return lambda value: (x.fill_(value), replay(), out.item())[-1]


def test_streams_fork_and_join_in_a_graph(gpu):
    assert list(map(forked_graph(gpu), (1, 2, 3))) == [5, 7, 9]


@pytest.mark.simulated
@pytest.mark.parametrize("missing", ["waits_at_fork", "waits_before_use"])
def test_a_missing_dependency_in_a_graph_gives_a_wrong_answer(gpu, missing):
    assert list(map(forked_graph(gpu, **{missing: False}), (1, 2))) != [5, 7]


@pytest.mark.simulated
def test_a_side_stream_is_early_while_the_default_one_lags(gpu):
    source, target, stream = *torch.zeros(2, 1, device=gpu.device), gpu.new_stream()
    gpu.synchronize()
    with lagging(gpu):
        source.fill_(1)
        with gpu.on_stream(stream):
            target.copy_(source)
            copied = gpu.mark()
        gpu.wait_for(copied)
    assert target.item() == 0


@pytest.mark.simulated
def test_a_capture_cannot_wait_for_work_outside_it(gpu):
    mark = gpu.mark()
    with pytest.raises(RuntimeError, match="uncaptured work"):
        gpu.capture(lambda: gpu.wait_for(mark))


@pytest.mark.simulated
def test_a_graph_lists_its_nodes(gpu, graphs):
    values, staged = torch.ones(4, device=gpu.device), gpu.host_zeros((4,), torch.float32)

    def work():
        scaled = torch.empty_like(values)[:]
        scale(gpu, values.copy_(staged, non_blocking=True), scaled, 2.0)
        scaled.neg_()

    gpu.capture(work)
    expected = [("copy", "memcpy"), ("triton", "scale_kernel"), ("torch", "aten.neg_.default")]
    assert [[(node.kind, node.name) for node in nodes] for nodes in graphs] == [expected]


@pytest.mark.simulated
def test_a_graph_keeps_neither_its_inputs_nor_its_outputs(gpu):
    inputs, outputs = [torch.ones(4, device=gpu.device)], []
    replay, other = (gpu.capture(lambda: outputs.append(inputs[0] + 1)) for _ in range(2))
    replay()
    assert outputs[0].tolist() == [2] * 4
    other()
    assert outputs[0].isnan().all()
    inputs.clear()
    replay()
    assert outputs[0].isnan().all()
    torch.cuda.empty_cache()
    replay()
    assert "illegal memory access" in gpu.fatal_error()


@pytest.mark.simulated
def test_graphs_in_pools_of_their_own_lose_the_cublas_workspace_with_the_first(gpu):
    """`GraphPool` avoids this: https://github.com/pytorch/pytorch/issues/193402"""
    values, graphs = torch.ones(4, 4, device=gpu.device), [torch.cuda.CUDAGraph() for _ in range(2)]
    values @ values
    with gpu.on_stream(gpu.new_stream()):
        for index in range(2):
            graphs[index].capture_begin(capture_error_mode="thread_local")
            values @ values
            graphs[index].capture_end()
    del graphs[0]
    torch.cuda.empty_cache()
    graphs[0].replay()
    assert "illegal memory access" in gpu.fatal_error()


@pytest.mark.simulated
def test_copies_take_simulated_time(gpu):
    gpu.card.pcie_rate, target = 1e6, torch.empty(1000, device=gpu.device)
    for source, seconds in [(gpu.host_zeros((1000,), torch.float32), 0.004), (torch.zeros(1000), 0.008)]:
        start = gpu.mark(timed=True)
        target.copy_(source, non_blocking=True)
        assert gpu.seconds_between(start, gpu.mark(timed=True)) == pytest.approx(seconds)


@pytest.mark.simulated
class TestFaults:
    def test_an_old_driver_counts_its_gpus_and_starts_none(self, gpu, faults):
        faults.driver_version = 12080
        assert torch.cuda.device_count() == 2
        with pytest.raises(RuntimeError, match=r"too old \(found version 12080\)"):
            type(gpu)(gpu.device)

    def test_a_full_card_does_not_hinder_the_other(self, two_gpus, faults):
        faults.full_cards = [0]
        full, other = (type(gpu)(gpu.device) for gpu in two_gpus)
        with pytest.raises(torch.AcceleratorError, match="out of memory"):
            full.free_memory()
        assert list(map(forked_graph(other), (1, 2))) == [5, 7]
        assert not full.fatal_error()
        assert (full.has_context(), other.has_context()) == (False, True)

    @pytest.mark.parametrize(
        ("lack", "error"),
        [("compiler", RuntimeError), ("headers", subprocess.CalledProcessError), ("libcuda", AssertionError)],
    )
    def test_a_failing_launcher_leaves_torch_working(self, gpu, faults, lack, error):
        faults.launcher, values = lack, torch.ones(4, device=gpu.device)
        with pytest.raises(error):
            scale(gpu, values, values, 2.0)
        assert values.sum().item() == 4

    def test_pins_and_torchs_pinned_tensors_share_one_quota(self, two_gpus, faults):
        (gpu, other), memory = two_gpus, torch.zeros(3000, dtype=torch.uint8)
        faults.pin_quota = 6000
        gpu.host_zeros((2049,), torch.uint8)  # takes 4096, and keeps it
        assert not other.pin(memory)
        gpu.host_zeros((4096,), torch.uint8)
        with pytest.raises(torch.AcceleratorError, match="out of memory"):
            gpu.host_zeros((2048,), torch.uint8)
        assert gpu.staging_zeros((2048,), torch.uint8).tolist() == [0] * 2048

        faults.pin_quota = 3000
        before = rig.pinned_bytes()
        assert other.pin(memory) and rig.pinned_bytes() == before + 3000
        other.unpin(memory)
        with pytest.raises(ValueError, match="access"):
            scale(gpu, memory, memory, 1.0)
        assert gpu.pin(memory)
        del memory
        assert rig.pinned_bytes() == before

    @pytest.mark.parametrize("is_replayed", [False, True])
    def test_an_error_in_a_kernel_sticks(self, two_gpus, faults, is_replayed):
        (gpu, other), calls = two_gpus, []
        values, driver = torch.ones(4, device=gpu.device), ctypes.CDLL(gpu.driver_library)
        callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(calls.append)

        def work():
            driver.cuLaunchHostFunc(ctypes.c_void_p(gpu.stream_handle()), callback, ctypes.c_void_p(1))
            scale(gpu, values, values, 2.0)
            driver.cuLaunchHostFunc(ctypes.c_void_p(gpu.stream_handle()), callback, ctypes.c_void_p(2))

        run, faults.fatal_kernel = gpu.capture(work) if is_replayed else work, "scale_kernel"
        with nullcontext() if is_replayed else lagging(gpu):
            run()
        assert calls == [1] and driver.cuStreamQuery(ctypes.c_void_p(gpu.stream_handle())) == 700
        for call in (values.tolist, values.neg, gpu.free_memory, gpu.mark, run, lambda: gpu.capture(work)):
            with pytest.raises(RuntimeError, match="illegal memory access"):
                call()
        assert gpu.fatal_error() == "CUDA error: an illegal memory access was encountered" and not other.fatal_error()

    @pytest.mark.full
    def test_a_child_process_has_them_too(self, faults, monkeypatch):
        faults.hang = "start"
        for name, value in rig.child_environment().items():
            monkeypatch.setenv(name, value)
        code = "import torch; print(torch.cuda.device_count(), flush=True); torch.cuda.init()"
        with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as child:
            try:
                assert child.stdout.readline() == b"2\n"
                with pytest.raises(subprocess.TimeoutExpired):
                    child.wait(5)
            finally:
                child.kill()


class TestTheStandInForTorch:
    """Whatever call the simulation accepts, the installed torch accepts too."""

    @staticmethod
    def assert_accepts_less(ours, real):
        ours, real = (list(inspect.signature(each).parameters.values()) for each in (ours, real))
        for index, parameter in enumerate(ours):
            assert parameter.name == real[index].name
            assert parameter.default == real[index].default and parameter.kind == real[index].kind
        assert all(each.default is not each.empty or each.kind == each.VAR_KEYWORD for each in real[len(ours) :])

    @pytest.mark.parametrize("ours", torch_cuda.REPLACEMENTS[torch.cuda], ids=lambda each: each.__name__)
    def test_functions_and_classes(self, ours):
        real = torch_cuda.ORIGINALS[ours]
        if not inspect.isclass(ours):
            return self.assert_accepts_less(ours, real)
        self.assert_accepts_less(ours, partial(real.__new__, real))
        for name, method in inspect.getmembers(ours, inspect.isfunction):
            if not name.startswith("_"):
                self.assert_accepts_less(method, getattr(real, name))

    @pytest.mark.simulated
    def test_what_torch_has_in_cpp(self):
        tree = ast.parse((Path(torch.__file__).parent / "_C/__init__.pyi").read_text())
        declared = {node.name: node for node in tree.body if hasattr(node, "name")}

        def parameters(function):
            return [argument.arg for argument in function.args.args]

        methods = {node.name: node for node in declared["Generator"].body if isinstance(node, ast.FunctionDef)}
        for name, method in inspect.getmembers(torch_cuda.Generator, inspect.isfunction):
            assert name == "__init__" or list(inspect.signature(method).parameters) == parameters(methods[name])
        ours = inspect.signature(torch_cuda._cuda_endAllocateToPool)
        assert list(ours.parameters) == parameters(declared["_cuda_endAllocateToPool"])
        # This one is not declared, but the compiler's list of torch's C++ functions has it.
        assert "_cuda_hasPrimaryContext" in (Path(torch.__file__).parent / "_dynamo/trace_rules.py").read_text()
        fields = {node.target.id for node in declared["_CudaDeviceProperties"].body if isinstance(node, ast.AnnAssign)}
        assert set(vars(torch_cuda.get_device_properties(0))) <= fields
