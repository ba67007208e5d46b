"""The Python packages that a run needs, and the wheels that stand in for missing ones on a machine with no network."""

import importlib.util
import zipfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from benchmarks.gpu import ROOT

WHEELS = ROOT / "wheels"
ADVICE = "Install them, or run `make gpu-wheels` on a machine with a network and bring wheels/ here."

# By the names that they are imported under.
REQUIRED = (
    *("accelerate", "gguf", "huggingface_hub", "jinja2", "numpy", "psutil", "regex", "rich", "safetensors"),
    *("tokenizers", "torch", "transformers", "triton", "typer", "yaml", "hypothesis", "pytest"),
)
OPTIONAL = ("compressed_tensors", "fastapi", "llguidance", "prompt_toolkit", "pydantic", "uvicorn")
FOR_BUILDING = ("pybind11", "setuptools")


def missing(modules: Iterable[str]) -> list[str]:
    return [name for name in modules if importlib.util.find_spec(name) is None]


def unpack_wheels(folder: Path, site: Path) -> list[str]:
    """Unpacks those whose packages are not installed, so none hides the environment's own. Returns notes on that."""
    site.mkdir()
    wheels = sorted(folder.glob("*.whl"))
    if not wheels or missing(["packaging"]):  # without which transformers is missing too
        return []
    from packaging.tags import sys_tags
    from packaging.utils import parse_wheel_filename

    unpacked, notes, supported = {}, [], set(sys_tags())
    for wheel in wheels:
        try:
            name, version, _, tags = parse_wheel_filename(wheel.name)
            if name in unpacked or any(metadata.distributions(name=name)):
                continue
            if supported.isdisjoint(tags):
                raise ValueError("it is for another Python or platform")
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
            unpacked[name] = f"{name} {version}"
        except (ValueError, zipfile.BadZipFile) as error:
            notes.append(f"{folder.name}/{wheel.name} is not used: {error}.")
    return [f"From {folder.name}/, for this run only: {', '.join(unpacked.values())}."] * bool(unpacked) + notes
