"""What `ktransformers doctor` finds. It must work on a broken installation, so it imports torch late."""

import os
import platform
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module, metadata
from typing import Any, TypeVar

from ktransformers import machine
from ktransformers.errors import KTransformersError
from ktransformers.kernels.self_check import attempt

_T = TypeVar("_T")
_VECTOR_FEATURES = ("avx", "amx", "fma", "f16c", "asimd", "sve", "i8mm", "bf16")  # how their names start


@dataclass(frozen=True)
class CheckResult:
    group: str  # "setup", an instruction set or a GPU
    name: str
    error: str | None


class SystemReport:
    def __init__(self) -> None:
        self._setup: list[CheckResult] = []
        gpus = self._probe("torch and its GPUs", _find_gpus)
        self._gpus = gpus or []
        cpu = self._probe("C++ extension", lambda: import_module("ktransformers.kernels.cpu"))
        self.facts: dict[str, Any] = {
            "cpu": self._probe("CPU", _describe_cpu),
            "memory": self._probe("memory", _describe_memory),
            "kernels": {
                "built": cpu.native.built_isas() if cpu else [],
                "supported": cpu.native.supported_isas() if cpu else [],
                "selected": self._probe("instruction set", lambda: cpu.select_cpu().isa) if cpu else None,
            },
            "gpus": [self._describe_gpu(gpu) for gpu in self._gpus],
            "versions": _versions(),
        }
        self.facts["notes"] = _explain_missing_gpus(self.facts["versions"]["cuda"]) if gpus == [] else []

    def run_checks(self) -> Iterator[list[CheckResult]]:
        """A group at a time, since a GPU's kernels have to be compiled first."""
        yield self._setup
        if supported := self.facts["kernels"]["supported"]:
            yield from (_run_group(isa, isa, {}) for isa in supported)
            described = zip(self._gpus, self.facts["gpus"], strict=True)
            yield from (_check_gpu(gpu, facts) for gpu, facts in described if not gpu.obstacle)

    def _probe(self, name: str, probe: Callable[[], _T]) -> _T | None:
        value, error = attempt(probe)
        self._setup.append(CheckResult("setup", name, error))
        return value

    def _describe_gpu(self, gpu: Any) -> dict[str, Any]:
        available = partial(import_module("ktransformers.kernels.devices").available_memory, gpu.device)
        return {
            "device": str(gpu.device),
            "name": gpu.name,
            "capability": "{}.{}".format(*gpu.capability),
            "memory": {"total": gpu.total_memory, "available": self._probe(f"{gpu.device}'s memory", available)},
            "obstacle": gpu.obstacle,
            "handoff": None,  # this and the next are measured once the GPU has been checked
            "link_bytes_per_second": None,
        }


def _find_gpus() -> list[Any]:
    devices = import_module("ktransformers.kernels.devices")
    if problem := devices.driver_problem():
        raise KTransformersError(f"no GPU can be used: {problem}")
    return list(devices.all_gpus())


def _check_gpu(gpu: Any, facts: dict[str, Any]) -> list[CheckResult]:
    """Starts it as a load would, but trusts no earlier proof. What hangs in the child process is not run here."""
    from ktransformers.kernels import startup
    from ktransformers.kernels.gpu.streaming import link_rate

    group = str(gpu.device)
    broken, error = attempt(lambda: startup.start(gpu, afresh=True))
    started = CheckResult(group, "start-up", error)
    if broken is None:
        return [started]
    results = _run_group(group, gpu, {f"hand-off ({way})": reason for way, reason in broken.items()})
    facts["handoff"] = attempt(lambda: _time_handoff(gpu, {each.name for each in results if not each.error}))[0]
    facts["link_bytes_per_second"] = attempt(lambda: link_rate(gpu))[0]
    return [started, *results]


def _time_handoff(gpu: Any, passed: set[str]) -> dict[str, Any] | None:
    from ktransformers.kernels.cpu import select_cpu
    from ktransformers.kernels.gpu import handoff

    ways = [way for way in handoff.SIGNALLINGS if way != "blocking" and f"hand-off ({way})" in passed]
    if not ways:
        return None
    seconds = handoff.time_signallings(gpu, select_cpu(), ways)
    return {"fastest": handoff.fastest(seconds), "seconds_per_layer": seconds}


def _run_group(group: str, isa_or_gpu: Any, known_errors: Mapping[str, str]) -> list[CheckResult]:
    checks, error = attempt(lambda: import_module("ktransformers.diagnostics.kernel_checks").checks_for(isa_or_gpu))
    if checks is None:
        return [CheckResult(group, "kernels", error)]
    return [CheckResult(group, name, known_errors.get(name) or attempt(check)[1]) for name, check in checks.items()]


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
    """With each node's default share of the weights, which is None where a model would run unpinned."""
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
        return attempt(lambda: metadata.version(distribution))[0]

    return {
        "ktransformers": installed("ktransformers"),
        "python": platform.python_version(),
        "torch": installed("torch"),
        "cuda": attempt(lambda: import_module("torch").version.cuda)[0],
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
