"""The steps that come before all others: describing the machine, building the extension, and doctor."""

import os
import platform
import subprocess
import sys
from importlib import metadata

from benchmarks.gpu import ROOT, packages
from benchmarks.gpu.context import Cases, Context
from benchmarks.gpu.events import Figures

_VERSIONED = ("torch", "triton", "transformers", "flashinfer-python", "gguf", "numpy", "pytest")
_CARD = "name,driver_version,compute_cap,memory.total,memory.used,pcie.link.gen.max,pcie.link.width.max"
_IS_FRESH = """
from pathlib import Path
from ktransformers.kernels import _native, fingerprint
raise SystemExit(_native.SOURCE != fingerprint.fingerprint(Path("csrc")))
"""


def describe(context: Context) -> Cases:
    return {"software": _software, "driver": _driver, "GPU": dict if context.is_simulated else _gpu}


def build(context: Context) -> Cases:
    return {"extension": _build}


def doctor(context: Context) -> Cases:
    context.install_simulation()
    return {"doctor": _doctor}


def _software() -> Figures:
    versions = {name: next(iter(metadata.distributions(name=name)), None) for name in _VERSIONED}
    return {
        "commit": _ask("git", "describe", "--always", "--dirty"),
        "system": f"{platform.platform()}, with {len(os.sched_getaffinity(0))} usable CPUs",
        "compiler": _ask(os.environ.get("CXX", "c++"), "--version").partition("\n")[0],
        "Python": platform.python_version(),
        "packages": ", ".join(f"{name} {found.version if found else 'none'}" for name, found in versions.items()),
    }


def _driver() -> Figures:
    return {"nvidia-smi": _ask("nvidia-smi", f"--query-gpu={_CARD}", "--format=csv").replace("\n", "; ")}


def _gpu() -> Figures:
    import torch

    try:
        name = torch.cuda.get_device_name(0)
    except (AssertionError, RuntimeError) as error:  # the first is from a build without CUDA
        advice = "To rehearse on a simulated one: make gpu ARGS=--simulate"
        raise SystemExit(f"torch {torch.__version__} finds no GPU that it can use: {error}\n{advice}") from None
    return {"GPU": f"{name}, the first of {torch.cuda.device_count()}, with CUDA {torch.version.cuda}"}


def _ask(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20).stdout.strip() or "unknown"
    except (OSError, subprocess.TimeoutExpired):
        return "unknown"


def _build() -> None:
    if subprocess.run([sys.executable, "-c", _IS_FRESH], cwd=ROOT, capture_output=True).returncode == 0:
        return
    if missing := packages.missing(packages.FOR_BUILDING):
        raise SystemExit(f"Building the extension needs {', '.join(missing)}. {packages.ADVICE}")
    if subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "--inplace", "--force"], cwd=ROOT).returncode:
        raise SystemExit("The extension did not build. The step's output says why.")


def _doctor() -> None:
    from ktransformers.cli.main import main

    try:
        main(["doctor"])
    except SystemExit as status:
        if status.code:
            raise SystemExit("A check has failed. The step's output says which.") from None
