"""The C++ extension, ready for use."""

import os
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from ktransformers.errors import KTransformersError
from ktransformers.kernels.fingerprint import fingerprint

_CLONE = Path(__file__).parents[2]
_IS_CLONE = (_CLONE / "csrc/flags.py").exists()  # otherwise the package and its extension were installed together

try:
    from ktransformers.kernels import _native as native
except ImportError as error:
    _advice = (
        f"Run `pip install -e .` in {_CLONE}. After a plain `pip install .`, start Python in another folder."
        if _IS_CLONE
        else "Install ktransformers again, with this Python's pip."
    )
    raise KTransformersError(f"the C++ extension is not built for this Python ({error}). {_advice}") from error

if _IS_CLONE and getattr(native, "SOURCE", None) != fingerprint(_CLONE / "csrc"):
    raise KTransformersError(
        f"the C++ extension is stale: csrc/ has changed since it was built. Run `pip install -e .` in {_CLONE}."
    )


def codebooks() -> dict[str, NDArray[np.uint8]]:
    """The IQ types' tables, as each weight's rank. They are part of the GGUF format, and gguf-py keeps them."""
    codecs = {name: getattr(gguf.quants, name) for name in native.codebook_types()}
    for codec in codecs.values():
        codec.init_grid()
    return {name: np.searchsorted(codec.grid_map, codec.grid).astype(np.uint8) for name, codec in codecs.items()}


for _name, _ranks in codebooks().items():
    native.install_codebook(_name, _ranks)
os.register_at_fork(before=native.dismiss_host_team)
