"""The child process that proves a GPU before it is used, and what is remembered of that."""

import mmap
import os
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from pathlib import Path

import psutil
import pytest
import triton

from ktransformers import KTransformersError
from ktransformers.errors import FatalGpuError
from ktransformers.kernels import devices, startup
from tests.gpu.support import rig
from tests.gpu.support.fallbacks import assert_generates, assert_runs_on_the_cpu, drop_contexts, one_warning
from tests.gpu.support.models import loaded

simulated, full = pytest.mark.simulated, pytest.mark.full

# Has the real Triton build its C module, as it does before its first launch.
BUILDING = """
from triton.backends.nvidia.driver import CudaUtils
startup.check_kernels = lambda gpu: CudaUtils()
"""
# Without a guard for __main__.
SCRIPT = """

from tests.gpu.support import rig
from ktransformers.kernels import devices, startup
print("script", flush=True)
{setup}
startup.prove = rig.prove
assert startup.start(devices.all_gpus()[0]) == {{}}
"""


@pytest.fixture(autouse=True)
def proving(gpu, tmp_path, monkeypatch):
    """One GPU, of which nothing is remembered yet."""
    monkeypatch.setattr(devices, "_installed", lambda: [gpu])
    monkeypatch.setattr(startup, "prove", rig.prove)
    for name, value in rig.child_environment().items():
        monkeypatch.setenv(name, value)
    others = psutil.Process().children()
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(tmp_path / "cache")
        yield
    assert [child for child in psutil.Process().children() if child not in others] == []


@pytest.fixture
def children(monkeypatch):
    """The checks that each child was given."""
    given, run = [], startup._run_child
    monkeypatch.setattr(
        startup, "_run_child", lambda gpu, checks, cache: given.append(checks) or run(gpu, checks, cache)
    )
    return given


@pytest.fixture
def mock_children(monkeypatch):
    """The same, but none is started, and all checks pass."""
    given = []
    monkeypatch.setattr(startup, "_run_child", lambda gpu, checks, _: given.append(checks) or (len(checks), None, ""))
    return given


@pytest.fixture
def in_child(monkeypatch):
    """Has each child run some code first."""
    start = "import os\nfrom ktransformers.kernels import startup\n"
    return lambda code, main=startup._MAIN: monkeypatch.setattr(startup, "_MAIN", f"{start}{code}\n{main}")


def hanging_at(place):
    return f"from tests.gpu.support.faults import FAULTS; FAULTS.hang = {place!r}"


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_success_is_remembered(gpu, qwen, children, tmp_path):
    for _ in range(2):
        model = loaded(qwen, gpu_experts=2)
    assert model.device == gpu.device
    assert_generates(model, qwen.stock)
    assert [set(checks) for checks in children] == [{"context", "kernels", "callbacks", "flags"}]
    assert not list((tmp_path / "cache").glob("tmp*"))


@pytest.mark.parametrize(
    "change",
    [
        lambda patch, gpu, folder: patch.setattr(gpu, "uuid", "another card"),
        lambda patch, gpu, folder: patch.setattr(triton, "__version__", "9.0"),
        lambda patch, gpu, folder: patch.setattr("torch.__version__", "9.0"),
        lambda patch, gpu, folder: patch.setenv("PATH", str(folder)),
        lambda patch, gpu, folder: patch.setattr(sysconfig, "get_path", lambda name: folder),
        lambda patch, gpu, folder: patch.setenv("CUDA_LAUNCH_BLOCKING", "0"),
    ],
    ids=["card", "triton", "torch", "compiler", "headers", "setting"],
)
def test_a_proof_holds_only_in_its_circumstances(gpu, mock_children, monkeypatch, tmp_path, change):
    startup.start(gpu)
    with monkeypatch.context() as patch:
        change(patch, gpu, tmp_path)
        startup.start(gpu)
    startup.start(gpu)
    assert len(mock_children) == 2


def test_a_proof_is_for_the_driver_that_is_loaded(gpu, mock_children, tmp_path):
    for version in ("580.1", "580.2"):
        (library := tmp_path / f"libcuda.so.{version}").write_text(version)
        with library.open("r+b") as file, mmap.mmap(file.fileno(), 0):
            startup.start(gpu)
            startup.start(gpu)
    assert len(mock_children) == 2


def test_doctor_trusts_no_proof_and_a_failure_ends_it(gpu, mock_children, monkeypatch):
    startup.start(gpu)
    with monkeypatch.context() as patch, pytest.raises(startup.StartupError, match="it broke"):
        patch.setattr(startup, "_run_child", lambda *_: (1, "it broke", ""))
        startup.start(gpu, afresh=True)
    startup.start(gpu)
    assert len(mock_children) == 2


@simulated
def test_a_gpu_that_dies_despite_its_proof_ends_the_load_and_the_proof(gpu, qwen, mock_children, faults, tmp_path):
    startup.start(gpu)
    faults.fatal_kernel = "post_kernel"
    with pytest.raises(FatalGpuError):
        loaded(qwen)
    assert not list((tmp_path / "cache/ktransformers").glob("*/*"))


def test_a_signalling_that_is_named_is_the_only_one_tried(qwen, mock_children):
    loaded(qwen, handoff="flags")
    assert mock_children == [["context", "kernels", "flags"]]


@simulated
@pytest.mark.parametrize(("lack", "cure"), [("compiler", "build-essential"), ("libcuda", "TRITON_LIBCUDA_PATH")])
def test_a_launcher_that_fails_only_here_gives_the_cpu(qwen, mock_children, faults, lack, cure):
    faults.launcher = lack
    assert_runs_on_the_cpu(qwen, cure)
    with pytest.raises(KTransformersError, match=f"'cuda' is asked for.*{cure}"):
        loaded(qwen, device="cuda")


@simulated
@pytest.mark.full(but=["headers"])
@pytest.mark.parametrize("lack", ["compiler", "named compiler", "headers", "libc", "libcuda"])
def test_what_triton_lacks_is_named_with_its_cure(qwen, in_child, monkeypatch, tmp_path, lack):
    code = {
        "compiler": "os.environ['PATH'] = ''; os.environ.pop('CC', None)",
        "named compiler": "os.environ['CC'] = 'no-such-cc'",
        "headers": "import sysconfig; sysconfig.get_paths = lambda **_: {'include': '/no/such/folder'}",
        "libc": f"os.environ['CC'] = '{tmp_path}/cc'",
        "libcuda": "del os.environ['TRITON_LIBCUDA_PATH']",
    }[lack]
    cause = {
        "headers": r"cannot find Python.h.*apt install python3.\d+-dev",
        "libc": "compiler is incomplete.*build-essential",
        "libcuda": "cannot find libcuda.so.1. Set TRITON_LIBCUDA_PATH",
    }.get(lack, "finds no C compiler.*build-essential")
    (tmp_path / "cc").write_text('#!/bin/sh\nexec cc -nostdinc "$@"')
    (tmp_path / "cc").chmod(0o755)
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
    in_child(code + BUILDING)
    assert_runs_on_the_cpu(qwen, cause)


@simulated
@pytest.mark.full(but=["hang-callbacks"])
@pytest.mark.parametrize("way", ["callbacks", "flags"])
@pytest.mark.parametrize("harm", ["hang", "crash", "sticky error"])
def test_a_signalling_that_does_harm_leads_to_the_other(gpu, qwen, in_child, children, monkeypatch, harm, way):
    [other] = {"callbacks", "flags"} - {way}
    action = "os.abort()" if harm == "crash" else "gpu.card.kill()"
    harming = "startup.check_handoff = lambda gpu, way, check=startup.check_handoff: "
    in_child(hanging_at(way) if harm == "hang" else f"{harming}{action} if way == {way!r} else check(gpu, way)")
    await_result = startup._await_result

    def impatient_with_the_hang(check, *others):
        monkeypatch.setattr(startup, "_SIGNALLING_SECONDS", 0.5 if (check, harm) == (way, "hang") else 120)
        return await_result(check, *others)

    monkeypatch.setattr(startup, "_await_result", impatient_with_the_hang)
    reason = {"hang": "hung for 0.5 seconds", "crash": r"crashed \(Aborted\)", "sticky error": "illegal memory"}[harm]
    with one_warning(rf"cannot signal the CPU experts with {way} \(.*{reason}.*`handoff` option"):
        model = loaded(qwen, gpu_experts=2)
    assert_generates(model, qwen.stock)
    [handoff] = model.model.layers[1].mlp.experts._resources._handoffs.values()
    assert handoff.signalling == other

    monkeypatch.setattr(
        startup, "_run_child", lambda gpu, checks, _: children.append(checks) or (len(checks), None, "")
    )
    assert (startup.start(gpu), children[-1]) == ({}, ["context", "kernels", way])  # a failure is not remembered


@full
@simulated
def test_a_signalling_that_only_raises_is_left_to_the_load(gpu, in_child, children):
    in_child("startup.check_kernels, startup.check_handoff = lambda gpu: None, lambda gpu, way: 1 / 0")
    assert [startup.start(gpu), startup.start(gpu), len(children)] == [{}, {}, 1]


@full
@simulated
def test_a_signalling_that_ran_out_of_memory_is_not_proved(gpu, in_child, tmp_path):
    in_child(
        "import torch\ndef full(*_): raise torch.OutOfMemoryError\n"
        "startup.check_kernels, startup.check_handoff = lambda gpu: None, full"
    )
    assert list(startup.start(gpu, ["flags"])) == ["flags"]
    assert not list((tmp_path / "cache/ktransformers").glob("*/flags"))


@full
@simulated
@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (hanging_at("launch"), "a Triton kernel did not run on it: the test hung"),
        ("startup.check_kernels = lambda gpu: os.kill(os.getpid(), 11)", r"crashed \(Segmentation fault\)"),
        ("raise ImportError('no torch here')", r"did not start: the test ended early \(ImportError: no torch here\)"),
    ],
    ids=["hang", "crash", "exit"],
)
def test_a_child_that_does_not_answer_gives_the_cpu(qwen, in_child, monkeypatch, code, cause):
    drop_contexts()
    in_child(code)
    monkeypatch.setattr(startup, "_SETUP_SECONDS", 40)
    assert_runs_on_the_cpu(qwen, cause)


class TestLeavingNoProcess:
    @pytest.fixture
    def pids(self, tmp_path, monkeypatch):
        """A file that gets those of a child that hangs at once, and of a process that it has started."""
        path = tmp_path / "pids"
        code = f"import os; os.system('sleep 200 & echo $PPID $! > {path}.new; mv {path}.new {path}; wait')"
        monkeypatch.setattr(startup, "_MAIN", code)
        monkeypatch.delenv("PYTHONPATH", raising=False)
        yield path
        wait_until(lambda: all(has_ended(int(pid)) for pid in path.read_text().split()))

    @simulated
    def test_after_the_time_limit(self, qwen, pids, monkeypatch):
        drop_contexts()
        monkeypatch.setattr(startup, "_SETUP_SECONDS", 2)
        assert_runs_on_the_cpu(qwen, "did not start: the test hung for 2 seconds", device="auto")

    def test_after_ctrl_c(self, gpu, pids):
        def interrupt():
            wait_until(pids.exists)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        outer = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            startup.start(gpu)
        signal.signal(signal.SIGINT, outer)


@simulated
class TestExclusiveMode:
    @pytest.fixture(autouse=True)
    def busy(self, monkeypatch):
        drop_contexts()
        reason = "AcceleratorError: CUDA error: CUDA-capable device(s) is/are busy or unavailable"
        monkeypatch.setattr(startup, "_run_child", lambda *_: (0, reason, ""))

    def test_a_card_that_another_process_holds_gives_the_cpu(self, qwen):
        assert_runs_on_the_cpu(qwen, "another process holds it in exclusive mode")

    def test_a_card_that_we_hold_is_used_without_what_could_hang(self, gpu, qwen):
        gpu.free_memory()
        with one_warning("was not tried.*busy or unavailable.*Run `ktransformers doctor`"):
            model = loaded(qwen, gpu_experts=2)
        assert_generates(model, qwen.stock)
        [handoff] = model.model.layers[1].mlp.experts._resources._handoffs.values()
        assert handoff.signalling == "blocking"

    def test_the_child_comes_before_our_context(self, gpu, qwen, monkeypatch):
        had_context = []
        monkeypatch.setattr(
            startup,
            "_run_child",
            lambda _, checks, __: had_context.append(gpu.has_context()) or (len(checks), None, ""),
        )
        assert (loaded(qwen).device, had_context) == (gpu.device, [False])


def test_without_a_home_the_gpu_is_still_used(gpu, qwen, mock_children, tmp_path):
    (tmp_path / "home").touch()  # root can write to any folder, but not into a file
    triton.knobs.cache.dir = str(tmp_path / "home/.triton/cache")
    with one_warning("Triton cannot keep its kernels in .*home.* Set TRITON_CACHE_DIR"):
        assert loaded(qwen).device == gpu.device
    assert os.path.isdir(os.environ["TRITON_CACHE_DIR"])
    assert (loaded(qwen).device, len(mock_children)) == (gpu.device, 1)


@full
def test_scripts_without_a_guard_start_at_once_even_as_daemons(tmp_path):
    daemon = (
        "import multiprocessing, os, signal; multiprocessing.current_process().daemon = True\n"
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN); os.close(0)"
    )
    scripts = []
    for index, setup in enumerate(["", daemon]):
        (path := tmp_path / f"script{index}.py").write_text(SCRIPT.format(setup=setup))
        environment = os.environ | {"PYTHONPATH": os.environ.get("PYTHONPATH", str(Path(__file__).parents[2]))}
        scripts.append(subprocess.Popen([sys.executable, path], stdout=subprocess.PIPE, text=True, env=environment))
    assert [(script.communicate(timeout=300)[0], script.returncode) for script in scripts] == [("script\n", 0)] * 2
    assert len(list((tmp_path / "cache/ktransformers").glob("*/flags"))) == 1


@full
@simulated
def test_a_child_that_hangs_ends_with_a_parent_that_is_killed(tmp_path):
    code = f"import os, pathlib, time; pathlib.Path('{tmp_path}/pid').write_text(str(os.getpid())); time.sleep(200)"
    child = f"from ktransformers.kernels import startup; startup.check_context = lambda gpu: exec({code!r})\n"
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT.format(setup=f"startup._MAIN = {child!r} + startup._MAIN")]
    ) as parent:
        wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        parent.kill()
    wait_until(lambda: has_ended(int((tmp_path / "pid").read_text())))
