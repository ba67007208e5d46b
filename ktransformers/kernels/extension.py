"""The C++ extension, ready for use."""

import os

import gguf
import numpy as np
from numpy.typing import NDArray

from ktransformers.errors import KTransformersError

try:
    from ktransformers.kernels import _native as native
except ImportError as error:
    raise KTransformersError(
        f"the C++ extension is not built for this Python ({error}). Run `pip install -e .` in the clone."
    ) from error


def codebooks() -> dict[str, NDArray[np.uint8]]:
    """The IQ types' tables, as each weight's rank. They are part of the GGUF format, and gguf-py keeps them."""
    codecs = {name: getattr(gguf.quants, name) for name in native.codebook_types()}
    for codec in codecs.values():
        codec.init_grid()
    return {name: np.searchsorted(codec.grid_map, codec.grid).astype(np.uint8) for name, codec in codecs.items()}


for _name, _ranks in codebooks().items():
    native.install_codebook(_name, _ranks)
os.register_at_fork(before=native.dismiss_host_team)
