"""What is special to the families with a lightning indexer: DeepSeek-V3.2, GLM-5 and GLM-5.3-Flash."""

import re

import pytest

from ktransformers import KTransformersError, load_config
from ktransformers.errors import KTransformersWarning
from tests.families.test_families import flat_halves, fused_experts, kv_b_alone, loaded, written
from tests.families.test_gguf_config import edited, refusal
from tests.families.test_makers_checkpoints import Folder
from tests.runtime.test_model_runner import assert_close, in_pieces
from tests.support import families, llama_cpp, tiny
from tests.support.quantizers import BlockFp8

__all__ = ["edited"]

V32, GLM, FLASH = CASES = "deepseek_v32", "glm_moe_dsa", "glm5_next_text"
TYPES = "attention.indexer.types"


def all_native(model):
    return model.base_model.forward.native_layers == list(range(model.config.num_hidden_layers))


@pytest.mark.full(but=[GLM])
@pytest.mark.parametrize("case", CASES)
def test_a_file_with_shuffled_indexers_selects_otherwise_once_past_the_budget(case, tmp_path):
    stock = families.stock(case)
    model = loaded(families.contents(tiny.with_shuffled_indexers(stock)).write(tmp_path / "model.gguf"))
    errors, budget = tiny.relative_errors(tiny.logits(model), tiny.logits(stock))[0], stock.config.index_topk
    assert all_native(model)
    assert errors[:budget].max() < 1e-4
    assert errors[budget:].median() > 0.01


@pytest.mark.full
@pytest.mark.parametrize(
    ("case", "heads"),
    [
        (V32, {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "index_n_heads": 64}),
        (GLM, {"qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256, "index_n_heads": 32}),
        (FLASH, {"qk_nope_head_dim": 256, "v_head_dim": 256, "index_n_heads": 32, "index_kpool": 4}),
    ],
    ids=CASES,
)
def test_the_released_widths_and_budget(case, heads, tmp_path):
    sizes = {"kv_lora_rank": 512, "index_head_dim": 128, "index_topk": 2048, "max_position_embeddings": 4096}
    sizes |= {"num_hidden_layers": 1, "mlp_layer_types": ["dense"]}
    sizes |= {GLM: {"indexer_types": ["full"]}, FLASH: {"layer_types": ["full_attention"]}}.get(case, {})
    stock, ids = tiny.stock(families.config(case, **sizes, **heads)), tiny.ids(2304)
    model = loaded(families.contents(stock).write(tmp_path / "model.gguf"))
    assert_close(in_pieces(model, ids, [2046, *[1] * 8, 250]), in_pieces(stock, ids, 256))
    assert all_native(model)


@pytest.mark.full
@pytest.mark.parametrize("case", [V32, GLM])
@pytest.mark.parametrize("layout", [flat_halves, fused_experts, kv_b_alone])
def test_other_converters_layouts(case, layout, tmp_path):
    tiny.assert_same_logits(loaded(written(case, layout, tmp_path)), families.stock(case))


def glm_5_2(context):
    """With that model's schedule, of which seven layers show a whole period."""
    kinds = ["full"] * 3 + ["shared"] * 3 + ["full"]
    layers = {"num_hidden_layers": 7, "indexer_types": kinds, "mlp_layer_types": ["dense"] * 7}
    stock = tiny.stock(families.config(GLM, max_position_embeddings=context, **layers))
    return stock, families.contents(stock)


def copy_indexers_into_shared_layers(contents):
    own = {name: tensor for name, tensor in contents.tensors.items() if name.startswith("blk.2.indexer")}
    contents.tensors |= {name.replace("2", str(layer), 1): own[name] for name in own for layer in (3, 4, 5)}


@pytest.mark.full
def test_copies_of_an_indexer_in_shared_layers_are_skipped(tmp_path):
    stock, contents = glm_5_2(256)
    copy_indexers_into_shared_layers(contents)
    tiny.assert_same_logits(loaded(contents.write(tmp_path / "model.gguf")), stock)


@pytest.mark.full
def test_without_the_key_the_tensors_show_glm_5_2(tmp_path):
    stock, contents = glm_5_2(256)
    del contents.keys[TYPES]
    tiny.assert_same_logits(loaded(contents.write(tmp_path / "model.gguf")), stock)


@pytest.mark.full
def test_with_copies_and_without_the_key_the_context_length_does_as_in_llama_cpp(tmp_path):
    stock, contents = glm_5_2(1 << 20)
    copy_indexers_into_shared_layers(contents)
    del contents.keys[TYPES]
    with pytest.warns(KTransformersWarning, match="Its context length is that of GLM-5.2"):
        model = loaded(path := contents.write(tmp_path / "model.gguf"))
    tiny.assert_same_logits(model, stock)
    assert_close(llama_cpp.logits(path, tiny.ids()), tiny.logits(stock))

    contents.keys["context_length"] = 202752  # GLM-5's and 5.1's
    assert load_config(contents.write(path)).indexer_types == ["full"] * 7


_NO_INDEXERS = {
    f"blk.{layer}.indexer.{name}": None
    for layer in range(3)
    for name in ("attn_k.weight", "attn_q_b.weight", "proj.weight", "k_norm.weight", "k_norm.bias")
}


@pytest.mark.usefixtures("no_reads")
@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        (V32, _NO_INDEXERS, "lacks the tensors of its indexer"),
        (V32, {"blk.1.indexer.k_norm.bias": None}, "lacks the tensor blk.1.indexer.k_norm.bias"),
        (V32, {"attention.indexer.top_k": None}, "lacks the required metadata key deepseek32.attention.indexer.top_k"),
        (V32, {"attention.indexer.top_k": 0}, "indexer.top_k is 0, and must be a whole number from 1"),
        (V32, {"attention.indexer.key_length": 8}, "key_length is 8, and must be at least the 16 columns that RoPE"),
        (V32, {"attention.indexer.head_count": 8}, "indexer.attn_q_b.weight gives the shape [1536, 32]"),
        (V32, {"expert_gating_func": 1}, "expert_gating_func is 1, which the model in transformers cannot express"),
        (GLM, {TYPES: [False, True, True]}, "must be true for the first layer"),
        (GLM, {TYPES: [True, False]}, "must be at least 3 whole numbers"),
        (GLM, {TYPES: "FSF"}, "indexer.types is 'FSF', and must be true or false"),
        (GLM, {TYPES: [True] * 3}, "lacks the tensor blk.1.indexer.attn_q_b.weight"),
        (GLM, {TYPES: None}, "lacks the tensor blk.1.indexer.attn_q_b.weight"),
        (FLASH, {"blk.1.indexer_compressor_gate.weight": None}, "lacks the tensor blk.1.indexer_compressor_gate"),
        (FLASH, {"attention.indexer.top_k": 10}, "top_k is 10, and must be a multiple of the 3 tokens of a pool"),
        (FLASH, {"attention.indexer.kpool": 9}, "indexer_compressor_ape.weight gives the shape [3, 64]"),
        (FLASH, {TYPES: [True, False, True]}, "indexer.types is [True, False, True], which the model in transformers"),
        (FLASH, {"rope.dimension_count": 16}, "dimension_count is 16, which the model in transformers cannot"),
        (FLASH, {"attention.layer_norm_epsilon": 0.5}, "layer_norm_epsilon is 0.5, which the model in transformers"),
        (FLASH, {"swiglu_clamp_shexp": [2.0] * 3}, "swiglu_clamp_shexp is [2.0, 2.0, 2.0], which the model in"),
        (FLASH, {"swiglu_clamp_exp": [1.0, 2.0, 1.0]}, "swiglu_clamp_exp is [1.0, 2.0, 1.0], which the model in"),
        (FLASH, {"kda.gate_lower_bound": 5.0}, "gate_lower_bound is 5.0, and must be a negative number"),
        (FLASH, {"hyper_connection.count": None}, "lacks the required metadata key glm5-next.hyper_connection.count"),
        (FLASH, {"hyper_connection.count": 1 << 24}, "count is 16777216, and must be a whole number from 1 to 64"),
        ("deepseek_v3", {"general.name": "Deepseek-V3.2"}, "holds Deepseek-V3.2 as deepseek2, without the tensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_refused(case, changes, words, edited):
    assert words in refusal(edited(case, changes))


@pytest.mark.full
def test_v3s_config_json_lets_a_file_without_its_indexer_run(edited):
    path = edited("deepseek_v3", {"general.name": "DeepSeek V3.2 Speciale"})
    families.config("deepseek_v3").save_pretrained(path.parent)
    tiny.assert_same_logits(loaded(path), families.stock("deepseek_v3"))


@pytest.mark.full
def test_v3_2s_config_json_does_not(edited):
    path = edited("deepseek_v3", {"general.name": "DeepSeek V3.2"})
    families.config(V32).save_pretrained(path.parent)
    with pytest.raises(KTransformersError, match="without the tensors of its indexer"):
        load_config(path)


def makers_folder(case, stock, path):
    """With the names of the released checkpoint, and the keys that it has besides."""
    if case == FLASH:
        whole = tiny.multimodal("glm5_next", stock.config)
        whole.model.language_model, whole.lm_head = stock.model, stock.lm_head
    folder = Folder(whole if case == FLASH else stock, path)
    text = folder.config.get("text_config", folder.config)
    text |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_nextn_predict_layers": 1}
    if case == V32:
        del text["layer_types"], text["mlp_layer_types"]
    else:
        text |= {"rope_interleave": True, "indexer_rope_interleave": True, "index_share_for_mtp_iteration": True}
    if case == FLASH:
        text["layer_types"] = ["linear_attention", "deepseek_sparse_attention", "linear_attention"]
        text |= {"mhc": True, "mla_use_nope": True, "index_kpool_compress": True}
    return folder


@pytest.mark.full
@pytest.mark.parametrize("case", CASES)
def test_the_makers_fp8_checkpoint(case, tmp_path):
    """The reference has the values that the codes stand for. The kernels' rounding changes a few selections."""
    stock = tiny.stock(families.config(case, n_group=1, topk_group=1, num_experts_per_tok=12))
    folder, writer = makers_folder(case, stock, tmp_path / "fp8"), BlockFp8((16, 32))
    exact = makers_folder(case, stock, tmp_path / "exact")
    for name in [name for name in folder.tensors if re.search(r"(_proj(_with_mqa)?|wq_b|wk)\.weight$", name)]:
        if not re.search(r"weights_proj|\.([fg]_[ab]|b)_proj", name):
            parts, exact.tensors[name] = writer(folder.tensors.pop(name))
            folder.tensors |= {name.removesuffix("weight") + part: each.contiguous() for part, each in parts.items()}
    folder.config["quantization_config"] = writer.config
    reference = type(exact.stock).from_pretrained(exact.save()) if case != FLASH else loaded(exact.save())
    model = loaded(folder.save())
    assert tiny.relative_error(tiny.logits(model), tiny.logits(reference)) < 0.03
    assert all_native(model)
    assert model.model.layers[1 if case == FLASH else 0].self_attn.indexer.wq_b.weight.matrix.type.name.startswith(
        "FP8"
    )


@pytest.mark.full
@pytest.mark.parametrize("case", CASES)
def test_the_makers_checkpoint_and_one_without_its_indexers(case, tmp_path):
    folder = makers_folder(case, families.stock(case), tmp_path)
    tiny.assert_same_logits(loaded(folder.save()), families.stock(case))
    folder.tensors = {name: tensor for name, tensor in folder.tensors.items() if ".indexer." not in name}
    with pytest.raises(KTransformersError, match=r"lacks the tensor model\.layers\.\d\.self_attn\.indexer\."):
        loaded(folder.save())


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        (V32, "indexer_rope_interleave", True),
        (GLM, "indexer_rope_interleave", False),
        (GLM, "rope_interleave", False),
        (GLM, "scoring_func", "softmax"),
        (GLM, "indexer_types", ["shared", "full", "full"]),
        (FLASH, "indexer_types", ["full", "shared", "full"]),
        (FLASH, "index_kpool_compress", False),
        (FLASH, "mhc", False),
    ],
)
def test_a_config_that_transformers_would_misread_is_refused(case, key, value, tmp_path):
    config = families.config(case)
    setattr(config, key, value)
    config.save_pretrained(tmp_path)
    with pytest.raises(KTransformersError, match=f"is not a valid config: ValueError: {key} "):
        load_config(tmp_path)


def as_unsloth_writes(contents, model):
    contents.architecture = "glm5next"
    del contents.keys[TYPES], contents.keys["attention.indexer.kpool_select_tail"]
    contents.keys["expert_shared_feed_forward_length"] = 3 * model.config.moe_intermediate_size


def as_early_pull_requests_write(contents, model):
    as_unsloth_writes(contents, model)
    contents.keys["attention.indexer.block_size"] = contents.keys.pop("attention.indexer.kpool")
    contents.tensors = {n.replace("indexer_compressor_", "indexer.kpool_"): t for n, t in contents.tensors.items()}


@pytest.mark.full(but=["as_unsloth_writes"])
@pytest.mark.parametrize("layout", [as_unsloth_writes, as_early_pull_requests_write, flat_halves, fused_experts])
def test_other_layouts_of_glm_5_3_flash(layout, tmp_path):
    tiny.assert_same_logits(loaded(written(FLASH, layout, tmp_path)), families.stock(FLASH))


@pytest.mark.full
def test_a_file_without_a_swiglu_limit_is_not_clamped(tmp_path):
    contents = families.contents(stock := tiny.stock(families.config(FLASH, swiglu_limit=1e9)))
    del contents.keys["swiglu_clamp_exp"], contents.keys["swiglu_clamp_shexp"]
    tiny.assert_same_logits(model := loaded(contents.write(tmp_path / "model.gguf")), stock)
    assert all_native(model)


@pytest.mark.full
@pytest.mark.parametrize(
    "overrides",
    [
        {"linear_lower_bound": None, "index_kpool_always_select_tail": False},
        {"hc_mult": 2, "index_kpool": 16, "index_topk": 32, "linear_num_heads": 3},
        {"layer_types": ["full_attention"] * 3, "index_kpool": 1, "mlp_layer_types": ["sparse"] * 3},
    ],
    ids=lambda overrides: " ".join(overrides),
)
def test_other_shapes_than_glm_5_3_flashs(overrides, tmp_path):
    stock, ids = tiny.stock(families.config(FLASH, **overrides)), tiny.ids(80)
    model = loaded(families.contents(stock).write(tmp_path / "model.gguf"))
    assert_close(in_pieces(model, ids, [61, 1, 1, 1, 1, 15]), tiny.logits(stock, ids))
    assert all_native(model)
