"""The rig itself. What is not marked `simulated` also runs on CUDA, which shows that the two behave alike."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

from ktransformers.kernels import devices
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
def test_free_memory_can_be_set(gpu):
    gpu.free_bytes = 123
    assert devices.available_memory(gpu.device) == 123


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
def test_the_side_stream_is_late_until_it_is_waited_for(gpu):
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
def test_the_side_stream_must_wait_before_it_overwrites(gpu):
    first, second = torch.zeros(2, 4, device=gpu.device)
    gpu.synchronize()
    first.sum()
    with gpu.on_stream(gpu.new_stream()):
        second.fill_(1)
        with pytest.raises(RuntimeError, match="without waiting"):
            first.fill_(1)
