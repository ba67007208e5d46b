"""Whether the FlashInfer that is installed can be used. Finding out does not import it, which takes seconds."""

import os
import re
import sys
from importlib import metadata
from shutil import which

VERSION = "0.7.8"  # its interfaces change from release to release, and we use some that are not documented


def flashinfer_obstacle() -> str | None:
    """Why it cannot be used, and what to do about that."""
    if (version := _release("flashinfer-python")) != VERSION:
        found = f"FlashInfer {version} is installed, and {VERSION} is needed" if version else "it is not installed"
        python = " under Python 3.11 or later" if sys.version_info < (3, 11) else ""
        return f"{found}. Run `pip install flashinfer-python=={VERSION}`{python}."
    if _release("flashinfer-jit-cache") != VERSION and (missing := _missing_build_tool()):
        return (
            f"FlashInfer has no prebuilt kernels, and cannot compile them without {missing}. "
            "Run `flashinfer install-jit-cache-wheel --mode minimal` to download them."
        )
    return None


def _release(distribution: str) -> str | None:
    try:
        return re.split(r"\+|\.post", metadata.version(distribution))[0]
    except metadata.PackageNotFoundError:
        return None


def _missing_build_tool() -> str | None:
    """It looks where FlashInfer does."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = f"{home}/bin/nvcc" if home else which("nvcc") or "/usr/local/cuda/bin/nvcc"
    if not which(os.environ.get("FLASHINFER_NVCC", nvcc)):
        return "the CUDA toolkit's nvcc"
    return None if which("ninja") else "ninja on the PATH"
