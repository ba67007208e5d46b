"""DeepSeek-V4 past its window, budget and both compression sizes, from each converter's GGUF and as published."""

import copy
import json
import re

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ktransformers import KTransformersError, load_config, optimize_and_load_gguf
from ktransformers.optimize.optimize import plan_model
from ktransformers.optimize.options import Options
from tests.families.test_families import loaded
from tests.runtime.test_model_runner import assert_close, in_pieces
from tests.support import families, llama_cpp, tiny
from tests.support.family_cases import deepseek_v4

IDS = tiny.ids(270)  # two entries of 128 tokens
PIECES = [3, 1, 121, 1, 1, 1, 1, 135, 1, 5]  # which end before, at and after the ends of entries
_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
PRO = {"layer_types": [_HEAVY, _HEAVY, _SPARSE], "mlp_layer_types": ["hash_moe", "hash_moe", "moe"], "o_groups": 4}
REAL_HEADS = {"head_dim": 512, "qk_rope_head_dim": 64, "num_attention_heads": 16, "sliding_window": 128}
REAL_HEADS |= {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 40, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6}


def stock_with(**overrides):
    return tiny.stock(families.config("deepseek_v4", **overrides))


def assert_native_and_as_stock(model, stock):
    expected = tiny.logits(stock, IDS)
    assert_close(tiny.logits(model, IDS), expected)
    assert_close(in_pieces(model, IDS, PIECES), expected)
    assert model.model.forward.native_layers == [0, 1, 2]


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param({}, id="flash"),
        pytest.param(PRO, id="pro", marks=pytest.mark.full),
        pytest.param(REAL_HEADS, id="real heads", marks=pytest.mark.full),
        pytest.param({"hc_mult": 3}, id="three streams", marks=pytest.mark.full),
    ],
)
def test_a_long_text(overrides, tmp_path):
    stock = stock_with(**overrides)
    assert_native_and_as_stock(loaded(families.contents(stock).write(tmp_path / "model.gguf")), stock)


@pytest.mark.full
@pytest.mark.parametrize("name", ["blk.1.indexer.proj", "blk.1.indexer_compressor_kv", "blk.2.attn_compressor_kv"])
def test_shuffled_weights_fail_that_comparison(name, tmp_path):
    contents = families.contents(stock := families.stock("deepseek_v4"))
    contents.tensors[f"{name}.weight"] = contents.tensors[f"{name}.weight"].roll(1, 0)
    with pytest.raises(AssertionError, match="not close"):
        assert_native_and_as_stock(loaded(contents.write(tmp_path / "model.gguf")), stock)


@pytest.mark.full
def test_a_token_may_name_one_expert_twice(tmp_path):
    """As it does in files from which experts have been pruned."""
    stock = stock_with()
    stock.model.layers[0].mlp.gate.tid2eid.random_(2)
    assert_native_and_as_stock(loaded(families.contents(stock).write(tmp_path / "model.gguf")), stock)


@pytest.mark.full
def test_llama_cpp_agrees_on_a_long_text(tmp_path):
    path = families.contents(families.stock("deepseek_v4")).write(tmp_path / "model.gguf")
    assert_close(tiny.logits(loaded(path), IDS), llama_cpp.logits(path, IDS))


def rename(contents, names):
    for pattern, replacement in names.items():
        contents.tensors = {re.sub(pattern, replacement, name): data for name, data in contents.tensors.items()}


def for_ds4(contents):
    """It has the key for an MTP layer, but neither counts nor stores one."""
    contents.keys["nextn_predict_layers"] = 1
    contents.keys["attention.compress_ratios"].append(0)
    del contents.keys["swiglu_clamp_shexp"], contents.keys["embedding_length_out"], contents.keys["rope.scaling.type"]


def before_llama_cpp(contents):
    """The names and the few keys that ik_llama.cpp still reads."""
    rename(contents, {"output_hc": "hc_head", r"attn_kv\.": "attn_kv_latent.", "attn_compressor": "attn_compress"})
    rename(
        contents, {"indexer_compressor": "indexer.compress", r"b\.bias": "b.weight", r"(hc_head_\w+)\.weight": r"\1"}
    )
    contents.keys["rope.freq_base_swa"] = contents.keys.pop("attention.compress_rope_freq_base")
    for key in ("output_group_count", "output_lora_rank", "compress_ratios"):
        del contents.keys[f"attention.{key}"]
    del contents.keys["hash_layer_count"], contents.keys["hyper_connection.count"]


def a_matrix_for_each_group(contents):
    contents.tensors |= {name: data.unflatten(0, (2, -1)) for name, data in contents.tensors.items() if "put_a" in name}


def with_a_bias_for_images(contents):
    contents.tensors |= {f"blk.{layer}.exp_probs_b_vl.bias": torch.randn(8) for layer in range(3)}


@pytest.mark.full
@pytest.mark.parametrize("layout", [for_ds4, before_llama_cpp, a_matrix_for_each_group, with_a_bias_for_images])
def test_other_converters_files(layout, tmp_path):
    layout(contents := families.contents(stock := families.stock("deepseek_v4")))
    assert_native_and_as_stock(loaded(contents.write(tmp_path / "model.gguf")), stock)


@pytest.mark.full
def test_quantized_connections_and_groups(tmp_path):
    """llama.cpp's quantizer takes every matrix. The stock model gets the values that the blocks stand for."""
    contents, kind = families.contents(stock := stock_with()), gguf.GGMLQuantizationType.Q8_0
    a_matrix_for_each_group(contents)
    for name in [name for name in contents.tensors if re.search("_fn|output_a|_ape", name)]:
        blocks = gguf.quantize(contents.tensors[name].numpy(), kind)
        contents.tensors[name].copy_(torch.from_numpy(gguf.dequantize(blocks, kind)))
        contents.tensors[name] = kind.name, blocks
    path, expected = contents.write(tmp_path / "model.gguf"), tiny.logits(stock, IDS)
    assert_close(tiny.logits(loaded(path, "reference"), IDS), expected)
    model = loaded(path)
    assert tiny.relative_error(tiny.logits(model, IDS), expected) < 0.03  # the kernels round their inputs
    weight = model.model.layers[0].self_attn.o_a_proj.weight
    assert (weight.matrix.type.name, weight.matrix.count) == ("Q8_0", 2)
    assert torch.equal(weight + 0, stock.model.layers[0].self_attn.o_a_proj.weight)


def to_fp8(tensors, pattern):
    """In blocks of 128 by 128, with powers of two for scales."""
    for name in [name for name in tensors if re.search(pattern, name)]:
        weight = tensors[name]
        scales = (torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448).log2().ceil().exp2()
        spread = torch.kron(scales, torch.ones(128, 128))[: weight.shape[0], : weight.shape[1]]
        tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
        tensors[name.removesuffix("weight") + "scale"] = scales.to(torch.float8_e8m0fnu)
        weight.copy_(tensors[name].float() * spread)


def save(folder, config, tensors=None):
    (folder / "config.json").write_text(json.dumps(config))
    if tensors:
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("overrides", "experts"),
    [
        pytest.param({}, "fp4", id="flash"),
        pytest.param(PRO, "fp4", id="pro", marks=pytest.mark.full),
        pytest.param({}, "fp8", id="base", marks=pytest.mark.full),
    ],
)
def test_the_published_checkpoint(overrides, experts, tmp_path):
    stock = stock_with(o_lora_rank=128, **overrides)
    tensors = deepseek_v4.makers_tensors(stock.state_dict())
    if experts == "fp4":
        deepseek_v4.to_mxfp4(tensors)
    to_fp8(tensors, r"(attn\.w|indexer\.wq|shared_experts\.w)" + (r"|\.experts\." if experts == "fp8" else ""))
    tensors |= {name: torch.ones(8) for name in ("mtp.0.markov.weight", "layers.0.ffn.gate.bias", "aligner.w1.weight")}
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    extras = {"expert_dtype": experts, "quantization_config": quantization}
    save(tmp_path, deepseek_v4.makers_config(stock.config) | extras, tensors)

    expected = tiny.logits(stock, IDS)
    assert_close(tiny.logits(loaded(tmp_path, "reference"), IDS), expected)
    model = loaded(tmp_path, speculation="off")
    assert tiny.relative_error(tiny.logits(model, IDS), expected) < 0.03
    assert model.model.forward.native_layers == [0, 1, 2]
    assert model.model.layers[0].self_attn.o_a_proj.weight.matrix.type.name.startswith("FP8")


@pytest.mark.full
def test_a_model_in_memory():
    stock = families.stock("deepseek_v4")
    assert_native_and_as_stock(optimize_and_load_gguf(copy.deepcopy(stock), threads=1), stock)


def plan(path):
    return plan_model(tiny.empty(load_config(path)), None, path, Options())


@pytest.mark.parametrize(
    ("absent", "words"),
    [
        ("indexer", "blk.1.indexer"),
        ("blk.2.attn_compressor", "blk.2.attn_compressor"),
        ("tid2eid", "blk.0.ffn_gate_tid2eid"),
        ("output_hc", "output_hc_fn"),
    ],
)
def test_a_gguf_that_lacks_tensors(absent, words, tmp_path, no_reads):
    contents = families.contents(families.stock("deepseek_v4"))
    contents.tensors = {name: data for name, data in contents.tensors.items() if absent not in name}
    with pytest.raises(KTransformersError, match=f"lacks the tensor {words}"):
        plan(contents.write(tmp_path / "model.gguf"))


def test_a_checkpoint_that_lacks_its_indexer(tmp_path, no_reads):
    stock = families.stock("deepseek_v4")
    tensors = {
        name: each for name, each in deepseek_v4.makers_tensors(stock.state_dict()).items() if "index" not in name
    }
    with pytest.raises(KTransformersError, match=r"lacks the tensor .*\.indexer\."):
        plan(save(tmp_path, deepseek_v4.makers_config(stock.config), tensors))


def test_ratios_are_not_guessed_from_a_file_that_lacks_a_compressor(tmp_path):
    before_llama_cpp(contents := families.contents(families.stock("deepseek_v4")))
    contents.tensors = {name: data for name, data in contents.tensors.items() if "blk.2.attn_compress" not in name}
    with pytest.raises(KTransformersError, match=r"compress_ratios is missing.* lack attn_compressor_ape"):
        load_config(contents.write(tmp_path / "model.gguf"))


def test_ratios_that_leave_out_a_stored_compressor(tmp_path, no_reads):
    contents = families.contents(families.stock("deepseek_v4"))
    contents.keys["attention.compress_ratios"] = [0, 4, 0]
    with pytest.raises(KTransformersError, match=r"blk\.2\.attn_compressor.* has no place"):
        plan(contents.write(tmp_path / "model.gguf"))


def test_a_config_that_leaves_out_a_stored_compressor(tmp_path, no_reads):
    stock = families.stock("deepseek_v4")
    config = deepseek_v4.makers_config(stock.config) | {"compress_ratios": [0, 4, 0]}
    with pytest.raises(KTransformersError, match=r"layers\.2\.attn\.compressor.* has no place"):
        plan(save(tmp_path, config, deepseek_v4.makers_tensors(stock.state_dict())))


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("attention.compress_ratios", [0, 2, 1], "0, 4 or 128 for each layer"),
        ("attention.compress_ratios", [0, 4], "at least 3"),
        ("attention.compress_ratios", 4, "0, 4 or 128 for each layer"),
        ("attention.head_count_kv", 2, "cannot express"),
        ("attention.output_group_count", 5, "a divisor"),
        ("expert_gating_func", 1, "must be one of 0, 2, 4"),
        ("hyper_connection.count", 1 << 24, "from 0 to 64"),
        ("hyper_connection.sinkhorn_iterations", 1 << 24, "from 0 to 1,000"),
        ("attention.indexer.top_k", 1 << 24, "from 1 to 1,048,576"),
        ("expert_shared_count", 2, "cannot express"),
        ("expert_weights_norm", False, "cannot express"),
        ("rope.dimension_count", 128, "at most as wide as a head"),
        ("swiglu_clamp_exp", [1.2, 1.2, 5.0], "cannot express"),
        ("swiglu_clamp_shexp", [5.0] * 3, "cannot express"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_the_stock_model_cannot_follow(key, value, words, tmp_path):
    contents = families.contents(families.stock("deepseek_v4"))
    contents.keys[key] = value
    with pytest.raises(KTransformersError, match=f"{key} .*{words}"):
        load_config(contents.write(tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("compress_ratios", [0, 2, 1], "0, 4 or 128"),
        ("compress_ratios", [0, 4], "for each layer"),
        ("engram_layer_ids", [1], "DeepSeek-V4.1"),
        ("norm_topk_prob", False, "cannot express"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_the_stock_model_cannot_follow(key, value, words, tmp_path):
    with pytest.raises(KTransformersError, match=f"{key} .*{words}"):
        load_config(save(tmp_path, deepseek_v4.makers_config(families.config("deepseek_v4")) | {key: value}))


@pytest.mark.parametrize(
    ("table", "words"),
    [(("I32", np.full((tiny.VOCABULARY, 3), 8, np.int32)), "names expert 8"), (torch.ones(tiny.VOCABULARY, 3), "F32")],
    ids=["outside", "floats"],
)
def test_a_bad_table_of_experts(table, words, tmp_path):
    contents = families.contents(families.stock("deepseek_v4"))
    contents.tensors["blk.0.ffn_gate_tid2eid.weight"] = table
    with pytest.raises(KTransformersError, match=f"ffn_gate_tid2eid.weight .*{words}"):
        loaded(contents.write(tmp_path / "model.gguf"))
