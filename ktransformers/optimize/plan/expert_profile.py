"""The file that says how often each expert was chosen:

    {"version": 1, "counts": {"model.layers.3.mlp.experts": [count of expert 0, count of expert 1, ...], ...}}

Users keep these, so every version must stay readable. Other members are ignored.
"""

import json
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from ktransformers.errors import KTransformersError, first_line

VERSION = 1

_MAX_BYTES = 64 << 20  # real ones are under 1 MB; weights named by mistake must not be read whole
_REMEDY = "Record one with `ktransformers profile`."


def format_expert_profile(counts: Mapping[str, Sequence[int]]) -> str:
    """With a line for each layer."""
    layers = ",\n".join(f"    {json.dumps(key)}: {json.dumps(list(layer))}" for key, layer in counts.items())
    return f'{{\n  "version": {VERSION},\n  "counts": {{\n{layers}\n  }}\n}}\n'


def read_expert_profile(path: str | PathLike[str], experts: Mapping[str, int]) -> dict[str, list[int]]:
    """For each experts module, how often each of its experts was chosen.

    `experts` has the number of experts of all such modules in the model, by key.
    """
    if not isinstance(path, str | PathLike):
        raise KTransformersError(f"expert_profile must be a path, not {reprlib.repr(path)}.")
    try:
        counts = _parse(_read_json(Path(path).expanduser()))
        for key in (*experts, *counts):
            if (found := len(counts.get(key, ()))) != (expected := experts.get(key, 0)):
                sizes = f"it has {found or 'no'} experts at {key:.80}, and this one has {expected or 'none'}"
                raise KTransformersError(f"is of another model: {sizes}. {_REMEDY}")
    except KTransformersError as error:
        raise KTransformersError(f"the expert profile {path} {error}") from None
    return {key: counts[key] for key in experts}


def _read_json(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise KTransformersError(f"is far too large to be one. {_REMEDY}")
        # As json.loads decodes bytes, except that the members which are ignored may be in any encoding.
        return json.loads(content.decode(json.detect_encoding(content), "replace"), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise KTransformersError(f"cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise KTransformersError(f"is damaged, or is not JSON ({first_line(error)}). {_REMEDY}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [name for name, times in Counter(name for name, _ in pairs).items() if times > 1]:
        raise KTransformersError(f"has {repeated[0]!r:.80} twice.")
    return dict(pairs)


def _parse(document: Any) -> dict[str, list[int]]:
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        found = "" if version is None else f", not {reprlib.repr(version)}"
        raise KTransformersError(f'should have "version": {VERSION}{found}. {_REMEDY}')
    if version > VERSION:
        raise KTransformersError(
            f"has format version {version}, and this ktransformers reads up to {VERSION}. Upgrade, or record it again."
        )
    if not isinstance(counts := document.get("counts"), dict):
        raise KTransformersError(f'should have an object of "counts". {_REMEDY}')
    for key, layer in counts.items():
        if not isinstance(layer, list):
            raise KTransformersError(f"has {reprlib.repr(layer)} for {key:.80}, where a list of counts belongs.")
        for expert, count in enumerate(layer):
            if type(count) is not int or count < 0:
                found = f"{reprlib.repr(count)} for expert {expert} of {key:.80}"
                raise KTransformersError(f"has {found}. A count is a whole number, 0 or more.")
    return counts
