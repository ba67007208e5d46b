"""Tells a sticky CUDA error from one that the process can go on after.

After an illegal address, a failed assertion in a kernel or a hardware fault, every CUDA call fails until the process
ends. Such an error surfaces in whichever call comes next, as any kind of exception. So code that would fall back, try
again or blame a request first asks here. This module imports no other library, as the self-checks need it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol
from weakref import WeakSet

from ktransformers.errors import FatalGpuError


class _Watched(Protocol):
    name: str

    def fatal_error(self) -> str | None: ...


watched_gpus: WeakSet[_Watched] = WeakSet()  # each `Gpu` adds itself


def fatal_gpu_error(cause: Exception | None = None) -> FatalGpuError | None:
    """The error to raise instead of `cause`, if a GPU's context is dead. It waits for the GPUs that are in use."""
    if isinstance(cause, FatalGpuError):
        return cause
    for gpu in list(watched_gpus):
        if reason := gpu.fatal_error():
            error = FatalGpuError(
                f"{gpu.name} has failed: {reason.rstrip('.')}. CUDA cannot recover from that, so the process must be "
                "restarted. If it happens again, run `ktransformers doctor`, or use the CPU with "
                'device="cpu" (--device cpu).'
            )
            error.__cause__ = cause
            return error
    return None


def check_gpus(cause: Exception | None = None) -> None:
    if error := fatal_gpu_error(cause):
        raise error


@contextmanager
def reporting_gpu_faults() -> Iterator[None]:
    """If what runs inside fails and a GPU's context is dead, the error is a `FatalGpuError`."""
    try:
        yield
    except Exception as error:
        check_gpus(error)
        raise
