"""Starts one of our modules in a fresh interpreter. Unlike multiprocessing, that never runs the user's script again."""

import os
import sys
from pathlib import Path


def python_command(code: str) -> list[str]:
    """Runs `code` with this process's `sys.path`, less relative entries such as "", which could shadow a module."""
    root = str(Path(__file__).parents[1])
    paths = [entry for entry in sys.path if os.path.isabs(entry)]
    paths = paths if root in paths else [root, *paths]  # it has to find this very copy of the package
    return [sys.executable, "-c", f"import sys; sys.path[:] = sys.argv[1:]\n{code}", *paths]
