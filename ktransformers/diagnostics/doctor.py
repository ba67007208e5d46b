"""What `ktransformers doctor` finds. It must work on a broken installation, so it imports torch late."""

import importlib.metadata
import os
import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from ktransformers import machine
from ktransformers.errors import KTransformersError, first_line

Checks = dict[str, Callable[[], object]]  # by name; each raises unless all is well
_T = TypeVar("_T")

_SETUP = "setup"
_VECTOR_FEATURES = ("avx", "amx", "fma", "f16c", "asimd", "sve", "i8mm", "bf16")  # how their names start


@dataclass(frozen=True)
class Result:
    group: str  # "setup", an instruction set or a GPU
    name: str
    error: str | None


class Examination:
    def __init__(self) -> None:
        self._setup: list[Result] = []
        self._gpus = self._find("torch and its GPUs", _gpus) or []
        supported = self._find("C++ extension", _supported_isas) or []
        self.facts: dict[str, Any] = {
            "cpu": self._find("CPU", _describe_cpu),
            "memory": self._find("memory", _describe_memory),
            "kernels": {
                "built": _built_isas() if supported else [],
                "supported": supported,
                "selected": self._find("instruction set", _selected_isa) if supported else None,
            },
            "gpus": [self._describe_gpu(gpu) for gpu in self._gpus],
            "versions": _versions(),
        }
        self.facts["notes"] = [] if self._gpus else _explain_missing_gpus(self.facts["versions"]["cuda"])

    def run_checks(self) -> Iterator[list[Result]]:
        """A group at a time, since a GPU's kernels have to be compiled first."""
        yield self._setup
        if supported := self.facts["kernels"]["supported"]:
            for isa in supported:
                yield _run_group(isa, partial(_cpu_checks, isa))
            for gpu in self._gpus:
                if not gpu.obstacle:
                    yield _run_group(str(gpu.device), partial(_gpu_checks, gpu))

    def _find(self, name: str, probe: Callable[[], _T]) -> _T | None:
        value, error = _attempt(probe)
        self._setup.append(Result(_SETUP, name, error))
        return value

    def _describe_gpu(self, gpu: Any) -> dict[str, Any]:
        return {
            "device": str(gpu.device),
            "name": gpu.name,
            "capability": "{}.{}".format(*gpu.capability),
            "memory": {"total": gpu.total_memory, "available": self._find(f"{gpu.device}'s memory", gpu.free_memory)},
            "obstacle": gpu.obstacle,
        }


def _attempt(work: Callable[[], _T]) -> tuple[_T | None, str | None]:
    try:
        return work(), None
    except KTransformersError as error:
        return None, str(error)
    except Exception as error:  # loaders, compilers and drivers raise all kinds
        cause = error
        while isinstance(cause.__cause__, Exception):  # Triton wraps it in excerpts of source
            cause = cause.__cause__
        return None, f"{type(cause).__name__}: {first_line(cause)}"


def _run_group(group: str, prepare: Callable[[], Checks]) -> list[Result]:
    checks, error = _attempt(prepare)
    if checks is None:
        return [Result(group, "kernels", error)]
    return [Result(group, name, _attempt(check)[1]) for name, check in checks.items()]


def _cpu_checks(isa: str) -> Checks:
    from ktransformers.diagnostics.kernel_checks import cpu_checks

    return cpu_checks(isa)


def _gpu_checks(gpu: Any) -> Checks:
    from ktransformers.diagnostics.gpu_checks import gpu_checks

    return gpu_checks(gpu)


def _gpus() -> list[Any]:
    from ktransformers.kernels.gpu.device import all_gpus

    return all_gpus()


def _supported_isas() -> list[str]:
    from ktransformers.kernels.cpu import native

    return native.supported_isas()


def _selected_isa() -> str:
    from ktransformers.kernels.cpu import select_cpu

    return select_cpu().isa


def _built_isas() -> list[str]:
    from ktransformers.kernels.cpu import native

    return native.built_isas()


def _describe_cpu() -> dict[str, Any]:
    return {
        "model": machine.cpu_model(),
        "architecture": platform.machine(),
        "features": [name for name in machine.cpu_features() if name.startswith(_VECTOR_FEATURES)],
        "usable_cores": machine.usable_cores(),
        "usable_cpus": len(machine.usable_cpus()),
        "numa_nodes": _describe_nodes(),
    }


def _describe_nodes() -> list[dict[str, Any]]:
    """With what a model would get by default. Where that is nothing, it runs unpinned."""
    cores = {node: len(machine.one_per_core(cpus)) for node, cpus in machine.default_nodes().items()}
    return [
        {
            "node": node,
            "cpus": cpus,
            "available": machine.available_on_node(node),
            "share": cores.get(node, 0) / sum(cores.values()) if cores else None,
        }
        for node, cpus in machine.numa_nodes().items()
    ]


def _describe_memory() -> dict[str, int]:
    return {"total": machine.total_memory(), "available": machine.available_memory()}


def _versions() -> dict[str, str | None]:
    """From the packages' metadata, as importing some of them takes long or fails."""

    def installed(distribution: str) -> str | None:
        return _attempt(partial(importlib.metadata.version, distribution))[0]

    return {
        "ktransformers": installed("ktransformers"),
        "python": platform.python_version(),
        "torch": installed("torch"),
        "cuda": _attempt(lambda: importlib.import_module("torch").version.cuda)[0],
        "transformers": installed("transformers"),
        "triton": installed("triton"),
        "flashinfer": installed("flashinfer-python"),
    }


def _explain_missing_gpus(cuda: str | None) -> list[str]:
    if not machine.has_nvidia_gpu():
        return []
    if cuda is None:
        reason = "this torch is built without CUDA. Install a CUDA build of torch."
    elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        reason = f"torch finds none with CUDA_VISIBLE_DEVICES={visible!r}."
    else:
        reason = f"torch finds none. It needs a driver for CUDA {cuda} and, in a container, access to the GPU."
    return [f"The machine has an NVIDIA GPU, but {reason}"]
