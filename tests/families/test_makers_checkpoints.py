"""Safetensors checkpoints with the configs, names and extra parts that their makers publish."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, DeepseekV3Config

from ktransformers import KTransformersError, load_config, optimize_and_load_gguf
from tests.support import families, tiny
from tests.support.quantizers import BlockFp8


class Folder:
    """A saved stock model, to be changed into a maker's."""

    def __init__(self, stock, path):
        stock.save_pretrained(path)
        self.stock, self.path = stock, path
        self.config = json.loads((path / "config.json").read_text())
        self.tensors = load_file(path / "model.safetensors")

    def rename(self, pattern, replacement):
        self.tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in self.tensors.items()}

    def add(self, *names):
        self.tensors |= {name: torch.ones(4, 4) for name in names}

    def save(self):
        (self.path / "config.json").write_text(json.dumps(self.config))
        save_file(self.tensors, self.path / "model.safetensors")
        return self.path

    def check(self, config=None):
        """Warnings are errors here, so nothing may be reported as left over."""
        model = optimize_and_load_gguf(tiny.empty(config or load_config(self.save())), gguf_path=self.save(), threads=1)
        tiny.assert_same_logits(model, self.stock)


def use_older_rope_keys(config):
    rope = config.pop("rope_parameters")
    if "sliding_attention" in rope:  # as MiMo's maker writes it
        config["swa_rope_theta"], rope = rope["sliding_attention"]["rope_theta"], rope["full_attention"]
    config |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    kind = rope.pop("rope_type")
    config["rope_scaling"] = None if kind == "default" and not rope else rope | {"type": kind}


# These never had the older keys for RoPE, or have a form of their own.
_OTHER_KEYS = ("deepseek_v4", "gemma4_text", "glm5_next_text", "kimi_linear", "nemotron_h", "step3p5")
_IN_CI = ("deepseek_v2", "glm4_moe", "gpt_oss")


@pytest.mark.parametrize("case", [case for case in families.cases(_IN_CI) if case.values[0] not in _OTHER_KEYS])
def test_a_config_from_transformers_4(case, tmp_path):
    folder = Folder(families.stock(case), tmp_path)
    use_older_rope_keys(folder.config)
    folder.check()


@pytest.mark.parametrize("case", ["deepseek_v3", "glm4_moe", "glm4_moe_lite"])
def test_an_mtp_layer_after_the_last(case, tmp_path):
    folder = Folder(families.stock(case), tmp_path)
    folder.config.pop("num_mtp_layers", None)
    folder.config["num_nextn_predict_layers"] = 1
    folder.tensors |= {n.replace("layers.2.", "layers.3."): t.clone() for n, t in folder.tensors.items()}
    folder.add(*(f"model.layers.3.{name}.weight" for name in ("eh_proj", "enorm", "embed_tokens", "shared_head.head")))
    folder.check()


def test_qwen3_next_with_mtp(tmp_path):
    folder = Folder(families.stock("qwen3_next"), tmp_path)
    folder.add("mtp.fc.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight")
    folder.check()


def test_minimax_says_rotary_dim(tmp_path):
    folder = Folder(families.stock("minimax_m2"), tmp_path)
    use_older_rope_keys(folder.config)
    folder.config["rotary_dim"] = int(folder.config.pop("partial_rotary_factor") * folder.config["head_dim"])
    folder.check()


def test_mimo_has_names_of_its_own(tmp_path):
    folder = Folder(families.stock("mimo_v2_flash"), tmp_path)
    use_older_rope_keys(folder.config)
    del folder.config["layer_types"], folder.config["mlp_layer_types"]
    folder.config["layernorm_epsilon"] = folder.config.pop("rms_norm_eps")
    folder.config |= {"hybrid_layer_pattern": [1, 0, 1], "moe_layer_freq": [0, 0, 1], "routed_scaling_factor": None}
    folder.add("model.mtp.layers.0.eh_proj.weight", "model.mtp.layers.0.self_attn.attention_sink_bias")
    folder.check()
    folder.config["rope_scaling"] = families.YARN
    with pytest.raises(KTransformersError, match="rope_scaling does not say which layers"):
        load_config(folder.save())


def kimi(path):
    folder = Folder(families.stock("deepseek_v3"), path)
    use_older_rope_keys(folder.config)
    folder.config |= {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}
    return folder


def test_kimi_k2(tmp_path):
    folder = kimi(tmp_path)
    folder.check()
    folder.check(DeepseekV3Config.from_dict(folder.config))


def test_the_text_model_of_kimi_k2_5(tmp_path):
    folder = kimi(tmp_path)
    folder.config = {"model_type": "kimi_k25", "text_config": folder.config, "vision_config": {}}
    folder.rename("^", "language_model.")
    folder.add("vision_tower.encoder.blocks.0.wqkv.weight", "mm_projector.proj.0.weight")
    folder.check()


@pytest.mark.parametrize(
    ("case", "fused"), [("qwen3_5_moe_text", True), ("qwen3_5_moe_text", False), ("qwen3_5_text", False)]
)
def test_the_text_model_of_qwen3_5(case, fused, tmp_path):
    folder = Folder(families.stock(case), tmp_path)
    if fused:  # as in the BF16 releases; the FP8 ones have a tensor for each expert
        folder.tensors = dict(folder.stock.state_dict())
    folder.rename(r"^model\.(language_model\.)?", "model.language_model.")
    folder.add("model.visual.blocks.0.attn.qkv.weight", "mtp.fc.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight")
    wrap(folder, case.removesuffix("_text"))
    folder.check()
    folder.check(AutoConfig.from_pretrained(tmp_path))


def wrap(folder, model_type, **shared):
    """As the maker's multimodal config.json."""
    tied = {"tie_word_embeddings": folder.config["tie_word_embeddings"]}
    folder.config = tied | {"model_type": model_type, "text_config": folder.config, "vision_config": {}} | shared


def to_fp8(folder, pattern, block=None):
    """In blocks, or with a scale for each matrix. The stock model gets the values that the codes stand for."""
    for name in [name for name in folder.tensors if re.search(pattern, name)]:
        tensor = folder.tensors[name]
        matrices = tensor.view(-1, *tensor.shape[-2:]) if tensor.ndim == 2 else tensor
        parts, values = zip(*map(BlockFp8(block or tensor.shape[-2:]), matrices), strict=True)
        matrices.copy_(torch.stack(values))
        codes, scales = (torch.stack([each[key] for each in parts]) for key in ("weight", "weight_scale_inv"))
        folder.tensors[name] = codes.view(tensor.shape)
        folder.tensors[f"{name}_scale_inv"] = scales if tensor.ndim == 3 else scales[0] if block else scales.squeeze()
    return {"quant_method": "fp8", "weight_block_size": block}


def check_unrounded(folder):
    """Under the reference rules, which round no activations."""
    model = optimize_and_load_gguf(tiny.empty(load_config(folder.save())), "reference")
    tiny.assert_same_logits(model, folder.stock)


@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "qwen3_vl_moe"])  # transformers has a rule only for the first
def test_fp8_with_a_linear_layer_for_each_expert(model_type, tmp_path):
    folder = Folder(tiny.stock(families.config(f"{model_type}_text")), tmp_path)
    folder.tensors = dict(folder.stock.state_dict())
    for name in [name for name in folder.tensors if ".experts." in name]:
        stem, _, kind = name.rpartition(".")
        for part, stacked in zip(kind.split("_")[:-1], folder.tensors.pop(name).chunk(kind.count("_"), 1), strict=True):
            folder.tensors |= {f"{stem}.{index}.{part}_proj.weight": each for index, each in enumerate(stacked)}
    folder.rename(r"^model\.", "model.language_model.")
    wrap(folder, model_type, quantization_config=to_fp8(folder, r"_proj(_qkv|_z)?\.weight", (32, 32)))
    folder.add("model.visual.blocks.0.attn.qkv.weight", "mtp.fc.weight")
    check_unrounded(folder)


@pytest.mark.parametrize("is_fp8", [False, True])
def test_qwen3_vl_stores_its_experts_transposed(is_fp8, tmp_path):
    folder = Folder(tiny.stock(families.config("qwen3_vl_moe_text")), tmp_path)
    folder.tensors = {name: each.mT if each.ndim == 3 else each for name, each in folder.stock.state_dict().items()}
    folder.rename(r"^model\.", "model.language_model.")
    use_older_rope_keys(folder.config)
    wrap(folder, "qwen3_vl_moe", **({"quantization_config": to_fp8(folder, "_proj", (32, 32))} if is_fp8 else {}))
    folder.tensors = {name: tensor.contiguous() for name, tensor in folder.tensors.items()}
    folder.add("model.visual.deepstack_merger_list.0.linear_fc1.weight")
    check_unrounded(folder)


def test_mistral_4_in_fp8_inside_mistral_3(tmp_path):
    folder = Folder(tiny.stock(tiny.config("mistral4")), tmp_path)
    folder.tensors = dict(folder.stock.state_dict())
    folder.rename("^", "language_model.")
    wrap(folder, "mistral3", quantization_config=to_fp8(folder, "_proj") | {"activation_scheme": "static"})
    stem = "language_model.model.layers.1"
    folder.add(f"{stem}.mlp.experts.down_proj_activation_scale", f"{stem}.self_attn.o_proj.activation_scale")
    folder.add("vision_tower.ln_pre.weight", "multi_modal_projector.linear_1.weight")
    check_unrounded(folder)


def test_a_text_model_that_was_saved_alone_under_the_multimodal_config(tmp_path):
    folder = Folder(families.stock("qwen3_vl_moe_text"), tmp_path)
    wrap(folder, "qwen3_vl_moe")
    folder.check()


def test_only_the_towers_of_a_multimodal_checkpoint_are_skipped_in_silence(tmp_path):
    folder = Folder(families.stock("qwen3_vl_moe_text"), tmp_path)
    folder.rename(r"^model\.", "model.language_model.")
    wrap(folder, "qwen3_vl_moe")
    folder.add("model.language_model.layers.0.self_attn.sinks")
    with pytest.warns(match="self_attn.sinks, for which the model has no place"):
        folder.check()
    folder.add("model.language_model.layers.3.input_layernorm.weight")
    with pytest.raises(KTransformersError, match="this has 3 layers"):
        folder.check()


def test_a_multimodal_config_keeps_its_quantization(tmp_path):
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = {"model_type": "qwen3_5_moe", "text_config": {"hidden_size": 64}, "quantization_config": quantization}
    (tmp_path / "config.json").write_text(json.dumps(config))
    loaded = load_config(tmp_path)
    assert (loaded.model_type, loaded.hidden_size, loaded.quantization_config) == ("qwen3_5_moe_text", 64, quantization)
