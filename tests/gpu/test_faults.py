"""A sticky CUDA error stops everything, and says so. Any other error stays inside its call."""

import warnings

import pytest
import torch

from ktransformers.engine.engine import Engine
from ktransformers.engine.requests import EngineClosed
from ktransformers.engine.scheduler import Scheduler
from ktransformers.errors import FatalGpuError, KTransformersError
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.runtime.model_runner import ModelRunner
from tests.gpu.support.models import loaded, saved_in_bf16
from tests.support import tiny
from tests.support.engine import Answer, prompt

pytestmark = pytest.mark.simulated

MESSAGE = "Simulated GPU has failed: CUDA error: an illegal memory access.*the process must be restarted"
OPTIONS = {"device": "cuda", "gpu_experts": 0, "max_context": 256}
PATIENCE = 120  # seconds; only a hang takes so long


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    config = tiny.config("qwen3_moe", num_hidden_layers=1, eos_token_id=None)
    return saved_in_bf16(config, tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def model(saved):
    return loaded(saved, **OPTIONS)


@pytest.fixture
def engine(model):
    yield (engine := Engine(model, max_running=2))
    engine.close()


def test_generate_and_forward_say_that_the_process_must_be_restarted(model, faults):
    """The GPU dies in a replay, while the host waits for its request to the CPU experts."""
    ids = tiny.ids(2).to(model.device)

    def fail_in_the_third_step(ids, scores):
        faults.fatal_kernel = "*" if ids.shape[1] == 3 else None
        return scores

    with pytest.raises(ZeroDivisionError):  # any other error is left as it is
        model.generate(ids, max_new_tokens=1, logits_processor=[lambda *_: 1 / 0])
    with pytest.raises(FatalGpuError, match=MESSAGE):
        model.generate(ids, max_new_tokens=5, logits_processor=[fail_in_the_third_step])
    for call in (model.generate, model, model.model):
        with pytest.raises(FatalGpuError, match=MESSAGE):
            call(ids)


@pytest.mark.parametrize(
    "check",
    [
        "ktransformers.weights.loader.check_gpu_linear",
        "ktransformers.kernels.gpu.attention.check_backend",
        "ktransformers.kernels.gpu.handoff.check_signalling",
        "ktransformers.runtime.model_runner.ModelRunner._compare_with_modules",
    ],
)
def test_a_self_check_that_kills_the_context_has_no_fallback(gpu, saved, monkeypatch, check):
    calls = []

    def kill(*args, **kwargs):
        calls.append(check)
        gpu.card.kill()
        raise RuntimeError("Triton Error [CUDA]: unspecified launch failure")

    monkeypatch.setattr(check, kill)
    with warnings.catch_warnings(record=True) as shown, pytest.raises(FatalGpuError, match=MESSAGE):
        warnings.simplefilter("always")
        loaded(saved, **OPTIONS | {"gpu_experts": 2})
    assert (calls, shown) == ([check], [])


@pytest.mark.full
def test_no_other_graph_is_tried_after_a_replay_has_killed_the_context(model, faults, monkeypatch):
    capture = Gpu.capture

    def capture_and_spoil(*args):
        faults.fatal_kernel = "*"
        return capture(*args)

    ids = tiny.ids(2).to(model.device)
    monkeypatch.setattr(Gpu, "capture", capture_and_spoil)
    with warnings.catch_warnings(record=True) as shown, pytest.raises(FatalGpuError, match=MESSAGE):
        warnings.simplefilter("always")
        model.generate(ids, max_new_tokens=3)
    assert not shown


@pytest.mark.full
def test_the_engines_trial_pass_does_not_blame_the_model(model, faults):
    faults.fatal_kernel = "*"
    with pytest.raises(FatalGpuError, match=MESSAGE):
        Scheduler(model)


def test_the_engine_fails_all_requests_without_trying_any_again(engine, faults, monkeypatch):
    passes, execute = [], ModelRunner.execute
    monkeypatch.setattr(ModelRunner, "execute", lambda *args: passes.append(args) or execute(*args))
    answers = [Answer(prompt(3, seed)) for seed in range(4)]
    faults.fatal_kernel = "*"
    engine.submit([answer.request for answer in answers])
    assert all(answer.is_done.wait(PATIENCE) for answer in answers)
    assert isinstance(failure := engine.failure.result(0), FatalGpuError) and len(passes) == 1
    assert [answer.result.error for answer in answers] == [failure] * 4
    with pytest.raises(EngineClosed):
        engine.submit([Answer(prompt(3)).request])


def test_an_idle_engine_notices(engine, gpu):
    gpu.card.kill()
    assert isinstance(engine.failure.result(PATIENCE), FatalGpuError)


def test_running_out_of_memory_fails_only_its_request(engine, gpu):
    first, second = Answer(prompt(100), 1), Answer(prompt(3), 1)
    torch.cuda.empty_cache()
    gpu.free_bytes = 0
    engine.submit([first.request])
    assert first.is_done.wait(PATIENCE)
    gpu.free_bytes = 2**30
    engine.submit([second.request])
    assert second.is_done.wait(PATIENCE)
    assert type(first.result.error) in (KTransformersError, torch.OutOfMemoryError) and "memory" in str(
        first.result.error
    )
    assert (second.result.finish_reason, engine.failure.done()) == ("length", False)
