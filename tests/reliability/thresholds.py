"""The token counts at which the code takes another path. They are read from it, so that they cannot go stale."""

import re
from pathlib import Path

from hypothesis import strategies as st

from ktransformers.engine import prefix_cache
from ktransformers.kernels.gpu.attention import BLOCK_SIZE
from ktransformers.operators import _mla
from ktransformers.runtime import cpu
from ktransformers.runtime.kv_cache import adapter, latent

_SOURCE = Path(__file__).parents[2] / "csrc"
_QUERIES_FOR_A_KEY = (1, 2, 4)  # in the tiny models. Attention counts a row for each.


def _native(*names):
    """Each instruction set may have a value of its own."""
    text = "".join(file.read_text() for file in _SOURCE.rglob("*") if file.suffix in (".h", ".cpp"))
    found = [re.findall(rf"\b{name} = (\d+)[,;]", text) for name in names]
    assert all(found), f"one of {names} is no longer in csrc/"
    return {int(value) for values in found for value in values}


THRESHOLDS = sorted(
    {BLOCK_SIZE, 2 * BLOCK_SIZE, prefix_cache._GLANCE, prefix_cache._PROMPT_TAIL}
    | {adapter._LEAST_TOKENS, 2 * adapter._LEAST_TOKENS, cpu.CHUNK_TOKENS, latent._SPARE_TOKENS}
    | {_mla._TILE_QUERIES, _mla._TILE_KEYS}
    | _native("kIntegerTokens", "kFloatTokens", "kRolledTokens", "kMaxProductTokens", "kPassTokens", "kTokens")
    | _native("kTileKeys", "kAbsorbedTokens", "kExpandedBlockRows")
    | {pieces * keys for keys in _native("kLeastPieceKeys") for pieces in (1, 2, 3)}
    | {rows // group for rows in _native("kStreamedRows", "kScoreRows", "block_rows") for group in _QUERIES_FOR_A_KEY}
)


def edges(most):
    """Each threshold up to `most`, and its two neighbours."""
    return sorted({threshold + step for threshold in THRESHOLDS if threshold <= most for step in (-1, 0, 1)})


def lengths(most):
    return st.sampled_from(edges(most)) | st.sampled_from(edges(most)[::-1]) | st.integers(1, most)
