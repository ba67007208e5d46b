"""Latent attention with an indexer, as a module, against the stock modules."""

from functools import cache
from itertools import product

import pytest
import torch

from ktransformers.operators.attention import KDeepseekV2Attention
from tests.operators.test_attention import (
    ATTENTION,
    CLOSE,
    in_pieces,
    new_cache,
    optimize_and_load_gguf,
    padding,
    peak_bytes,
)
from tests.optimize.test_rules import rule
from tests.support import families, moe_models, tiny

CASES = ["deepseek_v32", "glm_moe_dsa", "glm5_next_text", "glm5_next_text-shared"]

pytestmark = pytest.mark.full(but=["glm_moe_dsa"])


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @cache
    def load(case, rules=None, **options):
        families.stock(case).save_pretrained(folder := tmp_path_factory.mktemp("sparse"))
        return optimize_and_load_gguf(tiny.empty(families.config(case), **options), rules, folder, threads=1)

    return load


@pytest.fixture
def small_chunks(monkeypatch):
    """So that a chunk ends within the budget and within a pool, and has several tiles."""
    for name, size in {"_TILE_QUERIES": 5, "_CPU_TILE_SCORES": 3000}.items():
        monkeypatch.setattr(f"ktransformers.operators.attention.{name}", size)


@pytest.mark.parametrize("case", CASES)
def test_logits_are_the_stock_ones(case, load, small_chunks):
    model, stock, ids = load(case), families.stock(case), tiny.ids(40, batch=2)
    ours = [type(layer.self_attn) is KDeepseekV2Attention for layer in model.model.layers]
    assert ours == [kind != "linear_attention" for kind in stock.config.layer_types]
    expected = tiny.logits(stock, ids)
    torch.testing.assert_close(in_pieces(model, ids, [3, 1, 17, 1, 1, 17]), expected, **CLOSE)
    with torch.no_grad():
        torch.testing.assert_close(model(ids, use_cache=False).logits, expected, **CLOSE)
    assert tiny.relative_error(tiny.logits(tiny.with_shuffled_indexers(stock), ids), expected) > 0.01


MODES = [*product(CASES, [{}, {"num_beams": 3}, {"prefill_chunk_size": 7}, {"use_cache": False}])]
# In the oldest transformers, the stock GLM-5.3-Flash fails with a static cache.
MODES += product(CASES[:2] if moe_models.IS_OLDEST else CASES, [{"cache_implementation": "static"}])


@pytest.mark.parametrize(("case", "options"), MODES, ids=str)
def test_modes_on_a_left_padded_batch(case, options, load, small_chunks):
    mask = padding(24, 0, 7, 22)
    inputs = {"input_ids": tiny.ids(24, batch=3) * mask, "attention_mask": mask, "max_new_tokens": 6}
    assert torch.equal(*(each.generate(**inputs, **options) for each in (load(case), families.stock(case))))


@pytest.mark.parametrize("case", CASES[:2])
def test_prompt_lookup_crops_the_indexers_cache_too(case, load, small_chunks):
    ids = tiny.ids(8).repeat(1, 3)
    expected = families.stock(case).generate(ids, max_new_tokens=12)
    assert torch.equal(load(case).generate(ids, max_new_tokens=12, prompt_lookup_num_tokens=4), expected)


@pytest.mark.parametrize("case", CASES[:3])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@torch.no_grad()
def test_a_mask_with_holes(case, implementation, load, small_chunks):
    mask, stock = torch.arange(60).view(2, 30) % 7 != 3, families.stock(case)
    models = load(case, attn_implementation=implementation), stock
    torch.testing.assert_close(*(each(tiny.ids(30, 2), attention_mask=mask).logits[mask] for each in models), **CLOSE)


@pytest.mark.parametrize("layer", [0, 1])
def test_a_selection_passes_between_ours_and_a_stock_module(layer, load, rules, small_chunks):
    model = load("glm_moe_dsa", rules(rule(f"name: '{layer}.self_attn$'", ATTENTION)))
    expected = tiny.logits(families.stock("glm_moe_dsa"))
    torch.testing.assert_close(in_pieces(model, tiny.ids(), [20, 1, 3]), expected, **CLOSE)


def test_gradients_reach_the_inputs_through_the_cache(load, small_chunks):
    embeddings = torch.randn(1, 20, 64, requires_grad=True, generator=torch.Generator().manual_seed(0))

    def gradient(each):
        cache = new_cache(each)
        loss = sum(each(inputs_embeds=piece, **cache).logits.sum() for piece in embeddings.split([17, 1, 2], dim=1))
        return torch.autograd.grad(loss, embeddings)

    torch.testing.assert_close(
        *map(gradient, (load("glm_moe_dsa"), families.stock("glm_moe_dsa"))), atol=1e-3, rtol=1e-3
    )


@pytest.fixture(scope="module", params=["deepseek_v32", "glm5_next_text"])
def one_long_layer(request, tmp_path_factory):
    """Its latents are narrow, and wide when they are expanded."""
    layer = {"num_hidden_layers": 1, "mlp_layer_types": ["dense"], "max_position_embeddings": 8192}
    layer |= {"kv_lora_rank": 16, "index_head_dim": 16, "v_head_dim": 256}
    layer |= {"layer_types": ["full_attention"]} if "glm" in request.param else {}
    stock = tiny.stock(families.config(request.param, **layer))
    stock.save_pretrained(folder := tmp_path_factory.mktemp("long"))
    return optimize_and_load_gguf(tiny.empty(stock.config), None, folder, threads=1)


def test_a_prompt_needs_memory_in_proportion_to_its_length(one_long_layer, monkeypatch):
    monkeypatch.setattr("ktransformers.operators.attention._INDEXER_SCORES", 1 << 20)
    short, long = (peak_bytes(one_long_layer.model, tiny.ids(length)) for length in (1024, 2048))
    all_scores = 2048 * 24 * 2048 // 3 * 4  # of pools, which are fewer than tokens
    assert long < 2 * short
    assert long < all_scores / 4


def test_a_token_does_not_expand_the_cache(one_long_layer):
    def peak(length):
        cache = new_cache(one_long_layer)
        in_pieces(one_long_layer, tiny.ids(length), [length - 1, 1], cache)
        return peak_bytes(one_long_layer.model, tiny.ids(1), **cache)

    expanded_bytes = 512 * 4 * (32 + 256) * 4
    assert peak(1024) - peak(512) < expanded_bytes / 5
