"""A new constant of an odd size must not escape the tests that run both sides of every threshold."""

import re
from pathlib import Path

import pytest

from tests.reliability.thresholds import THRESHOLDS

ROOT = Path(__file__).parents[2]
CONSTANT = re.compile(r"\b(k\w*(?:Tokens|Keys|Rows)|[A-Z_]*(?:TOKENS|KEYS|QUERIES|BLOCK_SIZE)) = (\d+)\b")


@pytest.mark.parametrize("folder", ["csrc", "ktransformers/runtime", "ktransformers/operators"])
def test_every_constant_that_counts_tokens_is_a_threshold(folder):
    files = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".h", ".cpp", ".py")]
    constants = [(name, int(value)) for path in files for name, value in CONSTANT.findall(path.read_text())]
    assert constants
    missed = [(name, value) for name, value in constants if 1 < value < THRESHOLDS[-1] and value not in THRESHOLDS]
    assert not missed, "add these to THRESHOLDS"
