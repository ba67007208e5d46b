"""The devices that a model can be placed on."""

import re
from functools import cache

import torch

from ktransformers import machine
from ktransformers.errors import KTransformersError, unknown_name
from ktransformers.kernels.gpu.device import Gpu

CPU = torch.device("cpu")
AUTO = "auto"


@cache
def _installed() -> list[Gpu]:
    return [Gpu(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]


def all_gpus() -> list[Gpu]:
    return _installed()


def gpu_at(device: torch.device) -> Gpu:
    return all_gpus()[device.index or 0]


def normalize_name(name: object) -> str:
    """Checks the spelling alone: `auto`, `cpu`, `cuda` or `cuda:N`."""
    text = str(name).strip().lower()
    if not re.fullmatch(r"auto|cpu(:0)?|cuda(:(0|[1-9]\d?))?", text):
        raise KTransformersError(unknown_name("device", str(name), [AUTO, "cpu", "cuda", "cuda:0", "cuda:1"]))
    return text.removesuffix(":0") if text.startswith("cpu") else text


def resolve(name: str) -> torch.device:
    """The device with this normalized name, if the machine has it."""
    if name == AUTO:
        return next(iter(usable_gpus()), CPU)
    if name == "cpu":
        return CPU
    index, count = torch.device(name).index or 0, len(all_gpus())
    if index >= count:
        found = f"only {count} GPU{'s' * (count > 1)}" if count else "no GPU"
        raise KTransformersError(
            f"device {name!r} is asked for, but torch finds {found}. "
            'default_device="cpu" (on the command line, --device cpu) sends every device to the CPU.'
        )
    return all_gpus()[index].device


def usable_gpus() -> list[torch.device]:
    return [gpu.device for gpu in all_gpus() if not gpu.obstacle]


def compute_dtype(device: torch.device) -> torch.dtype:
    """The type of activations and of dense weights, whatever the meta model's was."""
    return torch.float32 if device == CPU else torch.bfloat16


def available_memory(device: torch.device) -> int:
    return machine.available_memory() if device == CPU else gpu_at(device).free_memory()
