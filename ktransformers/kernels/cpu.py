"""The C++ extension, and the instruction set and threads that it runs with."""

import os
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from ktransformers import machine
from ktransformers.errors import KTransformersError, unknown_name, warn

try:
    from ktransformers.kernels import _native as native
except ImportError as error:
    raise KTransformersError(
        f"the C++ extension is not built for this Python ({error}). Run `pip install -e .` in the clone."
    ) from error


def _install_codebooks() -> None:
    """The IQ types' tables are part of the GGUF format, and gguf-py keeps them."""
    for name in native.codebook_types():
        codec = getattr(gguf.quants, name)
        codec.init_grid()
        native.install_codebook(name, np.searchsorted(codec.grid_map, codec.grid).astype(np.uint8))


_install_codebooks()
os.register_at_fork(before=native.prepare_to_fork)


def select_cpu(threads: int | None = None) -> native.Cpu:
    """The fastest instruction set, or the one in KTRANSFORMERS_ISA, on `threads` threads or one a usable core."""
    supported = native.supported_isas()
    isa = os.environ.get("KTRANSFORMERS_ISA", "").strip().lower() or supported[0]
    if isa not in supported:
        raise KTransformersError(f"KTRANSFORMERS_ISA: on this CPU, {unknown_name('instruction set', isa, supported)}")

    limit = len(machine.usable_cpus())
    if threads is None:
        threads = machine.usable_cores()
    elif threads > limit:
        warn(f"threads={threads} is more than the {limit} CPUs that this process may use; using {limit}.")
        threads = limit
    return native.Cpu(isa, min(threads, native.MAX_THREADS))


def share_threads_with_torch(cpu: native.Cpu) -> None:
    """With as many threads as ours, torch's run our kernels too, instead of spinning beside them."""
    if torch.get_num_threads() != cpu.threads:
        torch.set_num_threads(cpu.threads)


def dismiss_threads() -> None:
    """Ends the calling thread's OpenMP team. While there are two, neither spins, and every barrier sleeps."""
    native.prepare_to_fork()


def as_array(tensor: torch.Tensor, dtype: torch.dtype = torch.float32) -> NDArray[Any]:
    """The tensor as the extension takes it. Copies only when it has to."""
    if tensor.dtype is not dtype:
        tensor = tensor.to(dtype)
    return tensor.contiguous().numpy(force=True)


def needs_gradient(*tensors: torch.Tensor) -> bool:
    """The kernels have no backward pass, so such inputs go through torch."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
