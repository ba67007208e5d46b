"""What is special to Nemotron-H: dense models, the maker's configs and names, and its MTP block."""

import pytest
import torch

from ktransformers import KTransformersError, load_config
from tests.families.test_families import loaded
from tests.families.test_makers_checkpoints import Folder
from tests.runtime.test_model_runner import in_pieces
from tests.support import families, llama_cpp, tiny
from tests.support.family_cases.nemotron_h import KINDS, layers

MOE_KEYS = ("moe_", "n_routed", "n_shared", "num_experts", "routed_", "topk_", "norm_topk")
# As in Nemotron Nano v2, a Mamba head's width is no power of two.
DENSE = layers("M-*-M") | {"mamba_head_dim": 80, "moe_latent_size": None}


def stock(**overrides):
    return tiny.stock(families.config("nemotron_h", **overrides))


def assert_native_and_same(model, expected):
    ids = tiny.ids(40)
    for piece in (1, 17):
        torch.testing.assert_close(in_pieces(model, ids, piece), tiny.logits(expected, ids), atol=1e-4, rtol=1e-4)
    assert model.base_model.forward.native_layers == list(range(expected.config.num_hidden_layers))


def as_the_maker_has_it(model, path):
    folder = Folder(model, path)
    config, letters = folder.config, {kind: letter for letter, kind in KINDS.items()}
    pattern = "".join(letters[kind] for kind in config.pop("layers_block_type"))
    del config["mtp_layers_block_type"]
    folder.config = {key: value for key, value in config.items() if "E" in pattern or not key.startswith(MOE_KEYS)} | {
        "hybrid_override_pattern": pattern,
        "num_hidden_layers": len(pattern),
        "auto_map": {"AutoConfig": "configuration_nemotron_h.NemotronHConfig"},
        "time_step_min": 0.1,  # only for initializing, and high enough to show if it were a limit
        "time_step_limit": [0.0, float("inf")],
        "rope_theta": 10000,  # unused, too
        "partial_rotary_factor": 1.0,
    }
    folder.rename(r"^model\.", "backbone.")
    return folder


@pytest.mark.parametrize(
    "overrides",
    [
        DENSE,
        pytest.param(DENSE | {"mlp_bias": True, "use_bias": True, "use_conv_bias": False}, marks=pytest.mark.full),
        pytest.param(layers("M-E*E-") | {"mlp_bias": True}, marks=pytest.mark.full),
        pytest.param(layers("ME*") | {"n_routed_experts": 64, "num_experts_per_tok": 22}, marks=pytest.mark.full),
    ],
    ids=["dense", "biases", "mixed", "top-22"],
)
def test_other_layers_from_a_lone_gguf(overrides, tmp_path):
    expected = stock(**overrides)
    assert_native_and_same(loaded(families.contents(expected).write(tmp_path / "model.gguf")), expected)


@pytest.mark.full
def test_llama_cpp_reads_the_same_dense_model(tmp_path):
    expected = stock(**DENSE, mlp_bias=True)
    logits = llama_cpp.logits(families.contents(expected).write(tmp_path / "model.gguf"), tiny.ids())
    torch.testing.assert_close(logits, tiny.logits(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.full
@llama_cpp.needs_source
def test_the_makers_dense_model_through_llama_cpps_converter(tmp_path):
    folder = as_the_maker_has_it(stock(**DENSE, vocab_size=304), tmp_path / "dense")
    folder.config["model_type"] = "unknown"  # or the converter would have transformers add experts to the config
    del folder.config["auto_map"]
    tiny.tokenizer().save_pretrained(folder.save())
    llama_cpp.convert([folder.path])
    assert_native_and_same(loaded(tmp_path / "dense.gguf"), folder.stock)


@pytest.mark.parametrize("overrides", [{}, pytest.param(DENSE, marks=pytest.mark.full)], ids=["latent", "dense"])
def test_the_makers_checkpoint(overrides, tmp_path):
    folder = as_the_maker_has_it(stock(**overrides), tmp_path)
    if overrides:  # as the first Nemotron-H models
        folder.config["attention_head_dim"] = folder.config.pop("head_dim")
    else:  # as Nemotron 3 Super
        assert "backbone.layers.1.mixer.experts.7.up_proj.weight" in folder.tensors
        folder.config |= {"num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"}
        folder.add("mtp.layers.0.eh_proj.weight", "mtp.layers.1.mixer.experts.0.up_proj.weight")
    assert_native_and_same(loaded(folder.save()), folder.stock)


@pytest.mark.full
def test_the_text_model_of_nano_omni(tmp_path):
    folder = as_the_maker_has_it(stock(), tmp_path)
    folder.config = {"model_type": "NemotronH_Nano_Omni_Reasoning_V3", "llm_config": folder.config}
    folder.rename("^", "language_model.")
    folder.add("vision_model.radio_model.model.blocks.0.norm1.weight", "mlp1.0.weight", "sound_projection.norm.weight")
    assert_native_and_same(loaded(folder.save()), folder.stock)


@pytest.mark.full
def test_a_dense_models_saved_config_wins_beside_its_gguf(tmp_path):
    expected = stock(**DENSE, chunk_size=24)  # which no GGUF holds
    expected.config.save_pretrained(tmp_path)
    assert load_config(families.contents(expected).write(tmp_path / "model.gguf")).chunk_size == 24


@pytest.mark.full
@pytest.mark.parametrize("shape", [(1, -1), (-1,)], ids=["converter", "quantizer"])
def test_the_norm_of_a_single_group(shape, tmp_path):
    contents = families.contents(expected := stock(n_groups=1))
    contents.tensors |= {name: each.reshape(shape) for name, each in contents.tensors.items() if "ssm_norm" in name}
    assert_native_and_same(loaded(contents.write(tmp_path / "model.gguf")), expected)


@pytest.mark.full
def test_an_mtp_block_is_skipped_and_a_missing_head_is_the_embedding(tmp_path):
    expected = stock()
    expected.lm_head.weight = expected.model.embeddings.weight
    contents = families.contents(expected)
    keys, tensors = contents.keys, contents.tensors
    del tensors["output.weight"]
    for layer in (2, 3):  # the block is an attention layer and a MoE layer in one
        tensors |= {f"blk.4.{name[6:]}": data for name, data in tensors.items() if name.startswith(f"blk.{layer}.")}
    tensors["blk.4.nextn.enorm.weight"] = torch.ones(64)
    keys |= {"block_count": 5, "nextn_predict_layers": 1}
    for key in ("attention.head_count_kv", "feed_forward_length"):
        keys[key].append(max(keys[key]))
    assert_native_and_same(loaded(contents.write(tmp_path / "model.gguf")), expected)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.head_count_kv", [4, 0, 2, 0]),
        ("attention.head_count_kv", [0, 0, 3, 0]),
        ("expert_feed_forward_length", [0, 96, 0, 64]),  # as in the Puzzle models
        ("expert_used_count", [0, 2, 0, 3]),
        ("feed_forward_length", [0, 96]),
        ("ssm.time_step_rank", 1),
        ("ssm.inner_size", 190),
    ],
)
def test_keys_that_the_stock_model_cannot_follow_are_named(key, value, tmp_path):
    contents = families.contents(families.stock("nemotron_h"))
    contents.keys[key] = value
    with pytest.raises(KTransformersError, match=f"nemotron_h_moe.{key} is"):
        load_config(contents.write(tmp_path / "model.gguf"))


def test_a_config_with_experts_of_many_sizes_is_refused(tmp_path):
    folder = as_the_maker_has_it(families.stock("nemotron_h"), tmp_path)
    folder.config["block_configs"] = [{"block_type": "mamba"}, {"block_type": "moe", "num_experts_per_tok": 4}]
    with pytest.raises(KTransformersError, match="block_configs"):
        load_config(folder.save())
