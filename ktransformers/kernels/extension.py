"""The C++ extension, ready for use."""

import os

import gguf
import numpy as np

from ktransformers.errors import KTransformersError

try:
    from ktransformers.kernels import _native as native
except ImportError as error:
    raise KTransformersError(
        f"the C++ extension is not built for this Python ({error}). Run `pip install -e .` in the clone."
    ) from error

__all__ = ["native"]


def _install_codebooks() -> None:
    """The IQ types' tables are part of the GGUF format, and gguf-py keeps them."""
    for name in native.codebook_types():
        codec = getattr(gguf.quants, name)
        codec.init_grid()
        native.install_codebook(name, np.searchsorted(codec.grid_map, codec.grid).astype(np.uint8))


_install_codebooks()
os.register_at_fork(before=native.dismiss_host_team)
