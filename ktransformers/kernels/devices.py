"""The devices that a model can be placed on."""

import re
import warnings
from collections.abc import Mapping
from functools import cache
from types import MappingProxyType

import torch

from ktransformers import machine
from ktransformers.errors import KTransformersError, unknown_name
from ktransformers.kernels.gpu import driver
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.self_check import attempt

CPU = torch.device("cpu")
AUTO = "auto"

_CONTEXT_BYTES = 3 << 28  # a generous guess at what a CUDA context takes


@cache
def _installed() -> list[Gpu]:
    """Starts the driver, and makes no context."""
    count, problem = driver.count_gpus()
    if problem:
        raise KTransformersError(problem)
    if not count:
        return []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of cards that torch has no kernels for, which our own warning covers
        torch.cuda.init()
    # That count was NVML's, which can include a card that CUDA has given up on.
    return [Gpu(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]


def all_gpus() -> list[Gpu]:
    """Empty if the driver does not start."""
    return attempt(_installed)[0] or []


def driver_problem() -> str | None:
    """Why it does not start, with the cure."""
    reason = attempt(_installed)[1]
    return reason and driver.explain(reason)


def gpu_at(device: torch.device) -> Gpu:
    return all_gpus()[device.index or 0]


def normalize_name(name: object) -> str:
    """Checks the spelling alone: `auto`, `cpu`, `cuda` or `cuda:N`."""
    text = str(name).strip().lower()
    if not re.fullmatch(r"auto|cpu(:0)?|cuda(:(0|[1-9]\d?))?", text):
        raise KTransformersError(unknown_name("device", str(name), [AUTO, "cpu", "cuda", "cuda:0", "cuda:1"]))
    return text.removesuffix(":0") if text.startswith("cpu") else text


def describe(device: torch.device) -> str:
    return f"{device} ({gpu_at(device).name})"


def resolve(name: str, failures: Mapping[torch.device, str] = MappingProxyType({})) -> torch.device:
    """The device with this normalized name, if the machine has it. `failures` says why a GPU did not start."""
    if name == AUTO:
        return next((gpu for gpu in usable_gpus() if gpu not in failures), CPU)
    if name == "cpu":
        return CPU
    index, gpus = torch.device(name).index or 0, all_gpus()
    if index < len(gpus):
        if (device := gpus[index].device) not in failures:
            return device
        problem = f"{describe(device)} cannot be used: {failures[device]}"
    elif cause := driver_problem():
        problem = f"no GPU can be used: {cause}"
    else:
        problem = f"torch finds only {len(gpus)} GPU{'s' * (len(gpus) > 1)}." if gpus else "torch finds no GPU."
    raise KTransformersError(
        f"device {name!r} is asked for, but {problem} "
        'default_device="cpu" (on the command line, --device cpu) sends every device to the CPU.'
    )


def usable_gpus() -> list[torch.device]:
    return [gpu.device for gpu in all_gpus() if not gpu.obstacle]


def compute_dtype(device: torch.device) -> torch.dtype:
    """The type of activations and of dense weights, whatever the meta model's was."""
    return torch.float32 if device == CPU else torch.bfloat16


def available_memory(device: torch.device) -> int:
    """Makes no context, and so only estimates it for a GPU that has none yet."""
    if device == CPU:
        return machine.available_memory()
    torch.cuda.init()  # in a forked process, it says why nothing else will work
    if (gpu := gpu_at(device)).has_context():
        return gpu.free_memory()
    unused = driver.unused_memory(gpu)
    return max(0, (gpu.total_memory if unused is None else unused) - _CONTEXT_BYTES)
