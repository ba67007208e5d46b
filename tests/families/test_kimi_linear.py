"""What is special to Kimi-Linear: its files' layouts, its maker's checkpoints, and two modules called `self_attn`."""

import pytest
import torch

from ktransformers import KTransformersError, load_config, optimize_and_load_gguf
from ktransformers.compat import CACHE_KEYWORD
from ktransformers.operators.attention import KDeepseekV2Attention
from tests.families.test_families import flat_halves, fuse, fused_experts, loaded, stems, written
from tests.families.test_gguf_config import edited, refusal
from tests.families.test_makers_checkpoints import Folder
from tests.runtime.test_model_runner import assert_close, in_pieces
from tests.support import families, llama_cpp, tiny

__all__ = ["edited"]

CASE = "kimi_linear"


def kv_b_alone(contents, model):
    """As in the first files, where MLA was cached as plain attention."""
    del contents.tensors["blk.1.attn_k_b.weight"], contents.tensors["blk.1.attn_v_b.weight"]
    contents.tensors["blk.1.attn_kv_b.weight"] = model.model.layers[1].self_attn.kv_b_proj.weight.data
    contents.keys["attention.head_count_kv"][1] = model.config.num_attention_heads
    contents.keys["attention.key_length"] = model.config.qk_head_dim
    contents.keys["attention.value_length"] = model.config.v_head_dim


def fused_qkv(contents, model):
    """Only in KDA's layers. MLA has an `attn_q` too."""
    queries = contents.tensors.pop("blk.1.attn_q.weight")
    fuse(contents, "attn_qkv.weight", [f"attn_{letter}.weight" for letter in "qkv"])
    contents.tensors["blk.1.attn_q.weight"] = queries


def as_the_quantizer_writes(contents, model):
    for block in stems(contents, "ssm_a"):
        contents.tensors[f"{block}ssm_a"] = contents.tensors[f"{block}ssm_a"][0, 0]
    contents.tensors |= {name: tensor[0] for name, tensor in contents.tensors.items() if "conv1d" in name}


def unused_keys(contents, model):
    """The maker's config has a `head_dim` and a `rope_theta` that no layer reads."""
    contents.keys |= {"attention.value_length": 72, "rope.freq_base": 1e4}


LAYOUTS = [fused_qkv, as_the_quantizer_writes, unused_keys]  # that llama.cpp runs too


@pytest.mark.full
@pytest.mark.parametrize("layout", [*LAYOUTS, kv_b_alone, flat_halves, fused_experts])
def test_other_layouts(layout, tmp_path):
    tiny.assert_same_logits(loaded(written(CASE, layout, tmp_path)), families.stock(CASE))


@pytest.mark.full
@pytest.mark.parametrize("layout", LAYOUTS)
def test_llama_cpp_reads_those_layouts_alike(layout, tmp_path):
    assert_close(llama_cpp.logits(written(CASE, layout, tmp_path), tiny.ids()), tiny.logits(families.stock(CASE)))


@pytest.mark.full
@pytest.mark.parametrize(
    "overrides",
    [
        {"linear_num_heads": 3, "linear_head_dim": 48, "moe_renormalize": False},
        {"q_lora_rank": 32, "attention_bias": True, "linear_num_heads": 1},
        {"layer_types": ["full_attention"] * 3},
        {"layer_types": ["full_attention", "linear_attention", "full_attention"], "mlp_layer_types": ["sparse"] * 3},
    ],
    ids=lambda overrides: " ".join(overrides),
)
def test_other_shapes_than_the_released_models(overrides, tmp_path):
    stock, ids = tiny.stock(families.config(CASE, **overrides)), tiny.ids(80)
    model = loaded(families.contents(stock).write(tmp_path / "model.gguf"))
    assert_close(in_pieces(model, ids, [70, 1, 1, 8]), tiny.logits(stock, ids))
    assert model.base_model.forward.native_layers == [0, 1, 2]


@pytest.mark.usefixtures("no_reads")
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"attention.head_count_kv": [0, 1]}, "head_count_kv is [0, 1], and must be at least 3 whole numbers"),
        ({"expert_group_count": None}, "expert_group_count is missing, and must be given where several groups"),
        ({"expert_gating_func": 1}, "expert_gating_func is 1, which the model in transformers cannot express"),
        ({"kda.gate_lower_bound": -5.0}, "gate_lower_bound is -5.0, which the model in transformers cannot express"),
        ({"kda.head_dim": None}, "lacks the required metadata key kimi-linear.kda.head_dim"),
        ({"output.weight": None}, "lacks the tensor output.weight"),
        ({"blk.2.ssm_conv1d_k.weight": None}, "lacks the tensor blk.2.ssm_conv1d_k.weight"),
        ({"blk.0.ssm_conv1d_v.weight": torch.ones(3, 1, 128)}, "ssm_conv1d_v.weight gives the shape [3, 1, 128]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_refused(changes, words, edited):
    assert words in refusal(edited(CASE, changes))


def test_a_config_json_supplies_the_groups_that_a_file_lacks(edited):
    path = edited(CASE, {"expert_group_count": None})
    families.config(CASE).save_pretrained(path.parent)
    tiny.assert_same_logits(loaded(path), families.stock(CASE))


@pytest.fixture
def makers(tmp_path):
    """With the keys and tensor names of Kimi-Linear-48B-A3B."""
    folder = Folder(families.stock(CASE), tmp_path)
    config = folder.config
    del config["layer_types"], config["mlp_layer_types"], config["qk_head_dim"]
    config["linear_attn_config"] = {
        "kda_layers": [1, 3],
        "full_attn_layers": [2],
        "num_heads": config.pop("linear_num_heads"),
        "head_dim": config.pop("linear_head_dim"),
        "short_conv_kernel_size": config.pop("linear_conv_kernel_dim"),
    }
    config |= {"first_k_dense_replace": 2, "moe_layer_freq": 1, "moe_router_activation_func": "sigmoid"}
    config |= {"head_dim": 72, "mla_use_nope": True, "rope_scaling": None, "rope_theta": 1e4, "use_grouped_topk": True}
    config |= {"num_nextn_predict_layers": 0, "auto_map": {"AutoConfig": "configuration_kimi.KimiLinearConfig"}}
    folder.rename(r"(layers\.[01])\.block_sparse_moe", r"\1.mlp")
    return folder


def test_the_makers_checkpoint(makers):
    names = ["0.self_attn.A_log", "0.self_attn.f_a_proj.weight", "0.self_attn.k_conv1d.weight", "0.mlp.up_proj.weight"]
    names += ["2.block_sparse_moe.experts.0.w1.weight", "2.block_sparse_moe.gate.e_score_correction_bias"]
    assert {f"model.layers.{name}" for name in names} < set(makers.tensors)
    makers.check()


@pytest.mark.parametrize(
    ("key", "value"),
    [("mla_use_nope", False), ("moe_router_activation_func", "softmax"), ("gate_lower_bound", -5.0)],
)
def test_a_key_that_transformers_would_overlook_is_refused(key, value, makers):
    (makers.config if key in makers.config else makers.config["linear_attn_config"])[key] = value
    with pytest.raises(KTransformersError, match=f"{key} is {value!r}, which the model in transformers cannot express"):
        load_config(makers.save())


@torch.no_grad()
def test_as_modules_only_mla_gets_the_attention_operator(makers):
    stock, ids = makers.stock, tiny.ids(30, batch=2)
    model = optimize_and_load_gguf(tiny.empty(stock.config), gguf_path=makers.save(), fuse=False, threads=1)
    assert [isinstance(layer.self_attn, KDeepseekV2Attention) for layer in model.model.layers] == [False, True, False]
    assert_close(in_pieces(model, ids, [13, 1, 1, 12, 1, 2]), tiny.logits(stock, ids))
    ours, theirs = (each(ids, use_cache=True)[CACHE_KEYWORD].layers[1] for each in (model, stock))
    assert_close((ours.keys, ours.values), (theirs.keys, theirs.values))

    options = {"attention_mask": (torch.arange(30) >= torch.tensor([[0], [9]])).long(), "max_new_tokens": 6}
    assert torch.equal(model.generate(ids, **options), stock.generate(ids, **options))
