"""Step-3.5 and 3.7 as their maker publishes them, and the keys of their first GGUF files."""

import json

import pytest
import torch

from ktransformers import KTransformersError, load, load_config
from ktransformers.engine.scheduler import Scheduler
from tests.families.test_families import loaded
from tests.families.test_makers_checkpoints import Folder, check_unrounded
from tests.support import families, tiny
from tests.support.family_cases import step3p5
from tests.support.quantizers import Nvfp4

_TRANSFORMERS_OWN = ["rope_parameters", "per_layer_config", "num_sliding_attention_heads", "mlp_layer_types"]
_TRANSFORMERS_OWN += ["n_routed_experts", "num_experts_per_tok", "num_key_value_heads", "query_pre_attn_scalar"]


@pytest.mark.parametrize("version", ["3.5", pytest.param("3.7", marks=pytest.mark.full)])
def test_the_published_checkpoint(version, tmp_path):
    folder = Folder(families.stock("step3p5"), tmp_path)
    folder.tensors = step3p5.makers_tensors(folder.stock)
    folder.add(*(f"model.layers.3.{name}.weight" for name in ("eh_proj", "transformer.shared_head.output")))
    folder.config = {key: value for key, value in folder.config.items() if key not in _TRANSFORMERS_OWN}
    folder.config |= step3p5.MAKERS_CONFIG
    if version == "3.7":
        folder.config = {"model_type": "step3p7", "text_config": folder.config, "vision_config": {}}
        folder.add("vision_model.conv1.weight", "vit_large_projector.weight")
    tiny.tokenizer().save_pretrained(folder.save())
    model = load(tmp_path, threads=1)[0]
    tiny.assert_same_logits(model, folder.stock)
    assert model.model.forward.native_layers == [0, 1, 2]


@pytest.mark.full
@pytest.mark.parametrize("version", ["3.5", "3.7"])
def test_compressed_tensors_has_a_linear_layer_for_each_expert(version, tmp_path):
    folder, writer = Folder(tiny.stock(families.config("step3p5")), tmp_path), Nvfp4("compressed-tensors")
    folder.tensors = {name: each for name, each in step3p5.makers_tensors(folder.stock).items() if each.ndim < 3}
    for layer in (1, 2):
        experts = folder.stock.model.layers[layer].mlp.experts
        gate, up = experts.gate_up_proj.data.chunk(2, dim=1)
        for projection, matrices in {"gate": gate, "up": up, "down": experts.down_proj.data}.items():
            for expert, matrix in enumerate(matrices):
                parts, values = writer(matrix.clone())
                matrix.copy_(values)
                module = f"model.layers.{layer}.moe.experts.{expert}.{projection}_proj"
                folder.tensors |= {f"{module}.{name}": part for name, part in parts.items()}
    if version == "3.7":
        folder.config = {"model_type": "step3p7", "text_config": folder.config, "vision_config": {}}
    folder.config["quantization_config"] = writer.config
    check_unrounded(folder)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("moe_router_activation", "softmax"),
        ("norm_expert_weight", False),
        ("use_rope_layers", [True, False, True]),
        ("yarn_only_types", ["full_attention", "sliding_attention"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_the_stock_model_cannot_follow(key, value, tmp_path):
    text = step3p5.MAKERS_CONFIG | {"model_type": "step3p5", "num_hidden_layers": 3, key: value}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "step3p7", "text_config": text}))
    with pytest.raises(KTransformersError, match=f"{key} .* transformers"):
        load_config(tmp_path)


def test_the_first_converters_keys(tmp_path):
    stock = families.stock("step3p5")
    contents = families.contents(stock)
    keys = contents.keys
    keys["swiglu_limits"], keys["swiglu_limits_shared"] = keys.pop("swiglu_clamp_exp"), keys.pop("swiglu_clamp_shexp")
    keys["rope.freq_base_per_layer"] = [keys["rope.freq_base"], *[keys.pop("rope.freq_base_swa")] * 2]
    keys |= {"rope.dimension_count_per_layer": [16, 32, 32], "rope.scaling.apply_mask": 1}
    del keys["tokenizer.ggml.padding_token_id"]
    tiny.assert_same_logits(loaded(contents.write(tmp_path / "model.gguf")), stock)


@pytest.mark.full
def test_divisors_of_no_known_formula_are_followed_in_batches(tmp_path):
    """Early files have those of the whole head, of which the full layers take the first half."""
    stock = tiny.stock(families.config("step3p5"))
    stock.model.rotary_emb.full_attention_inv_freq /= torch.tensor([1, 1, 1.5, 1, 1, 1, 1.1, 1.3])
    model = loaded(families.contents(stock).write(tmp_path / "model.gguf"))
    tiny.assert_same_logits(model, stock)
    assert Scheduler(model)._runner.is_batched


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("attention.head_count", [4, 6, 8], "cannot express"),
        ("attention.head_count", [0, 6, 6], "positive numbers"),
        ("attention.head_count_kv", [2, 1, 1], "cannot express"),
        ("attention.head_count_kv", 4, "a divisor of each layer's heads"),
        ("expert_gating_func", 1, "cannot express"),
        ("expert_weights_norm", False, "cannot express"),
        ("rope.dimension_count", 30, "an even part of each head"),
        ("rope.freq_base_per_layer", [300.0, 20.0, 30.0], "cannot express"),
        ("rope.scaling.apply_mask", 3, "cannot express"),
        ("swiglu_clamp_exp", [0.0, -1.0, 0.0], "not negative"),
        ("swiglu_clamp_shexp", [0.0], "at least 3 numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_the_stock_model_cannot_follow(key, value, words, tmp_path):
    contents = families.contents(families.stock("step3p5"))
    contents.keys[key] = value
    with pytest.raises(KTransformersError, match=f"{key} .*{words}"):
        load_config(contents.write(tmp_path / "model.gguf"))
