"""A process that forks after it has pinned experts."""

import gc
import os
import signal
import threading
import traceback

import pytest
import torch

from ktransformers.runtime.experts.hybrid import HybridExperts
from tests.gpu.support.models import assert_matches, loaded
from tests.support import tiny

# With a real GPU, torch may abort a child that frees its tensors.
pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")]


def in_a_fork(work):
    if not (child := os.fork()):
        try:
            signal.alarm(120)
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def layers_of(model):
    backends = (getattr(module, "backend", None) for module in model.modules())
    return [backend for backend in backends if isinstance(backend, HybridExperts)]


def test_the_child_gets_no_copy_of_pinned_experts_and_says_so(gpu, qwen):
    models = [loaded(qwen, device="cuda", gpu_experts=0, gpu_prefill_threshold=4, max_context=64)]
    on_cpu, ids = loaded(qwen, device="cpu"), tiny.ids(3)
    expected = tiny.logits(on_cpu, ids)

    def child():
        first, second = layers_of(models[0])
        assert not any(part.any() for layer in (first, second) for parts in layer.streamed_bytes for part in parts)
        hidden, routing = torch.ones(1, 64), (torch.tensor([[0, 1]]), torch.ones(1, 2))
        for use in (
            lambda: first.cpu_experts(hidden, *routing),
            lambda: first.cpu_experts(hidden.clone().requires_grad_(), *routing),
            lambda: first.cpu_experts.dequantize("down_proj", 0),
            lambda: models[0].generate(ids.to(gpu.device), max_new_tokens=1),
        ):
            with pytest.raises(RuntimeError, match=r"forked.*'spawn'"):
                use()
        assert not gpu.fatal_error()
        models.clear()
        first = second = None
        gc.collect()
        assert torch.equal(tiny.logits(on_cpu, ids), expected)
        assert torch.equal(tiny.logits(loaded(qwen, device="cpu"), ids), expected)

    in_a_fork(child)
    assert_matches(models[0], qwen.stock, (4, 1))


def test_experts_that_are_not_pinned_are_shared_as_before(qwen):
    model = loaded(qwen, device="cuda", gpu_experts=0, gpu_prefill_threshold=0, max_context=64)
    experts = layers_of(model)[0].cpu_experts
    expected = experts.dequantize("down_proj", 0)
    in_a_fork(lambda: torch.testing.assert_close(experts.dequantize("down_proj", 0), expected, rtol=0, atol=0))


def test_a_fork_waits_for_another_threads_capture(gpu):
    has_begun = threading.Event()
    thread = threading.Thread(target=gpu.capture, args=[lambda: (has_begun.set(), threading.Event().wait(0.3))])

    def child():
        assert gc.isenabled()
        with pytest.raises(RuntimeError, match="forked"):
            gpu.free_memory()

    thread.start()
    has_begun.wait()
    in_a_fork(child)
    thread.join()
