"""The threads that the C++ extension runs on, and the arrays that it takes."""

from typing import Any

import torch
from numpy.typing import NDArray

from ktransformers import machine
from ktransformers.errors import warn
from ktransformers.kernels.extension import native as native
from ktransformers.kernels.isa import select_isa


def select_cpu(threads: int | None = None, bf16_products: bool = False) -> native.Cpu:
    """The best instruction set, on `threads` threads or one a usable core."""
    isa = select_isa(bf16_products)
    limit = len(machine.usable_cpus())
    if threads is None:
        threads = machine.usable_cores()
    elif threads > limit:
        warn(f"threads={threads} is more than the {limit} CPUs that this process may use; using {limit}.")
        threads = limit
    return native.Cpu(isa, min(threads, native.MAX_THREADS), bf16_products=bf16_products)


def share_threads_with_torch(cpu: native.Cpu) -> None:
    """With as many threads as ours, torch's run our kernels too, instead of spinning beside them."""
    if torch.get_num_threads() != cpu.threads:
        torch.set_num_threads(cpu.threads)


def dismiss_threads() -> None:
    """Ends the calling thread's OpenMP team. While there are two, neither spins, and every barrier sleeps."""
    native.dismiss_host_team()


def as_array(tensor: torch.Tensor, dtype: torch.dtype = torch.float32) -> NDArray[Any]:
    """The tensor as the extension takes it. Copies only when it has to."""
    if tensor.dtype is not dtype:
        tensor = tensor.to(dtype)
    return tensor.contiguous().numpy(force=True)


def needs_gradient(*tensors: torch.Tensor) -> bool:
    """The kernels have no backward pass, so such inputs go through torch."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
