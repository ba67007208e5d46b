"""A failed call leaves a cache's pages on the GPU as they were."""

import pytest
import torch
from transformers import DynamicCache

from ktransformers.compat import CACHE_KEYWORD
from tests.gpu.support.models import assert_close, loaded
from tests.runtime.test_cache_guard import fail
from tests.support import tiny


@pytest.mark.parametrize("failure", ["Ctrl-C in the head", pytest.param("error in a layer", marks=pytest.mark.full)])
@torch.no_grad()
def test_a_cache_is_restored(qwen, failure):
    model = loaded(qwen, device="cuda", gpu_experts=0, max_context=64)
    ids, cache = tiny.ids(6), DynamicCache(config=model.config)
    model(ids[:, :4].to(model.device), **{CACHE_KEYWORD: cache})
    fail(model, failure, ids[:, :2].to(model.device), cache)
    assert [layer.get_seq_length() for layer in cache.layers] == [4] * len(cache.layers)
    logits = model(ids[:, 4:].to(model.device), **{CACHE_KEYWORD: cache}).logits
    assert_close(logits.float().cpu(), tiny.logits(qwen.stock, ids)[:, 4:])
