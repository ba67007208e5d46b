"""benchmarks/soak.py, for a few seconds on a tiny model."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.server.conftest import TEMPLATE
from tests.support import tiny

pytestmark = pytest.mark.full

SOAK = Path(__file__).parents[2] / "benchmarks" / "soak.py"


def test_a_short_soak_passes_and_has_injected_each_fault(tmp_path):
    tiny.saved("qwen3_moe", tmp_path, with_tokenizer=True, max_position_embeddings=8192)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    command = [sys.executable, SOAK, tmp_path, "--minutes", "0.5", "--threads", "1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(f"Injected faults: {fault}" in result.stdout for fault in ("NaN", "exception", "allocation"))
