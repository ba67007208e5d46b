"""Stock code that views a packed weight would dequantize all of it for each token. None of these models' does."""

import copy

import pytest
import torch
from transformers import CONFIG_MAPPING, DynamicCache

from ktransformers import optimize_and_load_gguf
from ktransformers.compat import CACHE_KEYWORD
from ktransformers.operators import linear
from ktransformers.weights.packed import PackedMatrix
from tests.support import tiny

_OTHERS = ("deepseek_v32", "glm_moe_dsa", "glm5_next_text", "minimax_m3_vl_text", "qwen4_exp_text", "qwen4_moe_text")
MODEL_TYPES = [
    "deepseek_v4",
    *(pytest.param(name, marks=pytest.mark.full) for name in _OTHERS if name in CONFIG_MAPPING),
]
_SMALL_V4 = {"o_groups": 2, "o_lora_rank": 32, "index_n_heads": 16, "index_head_dim": 16, "num_hidden_layers": 4}


@torch.no_grad()
def dequantized_in_a_step(model_type, monkeypatch):
    """The shapes of what a decode step of the modules dequantizes, but for the token's own rows of embeddings."""
    stock = tiny.stock(tiny.sparse_config(model_type, **(_SMALL_V4 if model_type == "deepseek_v4" else {})))
    shapes, dequantize, ids = [], PackedMatrix.dequantize, tiny.ids(tiny.PAST_SPANS)

    def counting(matrix, rows=None, index=0):
        values = dequantize(matrix, rows, index)
        if rows is None or rows.ndim == 1:  # an embedding gets a batch of ids
            shapes.append(tuple(values.shape))
        return values

    monkeypatch.setattr(PackedMatrix, "dequantize", counting)  # before loading, which keeps the bound methods
    model = optimize_and_load_gguf(copy.deepcopy(stock), threads=1, fuse=False)
    cache = {CACHE_KEYWORD: DynamicCache(config=model.config)}
    model(ids[:, :-1], use_cache=True, **cache)
    shapes.clear()
    logits = model(ids[:, -1:], use_cache=True, **cache).logits
    torch.testing.assert_close(logits, stock(ids).logits[:, -1:], atol=1e-4, rtol=1e-4)
    return shapes


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_decode_step_dequantizes_no_matrix(model_type, monkeypatch):
    assert dequantized_in_a_step(model_type, monkeypatch) == []


@pytest.mark.full
def test_the_stock_forward_of_a_grouped_linear_would_be_counted(monkeypatch):
    monkeypatch.setattr(linear, "_is_grouped", lambda module: False)
    assert dequantized_in_a_step("deepseek_v4", monkeypatch) == [(64, 32)] * 4
