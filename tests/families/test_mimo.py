"""MiMo-V2 as its maker publishes it: attention in FP8 shards, and V2.5-Pro's equal KV heads."""

import json

import gguf
import pytest
import torch

from ktransformers import KTransformersError, load_config, optimize_and_load_gguf
from tests.families.test_families import fused_qkv, loaded
from tests.families.test_makers_checkpoints import Folder
from tests.support import families, llama_cpp, tiny

SHARDS, HEADS, KEY_WIDTH, VALUE_WIDTH, HIDDEN = 4, 16, 192, 128, 256
BLOCK = 128
SLIDES = [1, 0, 1]


def stock_model(sliding_kv_heads):
    """With the real heads' widths. If the sliding layers are to store only half of theirs, each comes twice."""
    sizes = {"hidden_size": HIDDEN, "num_attention_heads": HEADS, "num_key_value_heads": SHARDS}
    stock = tiny.stock(families.config("mimo_v2_flash", head_dim=KEY_WIDTH, v_head_dim=VALUE_WIDTH, **sizes))
    for layer in stock.model.layers[::2] if sliding_kv_heads == SHARDS else ():
        for linear in (layer.self_attn.k_proj, layer.self_attn.v_proj):
            pairs = linear.weight.data.view(SHARDS, 2, -1)
            pairs[:, 1] = pairs[:, 0]
    return stock


def stored_heads(stock, layer, sliding_kv_heads):
    """Views of the queries, keys and values, each as [shard, head, row, column]."""
    attention, step = stock.model.layers[layer].self_attn, 2 if SLIDES[layer] and sliding_kv_heads == SHARDS else 1
    queries = attention.q_proj.weight.data.view(SHARDS, -1, KEY_WIDTH, HIDDEN)
    keys = attention.k_proj.weight.data.view(SHARDS, -1, KEY_WIDTH, HIDDEN)
    return queries, keys[:, ::step], attention.v_proj.weight.data.view(SHARDS, -1, VALUE_WIDTH, HIDDEN)[:, ::step]


def in_fp8(shard):
    """Codes, scales and their product. Neighbouring blocks' scales differ widely, so a wrong one shows."""
    scales = torch.rand(-(-len(shard) // BLOCK), HIDDEN // BLOCK) * 0.02 + 0.001
    spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: len(shard)]
    codes = (shard / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def published(path, layout, sliding_kv_heads=2 * SHARDS):
    """The stock model gets the values that the checkpoint holds."""
    folder = Folder(stock_model(sliding_kv_heads), path)
    for layer in range(len(SLIDES)):
        stem, heads = f"model.layers.{layer}.self_attn.", stored_heads(folder.stock, layer, sliding_kv_heads)
        rows = [each[0].shape[:2].numel() for each in heads]
        shards = torch.cat([each.flatten(1, 2) for each in heads], dim=1)
        for kind in "qkv":
            del folder.tensors[f"{stem}{kind}_proj.weight"]
        if "FP8" not in layout:
            whole = shards.flatten(0, 1) if layout == "shards" else torch.cat([each.flatten(0, 2) for each in heads])
            folder.tensors[f"{stem}qkv_proj.weight"] = whole
            continue
        codes, scales, values = (torch.stack(each) for each in zip(*map(in_fp8, shards), strict=True))
        attention = folder.stock.model.layers[layer].self_attn
        for kind, part, like in zip("qkv", values.split(rows, dim=1), heads, strict=True):
            weight = getattr(attention, f"{kind}_proj").weight.data
            weight.view(*like.shape[:2], -1, *like.shape[2:]).copy_(part.reshape(like.shape).unsqueeze(2))
        parts = {"qkv": (codes, scales)}
        if layout == "FP8 apart":
            starts = [-(-sum(rows[:count]) // BLOCK) for count in (1, 2)]
            parts = dict(
                zip("qkv", zip(codes.split(rows, 1), scales.tensor_split(starts, 1), strict=True), strict=True)
            )
        for kind, (part, grid) in parts.items():
            folder.tensors[f"{stem}{kind}_proj.weight"] = part.flatten(0, 1).contiguous()
            folder.tensors[f"{stem}{kind}_proj.weight_scale_inv"] = grid.flatten(0, 1).contiguous()

    for key in ("layer_types", "mlp_layer_types"):
        del folder.config[key]
    folder.config |= {
        "model_type": "mimo_v2",
        "architectures": ["MiMoV2ForCausalLM"],
        "hybrid_layer_pattern": SLIDES,
        "moe_layer_freq": [0, 0, 1],
        "layernorm_epsilon": folder.config.pop("rms_norm_eps"),
        "rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5},
        "rope_scaling": {"rope_type": "default", "type": "default"},
        "swa_rope_theta": 20.0,
        "swa_num_attention_heads": HEADS,
        "swa_num_key_value_heads": sliding_kv_heads,
        "swa_head_dim": KEY_WIDTH,
        "swa_v_head_dim": VALUE_WIDTH,
        "n_shared_experts": None,
        "topk_method": "noaux_tc",
        "vision_config": {"depth": 2},
    }
    if "FP8" in layout:
        folder.config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    return folder


def declare_shards(folder, count):
    index = {"metadata": {"tp_size": count}, "weight_map": dict.fromkeys(folder.tensors, "model.safetensors")}
    (folder.path / "model.safetensors.index.json").write_text(json.dumps(index))


def load_folder(folder, rules=None):
    return optimize_and_load_gguf(tiny.empty(load_config(folder.save())), rules, folder.path, threads=1)


@pytest.mark.parametrize(
    ("layout", "sliding_kv_heads"),
    [
        pytest.param("FP8 apart", 8, id="V2-Flash", marks=pytest.mark.full),
        pytest.param("FP8 fused", 8, id="V2.5", marks=pytest.mark.full),
        pytest.param("FP8 fused", 4, id="V2.5-Pro"),
        pytest.param("shards", 8, marks=pytest.mark.full),
        pytest.param("whole", 4, marks=pytest.mark.full),
    ],
)
def test_the_makers_checkpoints(layout, sliding_kv_heads, tmp_path):
    folder = published(tmp_path, layout, sliding_kv_heads)
    folder.tensors |= {n.replace("model.layers.1", "model.mtp.layers.0"): t.clone() for n, t in folder.tensors.items()}
    folder.add("visual.merger.mlp.0.weight", "audio_encoder.projection.mlp.0.weight", "speech_embeddings.0.weight")
    if layout == "shards":
        declare_shards(folder, SHARDS)
    model = load_folder(folder)
    for ours, theirs in zip(model.model.layers, folder.stock.model.layers, strict=True):
        for name in ("q_proj", "k_proj", "v_proj"):
            weight = getattr(ours.self_attn, name).weight
            assert weight.matrix.type.is_float == ("FP8" not in layout)
            torch.testing.assert_close(weight + 0, getattr(theirs.self_attn, name).weight.data, rtol=1e-6, atol=0)
    assert tiny.relative_error(tiny.logits(model), tiny.logits(folder.stock)) < (0.03 if "FP8" in layout else 1e-4)
    assert model.model.forward.native_layers == [0, 1, 2]


@pytest.mark.full
@llama_cpp.needs_source
@pytest.mark.parametrize("sliding_kv_heads", [8, 4], ids=["V2.5", "V2.5-Pro"])
def test_llama_cpps_converter_reads_the_same_shards(sliding_kv_heads, tmp_path):
    folder = published(tmp_path / "model", "FP8 fused", sliding_kv_heads)
    tiny.tokenizer().save_pretrained(folder.save())
    llama_cpp.convert([folder.path])
    assert "blk.0.attn_qkv.weight" in {tensor.name for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    tiny.assert_same_logits(loaded(tmp_path / "model.gguf"), folder.stock)


@pytest.mark.full
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_gguf_with_as_many_kv_heads_in_all_layers(is_fused, tmp_path):
    stock = stock_model(SHARDS)
    contents = families.contents(stock)
    contents.keys["attention.head_count_kv"] = [SHARDS] * len(SLIDES)
    for layer in range(len(SLIDES)):
        for kind, heads in zip("qkv", stored_heads(stock, layer, SHARDS), strict=True):
            contents.tensors[f"blk.{layer}.attn_{kind}.weight"] = heads.flatten(0, 2)
    if is_fused:
        fused_qkv(contents, stock)
    tiny.assert_same_logits(loaded(contents.write(tmp_path / "model.gguf")), stock)


@pytest.mark.full
@pytest.mark.parametrize(
    ("shards", "words"),
    [(2, "should have 17 rows for each of 2 shards, and not 36"), (3, "from 3 equal shards"), ("4", "tp_size is '4'")],
)
def test_shards_that_do_not_fit_are_named(shards, words, tmp_path):
    folder = published(tmp_path, "FP8 fused", SHARDS)
    declare_shards(folder, shards)
    with pytest.raises(KTransformersError, match=words):
        load_folder(folder)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("add_full_attention_sink_bias", True),
        ("n_shared_experts", 1),
        ("scoring_func", "softmax"),
        ("swa_head_dim", 64),
        ("swa_num_key_value_heads", 16),
    ],
)
def test_a_config_that_the_stock_model_cannot_follow(key, value, tmp_path):
    config = {"model_type": "mimo_v2", "head_dim": 192, "num_attention_heads": 64, "num_key_value_heads": 4}
    (tmp_path / "config.json").write_text(json.dumps(config | {key: value}))
    with pytest.raises(KTransformersError, match=f"{key} is {value!r}, which the model in transformers cannot"):
        load_config(tmp_path)
