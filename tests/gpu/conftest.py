from collections import Counter

import pytest
import torch

from ktransformers.kernels.devices import all_gpus
from tests.gpu.support import rig
from tests.gpu.support.faults import FAULTS

rig.install()  # before anything imports Triton, as transformers may

from ktransformers.runtime.gpu.executor import GpuExecutor  # noqa: E402
from tests.gpu.support import rates  # noqa: E402
from tests.gpu.support.models import SMALL, saved_in_bf16  # noqa: E402
from tests.support import tiny  # noqa: E402

rates.install()


def pytest_report_header():
    return "GPUs: " + ", ".join(gpu.name for gpu in all_gpus())


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulated") and not rig.IS_SIMULATED:
        pytest.skip("this machine has a real GPU, and the test is for the simulated one")


@pytest.fixture(autouse=True)
def idle_gpus():
    """A test leaves no work, no fault and no made-up amount of free memory to the next."""
    yield
    rig.reset()


@pytest.fixture
def faults():
    return FAULTS


@pytest.fixture(scope="session")
def gpu():
    return all_gpus()[0]


@pytest.fixture(scope="session")
def two_gpus():
    if len(all_gpus()) < 2:
        pytest.skip("this machine has only one GPU")
    return all_gpus()[:2]


@pytest.fixture
def free(monkeypatch):
    """Sets each GPU's free bytes."""

    def set_free(gpus, *sizes):
        by_gpu = dict(zip(gpus, sizes, strict=True))
        monkeypatch.setattr(type(gpus[0]), "free_memory", lambda self: by_gpu.get(self, 0))
        monkeypatch.setattr("ktransformers.kernels.devices._installed", lambda: list(gpus))  # the machine has no others

    return set_free


@pytest.fixture
def launched(monkeypatch):
    """Counts launches by the kernel's name. One in a graph counts when it is captured, not when it is replayed."""
    counts, kind = Counter(), type(all_gpus()[0])
    launch = kind.launch

    def counting(self, kernel, *args, **constants):
        counts[kernel.__name__] += 1
        launch(self, kernel, *args, **constants)

    monkeypatch.setattr(kind, "launch", counting)
    return counts


@pytest.fixture(scope="session")
def no_host_sync():
    return rig.no_host_sync


@pytest.fixture
def captures(monkeypatch):
    """A list with an entry for each graph that is captured: how often it has been replayed."""
    replays, kind = [], type(all_gpus()[0])
    capture = kind.capture

    def counting(self, work):
        replay, index = capture(self, work), len(replays)
        replays.append(0)

        def counted():
            replays[index] += 1
            replay()

        return counted

    monkeypatch.setattr(kind, "capture", counting)
    return replays


@pytest.fixture
def gpu_runs(monkeypatch):
    """The layers of each call of a GPU program."""
    calls, original = [], GpuExecutor.run

    def record(self, *args, **kwargs):
        calls.append(list(self.program.specs))
        return original(self, *args, **kwargs)

    monkeypatch.setattr(GpuExecutor, "run", record)
    return calls


@pytest.fixture
def graphs(monkeypatch):
    """A list with an entry for each graph that is captured on a simulated GPU: its nodes, with `kind` and `name`."""
    nodes, kind = [], type(all_gpus()[0])
    capture = kind.capture

    def recording(self, work):
        replay = capture(self, work)
        nodes.append(torch.cuda.CUDAGraph.last_nodes)
        return replay

    monkeypatch.setattr(kind, "capture", recording)
    return nodes


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return saved_in_bf16(tiny.config("qwen3_moe", **SMALL), tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="session")
def deepseek(tmp_path_factory):
    """A dense layer, and one with routed and shared experts."""
    return saved_in_bf16(tiny.config("deepseek_v3", **SMALL), tmp_path_factory.mktemp("deepseek"))
