"""Tiny models at the whole length that YaRN gives them, prefilled in each way, against one pass of the stock model."""

import ctypes
import re
from pathlib import Path

import pytest
import torch
from transformers import DynamicCache

from ktransformers.compat import CACHE_KEYWORD
from ktransformers.engine.scheduler import Scheduler
from tests.support import tiny
from tests.support.engine import ask
from tests.support.specimens import assert_within, specimen

CONTEXT, LAST = 131_072, 32
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 4096}
SIZES = {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": CONTEXT, "rope_parameters": YARN}
# With values as wide as keys, the stock attention needs no square of scores.
HEADS = {
    "deepseek_v3": {"num_key_value_heads": 2, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
    | {"v_head_dim": 32},
    "qwen3_moe": {"num_key_value_heads": 1, "head_dim": 16},
}
TOLERANCE = 2e-4  # of fp32 sums over so many keys


def sharpen(stock):
    """Or attention would be the mean of all values, whatever their positions."""
    for name, tensor in stock.named_parameters():
        if name.endswith(("q_norm.weight", "q_a_layernorm.weight")):
            tensor.mul_(2)


@pytest.fixture(scope="module", params=HEADS)
def long_model(request, tmp_path_factory):
    made = specimen(request.param, "fp32", tmp_path_factory.mktemp("long"), **SIZES | HEADS[request.param])
    sharpen(made.stock)
    made.stock.save_pretrained(made.source)
    return made


@torch.no_grad()
def last_logits(model, ids, sizes):
    cache = {CACHE_KEYWORD: DynamicCache(config=model.config)}
    return torch.cat([model(piece, logits_to_keep=LAST, **cache).logits[0] for piece in ids.split(sizes, 1)])[-LAST:]


@pytest.mark.parametrize("length", [8192, pytest.param(CONTEXT, marks=pytest.mark.full)])
def test_one_shot_chunked_and_cached_runs_agree(long_model, length):
    ids, model = tiny.ids(length - 1), long_model.load()
    expected = last_logits(long_model.stock, ids, length)

    assert_within(TOLERANCE, one_shot := last_logits(model, ids, length), expected)
    chunks = [length // 2 + 1, 63, length // 2 - 65 - 8, *[1] * 8]
    assert_within(TOLERANCE, chunked := last_logits(model, ids, chunks), expected)
    assert torch.equal(chunked, one_shot) or model.config.model_type == "deepseek_v3"  # MLA's form follows each call

    scheduler = Scheduler(model, max_context=length, max_total_tokens=length)
    for end, cached in (LAST - 2, 0), (LAST, length - 4):
        answer = ask(scheduler, ids[0, : length - 1 - LAST + end].tolist(), 1, logprobs=tiny.VOCABULARY)
        assert answer.result.cached_tokens >= cached - 64
        actual = torch.tensor([value for _, value in sorted(answer.tokens[0].top_logprobs)])
        assert_within(TOLERANCE, *(each[None] - each.mean() for each in (actual, expected[end - 1])))


def peak_growth(work):
    def high_water():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = high_water()
    work()
    return high_water() - before


@pytest.mark.parametrize(
    ("fuse", "length"),
    [(True, 16_384), *(pytest.param(fuse, CONTEXT, marks=pytest.mark.full) for fuse in (True, False))],
)
def test_memory_grows_linearly(long_model, fuse, length):
    """One byte for each pair of tokens would be 16 kB a token in the shortest of these."""
    model = long_model.load(fuse=fuse)
    last_logits(model, tiny.ids(100), 100)
    quarter, whole = (peak_growth(lambda n=n: last_logits(model, tiny.ids(n), n)) for n in (length // 4, length))
    print(f"{quarter / 1e6:.0f} MB at a quarter of the length, and {whole / 1e6:.0f} MB at all of it")
    assert whole < 8192 * length
    assert whole < 5 * quarter + 2**25
