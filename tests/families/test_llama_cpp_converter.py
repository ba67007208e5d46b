"""Each family, saved by transformers and converted by llama.cpp's convert_hf_to_gguf.py, against the stock model."""

import json

import pytest
from transformers import PreTrainedModel

from ktransformers import load_config, optimize_and_load_gguf
from tests.support import families, family_cases, llama_cpp, tiny

pytestmark = llama_cpp.needs_source

# Values that the converter takes for granted, because every released model of the family has them.
AS_RELEASED = {
    "gpt_oss": {
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "rope_parameters": families.YARN | {"truncate": False},
    },
    "olmoe": {"rms_norm_eps": 1e-5},
} | family_cases.joined("AS_RELEASED")
# Keys of the makers' config.json that the converter reads, and that transformers writes in another form.
MAKERS_KEYS = {
    "glm4_moe_lite": {"first_k_dense_replace": 2},
    "mimo_v2_flash": {"hybrid_layer_pattern": [1, 0, 1], "layernorm_epsilon": 0.02, "partial_rotary_factor": 0.5}
    | {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 48, "swa_v_head_dim": 32}
    | {"topk_method": "noaux_tc", "rope_parameters": None, "rope_theta": 300.0, "swa_rope_theta": 20.0}
    | {"model_type": "mimo_v2"},  # V2.5's, or the converter would have transformers rewrite the config
    "minimax_m2": {"rotary_dim": 24},
} | family_cases.joined("MAKERS_KEYS")
CASES = [pytest.param(case, marks=pytest.mark.full if "-" in case else ()) for case in families.CASES]


@pytest.fixture(scope="module")
def converted(request, tmp_path_factory):
    """The stock model and the GGUF file of each case that will run. One process converts them all."""
    root, tokenizer, models = tmp_path_factory.mktemp("converted"), tiny.tokenizer(), {}
    tokenizer.unk_token = tokenizer.pad_token  # or Qwen's tokenizer class would add one
    for case in {item.callspec.params["case"] for item in request.session.items if item.module is request.module}:
        models[case] = tiny.stock(families.config(case, **AS_RELEASED.get(case, {})))
        own = family_cases.OWN.get(models[case].config.model_type)
        getattr(own, "save_as_published", PreTrainedModel.save_pretrained)(models[case], root / case)
        tokenizer.save_pretrained(root / case)
        config = root / case / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | MAKERS_KEYS.get(case, {})))
    llama_cpp.convert([root / case for case in models])
    return {case: (model, root / f"{case}.gguf") for case, model in models.items()}


@pytest.mark.parametrize("case", CASES)
def test_the_converted_file_matches_stock(case, converted):
    stock, path = converted[case]
    rules = getattr(family_cases.OWN.get(stock.config.model_type), "CONVERTED_RULES", None)
    model = optimize_and_load_gguf(tiny.empty(load_config(path)), rules, path, threads=1)
    tiny.assert_same_logits(model, stock)
