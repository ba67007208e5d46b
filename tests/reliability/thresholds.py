"""The token counts at which the code may take another path: every power of two, and three times each.

That covers the code's tile, block and chunk sizes without naming them, as test_thresholds.py checks. It also covers
their halves and quarters, at which attention's rows fill up when two or four heads share a key.
"""

from hypothesis import strategies as st

THRESHOLDS = sorted(count for power in range(13) for count in (2**power, 3 * 2**power) if 2 <= count <= 4096)


def edges(most):
    """Each threshold up to `most`, and its two neighbours."""
    return sorted({threshold + step for threshold in THRESHOLDS if threshold <= most for step in (-1, 0, 1)})


def lengths(most):
    return st.sampled_from(edges(most)) | st.sampled_from(edges(most)[::-1]) | st.integers(1, most)
