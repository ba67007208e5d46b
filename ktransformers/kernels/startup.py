"""Starts a GPU, once a child process has proved that it works. A hang or a crash there costs only the child.

The child makes a context, has Triton build and launch the hand-off's kernels, and then tries each kind of signalling.
`startup_child.py` has its code. What passes is remembered as an empty file in Triton's cache, and what fails is not.
"""

import atexit
import hashlib
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import torch

from ktransformers.child_process import python_command
from ktransformers.errors import FatalGpuError, KTransformersError, warn
from ktransformers.kernels.cpu import native
from ktransformers.kernels.fingerprint import fingerprint
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.driver import explain
from ktransformers.kernels.self_check import attempt

CONTEXT, KERNELS = "context", "kernels"  # the checks that come before those of the signallings

_SETUP_SECONDS = 120  # for each of those two, which import torch and compile, perhaps from a network disk
_SIGNALLING_SECONDS = 20
_EXIT_SECONDS = 10  # a process that is stuck inside the driver survives even SIGKILL
_MAIN = "from ktransformers.kernels.startup_child import main; main()"
_SETTINGS = r"CC|CPATH|C_INCLUDE_PATH|LD_LIBRARY_PATH|LD_PRELOAD|(CUDA|PYTORCH|TRITON)_(?!VISIBLE_DEVICES|CACHE_DIR).*"


class StartupError(KTransformersError):
    """A GPU cannot be used. The message has the cause and the cure."""


def start(gpu: Gpu, signallings: Sequence[str] | None = None, afresh: bool = False) -> dict[str, str]:
    """Gives this process a context on the GPU, and returns why each of those signallings that must not run is unsafe.

    By default all signallings are tried. `afresh` forgets the earlier proofs. A GPU that our kernels cannot run on only
    has to run torch's.
    """
    fatal = StartupError, FatalGpuError
    broken, reason = attempt(lambda: {} if gpu.obstacle else prove(gpu, signallings, afresh), fatal)
    if reason := reason or attempt(lambda: check_context(gpu), fatal)[1]:
        raise StartupError(explain(reason))
    return broken or {}


def explain_broken(gpu_name: str, broken: Mapping[str, str]) -> str:
    kinds = " or ".join(f"{signalling} ({reason})" for signalling, reason in broken.items())
    return (
        f"{gpu_name} cannot signal the CPU experts with {kinds}, so decoding may be slower. "
        "Run `ktransformers doctor` while the GPU is idle, and name a kind that passes in the `handoff` option."
    )


def check_context(gpu: Gpu) -> None:
    torch.ones(1, device=gpu.device).add_(1).cpu()


def check_handoff(gpu: Gpu, signalling: str) -> None:
    from ktransformers.kernels.gpu.handoff import check_signalling

    check_signalling(gpu, native.Cpu(native.supported_isas()[0], 1), signalling)  # type: ignore[arg-type]


def check_kernels(gpu: Gpu) -> None:
    check_handoff(gpu, "blocking")  # in which the stream waits for nothing


def prove(gpu: Gpu, signallings: Sequence[str] | None, afresh: bool) -> dict[str, str]:
    from triton import knobs

    from ktransformers.kernels.gpu.handoff import SIGNALLINGS

    if not _can_hold_code(usual := knobs.cache.dir):
        knobs.cache.dir = tempfile.mkdtemp(prefix="ktransformers-")
        atexit.register(shutil.rmtree, knobs.cache.dir, ignore_errors=True)
    proofs = Path(knobs.cache.dir, "ktransformers", _circumstances(gpu))
    if afresh:
        shutil.rmtree(proofs, ignore_errors=True)
    checks = [KERNELS, *(each for each in signallings or SIGNALLINGS if each != "blocking")]
    broken = _run_checks(gpu, [each for each in checks if not os.path.exists(proofs / each)], proofs)
    try:
        check_kernels(gpu)  # here too, since no record covers all that can change
    except Exception:
        shutil.rmtree(proofs, ignore_errors=True)  # so that the next start meets this in a child
        raise
    if knobs.cache.dir != usual:
        warn(
            f"Triton cannot keep its kernels in {usual}, so every start compiles them again. "
            "Set TRITON_CACHE_DIR to a folder that is writable and not mounted noexec."
        )
    return broken


def _run_checks(gpu: Gpu, pending: list[str], proofs: Path) -> dict[str, str]:
    """A signalling that fails ends its child, so the next one gets a new child."""
    broken: dict[str, str] = {}
    while pending:
        checks = list(dict.fromkeys([CONTEXT, KERNELS, *pending]))
        passed, reason, output = _run_child(gpu, checks, proofs.parents[1])
        for check in checks[:passed]:
            with suppress(OSError):  # another user's folder, or a full disk
                proofs.mkdir(parents=True, exist_ok=True)
                (proofs / check).touch()
        if reason is None:
            break
        if checks[passed] == CONTEXT and gpu.has_context():  # as in exclusive mode, where only we can use it now
            untried = f"it was not tried, as a second process did not start on this GPU: {reason}"
            return broken | {each: untried for each in pending if each != KERNELS}
        if checks[passed] == CONTEXT:
            raise StartupError(explain(f"it did not start: {reason}", output))
        if checks[passed] == KERNELS:
            advice = "Check that Triton is the version that torch requires (`pip check`), and see `nvidia-smi`."
            raise StartupError(explain(f"a Triton kernel did not run on it: {reason}", output, advice))
        broken[checks[passed]], pending = reason, checks[passed + 1 :]
    return broken


def _run_child(gpu: Gpu, checks: list[str], cache: Path) -> tuple[int, str | None, str]:
    """How many checks passed, why the next one did not, and what the child printed."""
    # With an empty cache, since kernels that were built elsewhere would hide the lack of a compiler.
    with tempfile.TemporaryDirectory(dir=cache, ignore_cleanup_errors=True) as folder:
        log, passed, reason = Path(folder, "output"), 0, None
        with _child(log, os.environ | {"TRITON_CACHE_DIR": folder}) as (process, connection):
            with suppress(ConnectionError):  # `_await_result` reports it
                connection.send((gpu.device.index, checks))
            while passed < len(checks) and not (reason := _await_result(checks[passed], process, connection, log)):
                passed += 1
        return passed, reason, log.read_text(errors="replace")


@contextmanager
def _child(log: Path, environment: dict[str, str]) -> Iterator[tuple[subprocess.Popen[bytes], Connection]]:
    """It has ended when this returns, which a card in exclusive mode needs, and so have its compilers."""
    ours, theirs = Pipe()
    with ours:
        with theirs, log.open("wb") as output:
            process = subprocess.Popen(
                python_command(_MAIN),
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                env=environment,
                start_new_session=True,
            )
        try:
            yield process, ours
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)


def _await_result(check: str, process: subprocess.Popen[bytes], connection: Connection, log: Path) -> str | None:
    """Why the check failed, if it did."""
    seconds = _SETUP_SECONDS if check in (CONTEXT, KERNELS) else _SIGNALLING_SECONDS
    with suppress(EOFError, ConnectionError):
        return connection.recv() if connection.poll(seconds) else f"the test hung for {seconds} seconds"
    with suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_SECONDS)
    if (code := process.returncode or 0) < 0:
        return f"the test crashed ({signal.strsignal(-code)})"
    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
    return f"the test ended early ({last_line or f'exit code {code}'})"


def _can_hold_code(folder: str) -> bool:
    with suppress(OSError):
        os.makedirs(folder, exist_ok=True)
        return os.access(folder, os.W_OK | os.X_OK) and not os.statvfs(folder).f_flag & os.ST_NOEXEC
    return False


def _circumstances(gpu: Gpu) -> str:
    """A hash of what a proof depends on. Other machines and containers may share the cache."""
    import triton

    compiler = shutil.which(os.environ.get("CC") or "gcc") or shutil.which(os.environ.get("CC") or "clang")
    headers = os.path.join(sysconfig.get_path("include"), "Python.h"), "/usr/include/stdlib.h"
    driver = set(re.findall(r"/.*/libcuda\.so\..*", Path("/proc/self/maps").read_text(errors="replace")))
    files = [(path, _stamp(path)) for path in (compiler or "", *headers, *sorted(driver))]
    settings = sorted(item for item in os.environ.items() if re.fullmatch(_SETTINGS, item[0]))
    ours = native.SOURCE, fingerprint(Path(__file__).with_name("gpu"))
    versions = platform.release(), sys.version, torch.__version__, triton.__version__, ours
    return hashlib.sha256(repr((gpu.uuid, versions, files, settings)).encode()).hexdigest()[:32]


def _stamp(path: str) -> tuple[int, float] | None:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_size, status.st_mtime
    return None
