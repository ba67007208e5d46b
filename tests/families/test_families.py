"""Each family from a lone GGUF, against stock transformers and against llama.cpp."""

import re

import gguf
import numpy as np
import pytest
import torch

from ktransformers import KTransformersError, load, load_config, optimize_and_load_gguf
from ktransformers.families import all_families
from ktransformers.operators._packing import PackedWeight
from tests.optimize.test_loading import FIXTURES
from tests.runtime.test_model_runner import in_pieces
from tests.support import families, family_cases, llama_cpp, tiny


def loaded(path, rules=None, **options):
    return optimize_and_load_gguf(tiny.empty(load_config(path)), rules, path, threads=1, **options)


def stems(contents, name):
    """The prefixes of the blocks that have the tensor."""
    return [stored.removesuffix(name) for stored in contents.tensors if stored.endswith(f".{name}")]


def fuse(contents, whole, parts, dim=0):
    for block in stems(contents, parts[0]):
        contents.tensors[block + whole] = torch.cat([contents.tensors.pop(block + part) for part in parts], dim)


def as_written(contents, model):
    pass


def fused_experts(contents, model):
    fuse(contents, "ffn_gate_up_exps.weight", ["ffn_gate_exps.weight", "ffn_up_exps.weight"], dim=1)


def fused_qkv(contents, model):
    for suffix in ("weight", "bias"):
        fuse(contents, f"attn_qkv.{suffix}", [f"attn_{letter}.{suffix}" for letter in "qkv"])


def fused_delta_net(contents, model):
    fuse(contents, "attn_qkv_gate.weight", ["attn_qkv.weight", "attn_gate.weight"])
    fuse(contents, "ssm_beta_alpha.weight", ["ssm_beta.weight", "ssm_alpha.weight"])


def early_delta_net(contents, model):
    """One input projection, in the model's order, and a period in place of a list of layers."""
    for block in stems(contents, "attn_gate.weight"):
        del contents.tensors[f"{block}attn_qkv.weight"], contents.tensors[f"{block}attn_gate.weight"]
        contents.tensors[f"{block}ssm_in.weight"] = layer(model, block).linear_attn.in_proj_qkvz.weight.data
    del contents.keys["attention.recurrent_layers"]
    contents.keys["full_attention_interval"] = 2


def early_qwen_moe(contents, model):
    """No key for the shared expert's width, which is the dense one."""
    contents.keys["feed_forward_length"] = contents.keys.pop("expert_shared_feed_forward_length")
    del contents.keys["expert_weights_norm"]


def early_rope_scale(contents, model):
    contents.keys["rope.scale_linear"] = contents.keys.pop("rope.scaling.factor")
    del contents.keys["rope.scaling.type"]


def no_gating_key(contents, model):
    del contents.keys["expert_gating_func"]


def kv_b_alone(contents, model):
    kv_b_beside_its_halves(contents, model)
    contents.tensors = {name: data for name, data in contents.tensors.items() if not re.search("attn_[kv]_b", name)}
    contents.keys["attention.head_count_kv"] = contents.keys["attention.head_count"]
    for kind in ("key", "value"):
        contents.keys[f"attention.{kind}_length"] = contents.keys.pop(f"attention.{kind}_length_mla")


def kv_b_beside_its_halves(contents, model):
    for block in stems(contents, "attn_k_b.weight"):
        contents.tensors[f"{block}attn_kv_b.weight"] = layer(model, block).self_attn.kv_b_proj.weight.data


def flat_halves(contents, model):
    """ik_llama.cpp's shapes."""
    for name, tensor in contents.tensors.items():
        contents.tensors[name] = tensor.flatten(0, 1) if re.search("attn_[kv]_b", name) else tensor


def tensor_for_each_expert(contents, model):
    for name in [name for name in contents.tensors if "_exps" in name]:
        contents.tensors |= {name.replace("_exps", f".{i}"): one for i, one in enumerate(contents.tensors.pop(name))}


def mtp_counted_only(contents, model):
    contents.keys["block_count"] += 1
    contents.keys["nextn_predict_layers"] = 1
    if "attention.recurrent_layers" in contents.keys:
        contents.keys["attention.recurrent_layers"].append(False)
    if contents.architecture == "mimo2":
        for key in ("attention.sliding_window_pattern", "attention.head_count_kv"):
            contents.keys[key].append(contents.keys[key][-1])


def mtp_stored_only(contents, model):
    width, last = model.config.hidden_size, stems(contents, "attn_output.weight")[-1]
    block = f"blk.{model.config.num_hidden_layers}."
    contents.tensors |= {name.replace(last, block): data for name, data in contents.tensors.items() if last in name}
    contents.tensors[f"{block}nextn.eh_proj.weight"] = torch.ones(width, 2 * width)
    contents.tensors |= {f"{block}nextn.{norm}.weight": torch.ones(width) for norm in ("enorm", "hnorm")}


def mtp(contents, model):
    mtp_counted_only(contents, model)
    mtp_stored_only(contents, model)


def layer(model, block):
    return model.model.layers[int(block.split(".")[1])]


LAYOUTS = [
    *((case, as_written) for case in families.CASES if case != "deepseek_v2-lite"),
    pytest.param("deepseek_v2-lite", as_written, marks=pytest.mark.full),
    ("deepseek_v3", fused_experts),
    ("deepseek_v3", kv_b_alone),
    ("deepseek_v2", kv_b_alone),
    ("glm4_moe", mtp),
    ("glm4_moe", mtp_counted_only),
    ("glm4_moe", no_gating_key),
    ("glm4_moe_lite", mtp),
    ("llama", early_rope_scale),
    ("llama", fused_qkv),
    ("mimo_v2_flash", fused_qkv),
    ("mimo_v2_flash", mtp),
    ("qwen2_moe", early_qwen_moe),
    ("qwen3_5_moe_text", fused_experts),
    ("qwen3_5_moe_text", mtp),
    ("qwen3_5_text", fused_delta_net),
    ("qwen3_next", early_delta_net),
    ("qwen3_next", fused_qkv),
]
# Other converters write these, or llama.cpp once did. Today's refuses or misreads them.
FOREIGN_LAYOUTS = [
    ("deepseek_v3", flat_halves),
    ("deepseek_v3", kv_b_beside_its_halves),
    ("deepseek_v3", mtp_stored_only),
    ("glm4_moe_lite", no_gating_key),
    ("gpt_oss", fused_experts),
    ("mixtral", tensor_for_each_expert),
    ("qwen3_moe", fused_experts),
]


def written(case, layout, folder):
    contents = families.contents(families.stock(case))
    layout(contents, families.stock(case))
    return contents.write(folder / "model.gguf")


def test_every_family_has_a_case():
    with_files = {name for name, family in all_families().items() if family.architecture}
    assert {case.partition("-")[0] for case in families.CASES} == with_files


@pytest.mark.parametrize(("case", "layout"), LAYOUTS + FOREIGN_LAYOUTS)
def test_a_lone_gguf_matches_stock(case, layout, tmp_path):
    stock, model = families.stock(case), loaded(written(case, layout, tmp_path))
    assert type(model) is type(stock)
    tiny.assert_same_logits(model, stock)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id", "max_position_embeddings", "rms_norm_eps"):
        assert getattr(model.config, name, None) == getattr(stock.config, name, None)


@pytest.mark.parametrize("case", families.cases(default=("gpt_oss", "qwen3_5_moe_text")))
def test_load_generates_as_stock_does(case, tmp_path):
    model, tokenizer = load(written(case, as_written, tmp_path), threads=1)
    ids = tokenizer("a tabby cat", return_tensors="pt").input_ids
    ours, theirs = (each.generate(ids, max_new_tokens=8, do_sample=False) for each in (model, families.stock(case)))
    assert torch.equal(ours, theirs)


@pytest.mark.full
@pytest.mark.parametrize(("case", "layout"), LAYOUTS)
def test_llama_cpp_reads_the_same_model(case, layout, tmp_path):
    stock = families.stock(case)
    # llama.cpp takes YaRN's betas from its options, not from the file.
    rope = getattr(stock.config, "rope_parameters", None) or {}
    betas = {f"yarn_{name}": rope[name] for name in ("beta_fast", "beta_slow") if name in rope}
    options = family_cases.joined("LLAMA_CPP_OPTIONS").get(case, {})
    logits = llama_cpp.logits(written(case, layout, tmp_path), tiny.ids(), **betas, **options)
    tolerance = family_cases.joined("LLAMA_CPP_TOLERANCES").get(case, 1e-4)
    torch.testing.assert_close(logits, tiny.logits(stock), atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize(
    ("case", "overrides"),
    [
        ("deepseek_v2", {"n_group": 4, "topk_group": 2, "topk_method": "group_limited_greedy"}),
        ("deepseek_v2", {"q_lora_rank": None}),
        ("gpt_oss", {"rope_parameters": families.YARN | {"truncate": False}}),
        ("mimo_v2_flash", {"routed_scaling_factor": 1.7, "norm_topk_prob": False, "attention_bias": True}),
        ("mistral", {"sliding_window": 5}),
        ("mixtral", {"sliding_window": 5}),
        ("olmoe", {"clip_qkv": 0.5, "norm_topk_prob": True}),
        ("qwen2_moe", {"mlp_only_layers": [1], "qkv_bias": False, "norm_topk_prob": True}),
        ("qwen3_moe", {"attention_bias": True, "rope_parameters": families.YARN | {"attention_factor": 1.5}}),
        ("qwen3_next", {"linear_value_head_dim": 16}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_llama_cpp_leaves_out_is_followed(case, overrides, tmp_path):
    stock = tiny.stock(families.config(case, **overrides))
    tiny.assert_same_logits(loaded(families.contents(stock).write(tmp_path / "model.gguf")), stock)


def test_mimo_scales_the_rope_of_only_its_full_layers(tmp_path):
    ropes = families.config("mimo_v2_flash").rope_parameters
    ropes["full_attention"] |= families.YARN
    stock = tiny.stock(families.config("mimo_v2_flash", rope_parameters=ropes))
    tiny.assert_same_logits(loaded(families.contents(stock).write(tmp_path / "model.gguf")), stock)


@pytest.mark.parametrize(
    ("case", "absent"),
    [("llama", "(o_proj|up_proj).bias"), ("qwen2", "bias"), ("deepseek_v3", "e_score_correction_bias")],
)
def test_a_bias_that_no_layer_has_is_zero(case, absent, tmp_path):
    stock = tiny.stock(families.config(case))
    for name, tensor in stock.state_dict().items():
        if re.search(absent, name):
            tensor.zero_()
    contents = families.contents(stock)
    contents.tensors = {name: tensor for name, tensor in contents.tensors.items() if tensor.any()}
    tiny.assert_same_logits(loaded(contents.write(tmp_path / "model.gguf")), stock)


@pytest.mark.parametrize("case", ["gpt_oss", "qwen3_next", "qwen3_5_moe_text"])
def test_rearranged_tensors_can_be_read_in_pieces_or_dense(case, tmp_path, rules, monkeypatch):
    monkeypatch.setattr("ktransformers.weights.tensor.CHUNK_WEIGHTS", 1)
    tiny.assert_same_logits(loaded(written(case, as_written, tmp_path), rules("[]")), families.stock(case))


@pytest.mark.parametrize(
    "name", ["mixtral.gguf", "deepseek_v3.kv_b.gguf", "deepseek_v3.split_kv_b.gguf", "qwen3_moe-00002-of-00004.gguf"]
)
def test_lone_files_from_another_converter(name):
    expected = np.load(FIXTURES / f"{re.split('[.-]', name)[0]}.npz")
    logits = tiny.logits(loaded(FIXTURES / name), torch.tensor(expected["input_ids"]).view(1, -1))[0]
    assert tiny.relative_error(logits, torch.tensor(expected["logits"]).float()) < 0.03


@pytest.mark.parametrize("piece", [1, 1024], ids=["decode", "prefill"])
@pytest.mark.parametrize("path", sorted(FIXTURES.glob("families/*.gguf")), ids=lambda path: path.stem)
def test_files_from_llama_cpps_converter_run_natively(path, piece):
    expected, model = np.load(path.with_suffix(".npz")), loaded(path)
    logits = in_pieces(model, torch.tensor(expected["input_ids"]).view(1, -1), piece)
    assert model.base_model.forward.native_layers == list(range(model.config.num_hidden_layers))
    assert tiny.relative_error(logits[0], torch.tensor(expected["logits"]).float()) < 0.03


def test_a_delta_net_with_another_gate_is_refused(tmp_path):
    families.config("qwen3_5_text", output_gate_type="swish").save_pretrained(tmp_path)
    assert load_config(tmp_path).model_type == "qwen3_5_text"
    families.config("qwen3_5_text", output_gate_type="sigmoid").save_pretrained(tmp_path)
    with pytest.raises(KTransformersError, match="output_gate_type is 'sigmoid'"):
        load_config(tmp_path)


def wide_model(case):
    """Its rows are whole K-quant blocks, which Qwen3.5's value heads are not."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "head_dim": 64}
    sizes |= {"shared_expert_intermediate_size": 256, "linear_num_value_heads": 8, "v_head_dim": 64, "n_group": 1}
    # Every expert is chosen, so that rounding cannot decide a routing near-tie.
    sizes |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"], 4)
    sizes |= {"num_experts_per_token": 4, "num_expert_group": 1}  # Kimi-Linear's names
    sizes["shared_intermediate_size"] = 256  # MiniMax-M3's
    present = families.config(case).to_dict()
    if "kv_lora_rank" in present:
        del sizes["head_dim"]  # which is the rotated part there
    return tiny.stock(families.config(case, topk_group=1, **{name: sizes[name] for name in sizes if name in present}))


def quantized_and_twin(case, kind, folder):
    """A file from llama.cpp's quantizer, and one with the same values in F32."""
    contents = families.contents(wide_model(case))
    path = llama_cpp.quantize(contents.write(folder / "f32.gguf"), folder / "quantized.gguf", kind)
    for tensor in gguf.GGUFReader(path).tensors:
        if tensor.tensor_type == gguf.GGMLQuantizationType.I32:
            continue
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        contents.tensors[tensor.name] = values.view(contents.tensors[tensor.name].shape)
    return path, contents.write(folder / "f32.gguf")


# What else llama.cpp's quantizer leaves in floats.
_SPARED = {
    "qwen4_exp_text": "indexer",
    "glm5_next_text": r"indexer|kv_a_proj|\.([fg]_[ab]|b)_proj",
    "minimax_m3_vl_text": "indexer",
}


def packed_types(model):
    weights = {name: vars(module).get("weight") for name, module in model.named_modules()}
    return {name: weight.matrix.type for name, weight in weights.items() if isinstance(weight, PackedWeight)}


@pytest.mark.full
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M"])
@pytest.mark.parametrize("case", families.cases())
def test_files_from_llama_cpps_quantizer(case, kind, tmp_path, rules):
    path, twin = quantized_and_twin(case, kind, tmp_path)
    expected = tiny.logits(loaded(twin))
    assert tiny.relative_error(tiny.logits(loaded(path, rules("[]"), fuse=False)), expected) < 1e-4
    model = loaded(path)
    # The kernels round activations to 8 bits.
    assert tiny.relative_error(tiny.logits(model), expected) < 0.05
    floats = [name for name, weight_type in packed_types(model).items() if weight_type.is_float]
    assert all(re.search(f"shared_expert_gate|router|{_SPARED.get(case, '^$')}", name) for name in floats), floats


@pytest.mark.parametrize("rules", [None, "reference"])
def test_a_projection_whose_parts_differ_in_type(rules, tmp_path):
    stock = tiny.stock(families.config("qwen3_next"))
    expected = stock.model.layers[0].linear_attn.in_proj_qkvz.weight.data
    expected.copy_(expected.bfloat16())
    contents = families.contents(stock)
    contents.tensors["blk.0.attn_gate.weight"] = contents.tensors["blk.0.attn_gate.weight"].bfloat16()
    model = loaded(contents.write(tmp_path / "model.gguf"), rules)
    weight = model.model.layers[0].linear_attn.in_proj_qkvz.weight
    assert [part.type.name for part in weight.matrix.parts] == ["F32", "BF16"]
    assert torch.equal(weight + 0, expected)
    assert tiny.relative_error(tiny.logits(model), tiny.logits(stock)) < 1e-4
