"""MiniMax-M3 far past its budget of blocks, from GGUF and as published."""

import pytest
import torch

from ktransformers import KTransformersError, load_config
from tests.families.test_deepseek_v4 import plan, save
from tests.families.test_families import loaded
from tests.runtime.test_model_runner import assert_close, in_pieces
from tests.support import families, tiny
from tests.support.family_cases import minimax_m3_vl_text as minimax_m3

CASE = "minimax_m3_vl_text"
IDS = tiny.ids(150)
REAL_HEADS = {"head_dim": 128, "num_attention_heads": 32, "index_head_dim": 128, "max_position_embeddings": 1024}
REAL_HEADS |= {"index_block_size": 128, "rotary_dim": 64}


def assert_native_and_as_stock(model, stock, ids=IDS):
    expected = tiny.logits(stock, ids)
    assert_close(tiny.logits(model, ids), expected)
    assert_close(in_pieces(model, ids, [3, 1, 1, ids.shape[1] - 12, 1, 1, 5]), expected)
    assert model.model.forward.native_layers == [0, 1, 2]


@pytest.mark.parametrize(
    ("overrides", "length"),
    [
        pytest.param({}, 150, id="tiny"),
        pytest.param({"index_local_blocks": 2, "index_block_size": 24}, 150, id="two local", marks=pytest.mark.full),
        pytest.param({"index_local_blocks": 0}, 150, id="none local", marks=pytest.mark.full),
        pytest.param(REAL_HEADS, 772, id="real heads", marks=pytest.mark.full),
    ],
)
def test_a_long_text(overrides, length, tmp_path):
    stock = tiny.stock(families.config(CASE, **overrides))
    model = loaded(families.contents(stock).write(tmp_path / "model.gguf"))
    assert_native_and_as_stock(model, stock, tiny.ids(length))


@pytest.mark.full
def test_shuffled_indexers_fail_that_comparison(tmp_path):
    path = families.contents(tiny.with_shuffled_indexers(families.stock(CASE))).write(tmp_path / "model.gguf")
    with pytest.raises(AssertionError, match="not close"):
        assert_native_and_as_stock(loaded(path), families.stock(CASE))


@pytest.mark.full
def test_a_file_without_a_list_of_its_indexed_layers(tmp_path):
    contents = families.contents(families.stock(CASE))
    del contents.keys["attention.indexer.types"]
    assert_native_and_as_stock(loaded(contents.write(tmp_path / "model.gguf")), families.stock(CASE))


@pytest.mark.full
def test_gate_and_up_may_differ_in_type(tmp_path):
    contents = families.contents(stock := tiny.stock(families.config(CASE)))
    for name in ("blk.0.ffn_gate.weight", "blk.1.ffn_up_shexp.weight"):
        contents.tensors[name] = contents.tensors[name].copy_(contents.tensors[name].bfloat16()).bfloat16()
    model = loaded(contents.write(tmp_path / "model.gguf"))
    assert [part.type.name for part in model.model.layers[0].mlp.gate_up_proj.weight.matrix.parts] == ["BF16", "F32"]
    assert_native_and_as_stock(model, stock)


def to_mxfp8(tensors):
    """Each 32 weights have a power of two, which is stored as its biased exponent."""
    for name in [name for name in tensors if name.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
        groups = tensors[name].unflatten(1, (-1, 32))
        exponents = (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil()
        codes = (groups / exponents.exp2()).to(torch.float8_e4m3fn)
        groups.copy_(codes.float() * exponents.exp2())
        tensors[name], tensors[f"{name}_scale_inv"] = codes.flatten(1), (exponents[..., 0] + 127).byte()
    return {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]}


@pytest.mark.full
@pytest.mark.parametrize("is_mxfp8", [False, True], ids=["floats", "mxfp8"])
def test_the_published_checkpoint(is_mxfp8, tmp_path):
    stock = tiny.stock(families.config(CASE))
    config, tensors = minimax_m3.makers_config(stock.config), minimax_m3.makers_tensors(stock)
    if is_mxfp8:
        config["quantization_config"] = to_mxfp8(tensors)
    towers = ("vision_tower.vision_model.pre_layrnorm", "multi_modal_projector.linear_1", "patch_merge_mlp.linear_1")
    model = loaded(save(tmp_path, config, tensors | {f"{name}.weight": torch.ones(4) for name in towers}))
    expected = tiny.logits(stock, IDS)
    assert_close(tiny.logits(loaded(tmp_path, "reference"), IDS), expected)
    assert tiny.relative_error(tiny.logits(model, IDS), expected) < 2e-3  # beside FP8, the KV cache is fp16
    assert model.model.forward.native_layers == [0, 1, 2]
    assert model.model.layers[0].mlp.gate_up_proj.weight.matrix.type.name == ("FP8_G32" if is_mxfp8 else "F32")


@pytest.mark.parametrize("word", ["indexed_attention", "minimax_m3_sparse"])
def test_a_config_from_another_version_of_transformers_stays_sparse(word, tmp_path):
    config = families.config(CASE)
    save(tmp_path, config.to_diff_dict() | {"layer_types": ["full_attention", word, word]})
    assert load_config(tmp_path).layer_types == config.layer_types


@pytest.mark.parametrize(
    ("absent", "words"),
    [("indexer", "lacks the indexer's tensors"), ("blk.2.indexer", "lacks the tensor blk.2.indexer")],
)
def test_a_gguf_that_lacks_an_indexer(absent, words, tmp_path, no_reads):
    contents = families.contents(families.stock(CASE))
    contents.keys = {key: value for key, value in contents.keys.items() if absent not in key}
    contents.tensors = {name: data for name, data in contents.tensors.items() if absent not in name}
    with pytest.raises(KTransformersError, match=words):
        plan(contents.write(tmp_path / "model.gguf"))


def test_a_checkpoint_that_lacks_its_indexer(tmp_path, no_reads):
    stock = families.stock(CASE)
    tensors = {name: tensor for name, tensor in minimax_m3.makers_tensors(stock).items() if "index_" not in name}
    with pytest.raises(KTransformersError, match=r"lacks the tensor .*\.indexer\."):
        plan(save(tmp_path, minimax_m3.makers_config(stock.config), tensors))


def test_a_config_that_leaves_out_the_stored_indexers(tmp_path, no_reads):
    config = minimax_m3.makers_config((stock := families.stock(CASE)).config)
    del config["text_config"]["sparse_attention_config"]
    with pytest.raises(KTransformersError, match=r"self_attn\.index_.* has no place"):
        plan(save(tmp_path, config, minimax_m3.makers_tensors(stock)))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("sparse_attention_freq", None),
        ("sparse_disable_index_value", [0, 1, 0]),
        ("sparse_init_block", 1),
        ("sparse_score_type", "lse"),
        ("use_gemma_norm", False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_the_stock_model_cannot_follow(key, value, tmp_path):
    config = minimax_m3.makers_config(families.config(CASE))
    part = config["text_config"]["sparse_attention_config"] if key.startswith("sparse") else config["text_config"]
    part[key] = value
    with pytest.raises(KTransformersError, match=key):
        load_config(save(tmp_path, config))
