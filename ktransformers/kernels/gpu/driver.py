"""What NVIDIA's driver says without a CUDA context, and what its failures and Triton's mean for the user."""

import ctypes
import re
import sysconfig
import threading
import warnings
from contextlib import suppress
from functools import cache

import torch

from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.self_check import attempt

_NVML = "libnvidia-ml.so.1"  # it comes with the driver
_ANSWER_SECONDS = 60  # without its persistence daemon, a driver takes several seconds for each GPU
_COMPILER_CURE = "Install one (on Debian or Ubuntu, `apt install build-essential`), or name it in CC."
_SEE_STATE = "See `nvidia-smi` and `dmesg`. CUDA_VISIBLE_DEVICES hides a faulty GPU, and a reboot resets the driver."

# By a pattern in the error or in the compiler's output, the first that matches.
_EXPLANATIONS = {
    r"Failed to find C compiler|in _build\n(.*\n)*(FileNotFound|Permission)Error": (
        f"Triton finds no C compiler. {_COMPILER_CURE}"
    ),
    r"Python\.h(: No such file|' file not found)": (
        "Triton cannot find Python.h. Install this Python's headers (on Debian or Ubuntu, "
        f"`apt install python{sysconfig.get_python_version()}-dev`)."
    ),
    r"\.h(: No such file|' file not found)|cannot find crt": (
        f"Triton's C compiler is incomplete, and it needs a whole one. {_COMPILER_CURE}"
    ),
    r"libcuda\.so cannot found|/sbin/ldconfig|cannot find -l:?(lib)?cuda": (
        "Triton cannot find libcuda.so.1. Set TRITON_LIBCUDA_PATH to the folder that holds it."
    ),
    "no kernel image is available": "this torch has no kernels for it. Install a build for this GPU from pytorch.org.",
    "busy or unavailable": "another process holds it in exclusive mode. End that process, which `nvidia-smi` lists.",
    "out of memory": "it has no memory left. End the programs that fill it, which `nvidia-smi` lists.",
    "forked subprocess": "CUDA was started before this process was forked. Use multiprocessing's `spawn` method.",
}


def explain(reason: str, output: str = "", advice: str = _SEE_STATE) -> str:
    """The cause of a failure and its cure, as sentences. `advice` is for a cause that we do not know."""
    text = f"{reason}\n{output}"
    if found := re.search(r"driver on your system is too old \(found version (\d+)\)", text):
        major, minor = divmod(int(found[1]) // 10, 100)
        other = f", or install a torch that is built for CUDA {major}" if major >= 12 else ""
        return (
            f"the NVIDIA driver is too old for this torch: it supports only CUDA {major}.{minor}. "
            f"Update the driver (CUDA 13 needs version 580){other}."
        )
    known = (explanation for pattern, explanation in _EXPLANATIONS.items() if re.search(pattern, text))
    return next(known, f"{reason.rstrip('.')}. {advice}")


@cache
def count_gpus() -> tuple[int, str | None]:
    """How many torch sees, and why the driver did not start, if it did not. A driver can hang, so a thread asks it."""
    answers: list[tuple[int | None, str | None]] = []

    def ask() -> int:
        if count := torch.cuda.device_count():
            with suppress(OSError):  # torch would hold the GIL meanwhile. It reports a failure when it tries again.
                ctypes.CDLL(Gpu.driver_library).cuInit(0)
        return count

    thread = threading.Thread(target=lambda: answers.append(attempt(ask)), name="ktransformers-driver", daemon=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        thread.start()
        thread.join(_ANSWER_SECONDS)
    if not answers:
        return 0, f"the NVIDIA driver gave no answer in {_ANSWER_SECONDS} seconds"
    # Without NVML, torch counts by starting CUDA, and only warns if that fails.
    failures = (str(each.message) for each in caught if str(each.message).startswith("CUDA initialization"))
    count, error = answers[0]
    return count or 0, error or next(failures, None)


def unused_memory(gpu: Gpu) -> int | None:
    """The bytes that no process holds, if NVML knows. CUDA tells that only to a process that has a context there."""
    handle, memory = ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()  # total, free and used
    try:
        nvml = ctypes.CDLL(_NVML)
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    try:
        names = (f"{kind}-{gpu.uuid}".encode() for kind in ("GPU", "MIG"))
        is_found = any(nvml.nvmlDeviceGetHandleByUUID(name, ctypes.byref(handle)) == 0 for name in names)
        return memory[1] if is_found and nvml.nvmlDeviceGetMemoryInfo(handle, memory) == 0 else None
    finally:
        nvml.nvmlShutdown()
