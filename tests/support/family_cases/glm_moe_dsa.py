"""GLM-5's case. Its second layer shares the first one's selection."""

from tests.support.family_cases import deepseek_v32
from tests.support.family_cases.deepseek_v32 import EXPERTS, INDEXER, MLA

_LAYERS = {"indexer_types": ["full", "shared", "full"], "mlp_layer_types": ["dense", "sparse", "sparse"]}
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
CASES = {"glm_moe_dsa": INDEXER | MLA | EXPERTS | _LAYERS | _ROPE}
MAKERS_KEYS = {"glm_moe_dsa": {"scoring_func": "sigmoid", "first_k_dense_replace": 1}}


def contents(model, tokenizer_keys):
    return deepseek_v32.contents(model, tokenizer_keys, "glm-dsa")
