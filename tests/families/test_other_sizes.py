"""The families with sparse attention, at sizes and in layer patterns that no released model has."""

import pytest

from ktransformers import load_config
from ktransformers.optimize.optimize import plan_model
from ktransformers.optimize.options import Options
from tests.families.test_families import loaded
from tests.runtime.test_model_runner import assert_close, in_pieces
from tests.support import families, tiny

pytestmark = pytest.mark.full

LINEAR, FULL = "linear_attention", "full_attention"
SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_HEADS = {"num_attention_heads": 3, "q_lora_rank": 40, "index_n_heads": 19, "index_head_dim": 24, "index_topk": 15}
_MLA = _HEADS | {"num_key_value_heads": 3, "kv_lora_rank": 24, "qk_nope_head_dim": 20, "v_head_dim": 12}
VARIANTS = [
    ("deepseek_v32", _MLA | {"qk_rope_head_dim": 6, "hidden_size": 80}),
    ("glm_moe_dsa", _MLA | {"indexer_types": ["full", "shared", "shared"]}),
    ("glm5_next_text", _MLA | {"index_kpool": 5, "hc_mult": 3, "linear_num_heads": 3, "linear_head_dim": 20}),
    ("glm5_next_text", {"layer_types": [FULL, LINEAR, FULL], "index_kpool": 1, "hc_mult": 1}),
    ("deepseek_v4", _HEADS | {"o_groups": 3, "o_lora_rank": 20, "head_dim": 40, "qk_rope_head_dim": 6}),
    ("deepseek_v4", {"layer_types": [SPARSE, HEAVY, SPARSE], "o_groups": 1, "sliding_window": 1, "hc_mult": 8}),
    ("deepseek_v4", {"scoring_func": "sigmoid"}),
    ("minimax_m3_vl_text", {"num_attention_heads": 9, "num_key_value_heads": 3, "index_n_heads": 3}),
    ("minimax_m3_vl_text", {"shared_intermediate_size": 48, "index_head_dim": 20, "index_block_size": 5}),
    ("qwen4_exp_text", {"indexer_n_heads": 19, "indexer_head_dim": 20, "hc_lowrank": 10, "ple_embed_dim": 60}),
    ("qwen4_exp_text", {"layer_types": [FULL, LINEAR, FULL], "indexer_compress_ratio": 1, "hc_count": 2}),
]


def written(case, overrides, folder):
    stock = tiny.stock(families.config(case, **overrides))
    return stock, families.contents(stock).write(folder / "model.gguf")


@pytest.mark.parametrize(("case", "overrides"), VARIANTS, ids=lambda value: value if isinstance(value, str) else "")
def test_a_lone_gguf_is_native_and_matches_stock(case, overrides, tmp_path):
    stock, path = written(case, overrides, tmp_path)
    model, ids = loaded(path), tiny.ids(140)
    for piece in (1, 140):
        assert_close(in_pieces(model, ids, piece), tiny.logits(stock, ids))
    assert model.base_model.forward.native_layers == [0, 1, 2]


@pytest.mark.parametrize(("case", "key"), [("deepseek_v4", "hc_mult"), ("qwen4_exp_text", "hc_count")])
def test_the_plan_knows_that_more_than_8_streams_run_as_modules(case, key, tmp_path):
    stock, path = written(case, {key: 9}, tmp_path)
    plan = plan_model(tiny.empty(load_config(path)), None, path, Options(device="cpu"))
    assert set(plan.tiers.obstacles) == {"there are more than 8 residual streams"}
    tiny.assert_same_logits(loaded(path), stock)
