"""Real checkpoints from the hub."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from ktransformers import load
from tests.support import tiny

pytestmark = pytest.mark.download

ROOT = Path(__file__).parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=1200
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_dense_model_matches_stock():
    model, tokenizer = load(SMOL, fuse=False)  # with the stock cache, in fp32
    ids = tokenizer("The quick brown fox jumps over the", return_tensors="pt").input_ids
    stock = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    assert tiny.relative_error(tiny.logits(model, ids), tiny.logits(stock, ids)) < 1e-4


@pytest.mark.full
def test_a_downloaded_model_loads_offline():
    load(SMOL)
    question = ["--prompt", "What is the capital of France?", "--quantize", "q8_0"]
    assert "Paris" in python("-m", "ktransformers", "chat", SMOL, *question, HF_HUB_OFFLINE="1")


@pytest.mark.full
def test_planning_a_hub_model_downloads_no_weights(tmp_path):
    assert "KExpertsCPU" in python("-m", "ktransformers", "plan", GRANITE, HF_HUB_CACHE=str(tmp_path))
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < 1e6


@pytest.mark.full
def test_granite_from_the_hub():
    assert "Paris" in python("examples/generate.py")
    assert "Paris" in python("-m", "ktransformers", "chat", "--prompt", "What is the capital of France?")


@pytest.mark.full
def test_granite_q4_k_m_answers_and_is_as_accurate_as_llama_cpp():
    path = ROOT / "models/granite-Q4_K_M.gguf"
    if not path.exists():
        python("benchmarks/write_gguf.py", path)
    assert "Paris" in python("examples/generate.py", path)
    ours, theirs = (
        float(row.split("|")[3]) for row in python("benchmarks/accuracy.py", path, "LICENSE").splitlines()[2:]
    )
    assert ours <= theirs
