"""The makers' quantized safetensors of the models with sparse attention, as sparse files of their real sizes.

They have the published names, types and MTP heads, and one tensor of each vision tower. Where no size is given here,
the stock config's default is the published one.
"""

import json
import re

import torch
from transformers import AutoConfig

from tests.support import sparse, tiny
from tests.support.family_cases import deepseek_v4, minimax_m3_vl_text

_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_TEXT = "model.language_model."


def _shapes(tensors):
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _with_separate_experts(config):
    shapes = _shapes(tiny.empty(config).state_dict())
    for experts in [name.removesuffix(".down_proj") for name in shapes if name.endswith(".experts.down_proj")]:
        del shapes[f"{experts}.gate_up_proj"]
        count, hidden, width = shapes.pop(f"{experts}.down_proj")
        for part, shape in (("gate", (width, hidden)), ("up", (width, hidden)), ("down", (hidden, width))):
            shapes |= {f"{experts}.{expert}.{part}_proj.weight": shape for expert in range(count)}
    return shapes


def _copies(shapes, old, new, but="^$"):
    kept = (name for name in shapes if name.startswith(old) and not re.search(but, name))
    return {new + name.removeprefix(old): shapes[name] for name in kept}


def _trailing_head(shapes, config, like):
    head, width = f"model.layers.{config.num_hidden_layers}.", config.hidden_size
    norms = {f"{head}{norm}.weight": (width,) for norm in ("enorm", "hnorm", "shared_head.norm")}
    return (
        _copies(shapes, f"model.layers.{like}.", head, but="_hc")
        | norms
        | {f"{head}eh_proj.weight": (width, 2 * width)}
    )


def _in_fp8(shapes, pattern, suffix="weight_scale_inv", scale_type="F32", block=(128, 128)):
    """The matrices whose names match. Other tensors are BF16."""
    tensors = {}
    for name, shape in shapes.items():
        if len(shape) == 2 and re.search(pattern, name):
            scales = [-(-size // each) for size, each in zip(shape, block, strict=True)]
            tensors |= {name: ("F8_E4M3", shape), name.removesuffix("weight") + suffix: (scale_type, scales)}
        else:
            tensors[name] = "I64" if re.search("tid2eid|multipliers|ngram_heads", name) else "BF16", shape
    return tensors


def _save(folder, config, tensors, values=None):
    (folder / "config.json").write_text(json.dumps(config))
    return sparse.write_safetensors(folder / "model.safetensors", tensors, values)


def _dsa(folder, model_type, **values):
    config = AutoConfig.for_model(model_type, num_nextn_predict_layers=1, quantization_config=_FP8, **values)
    shapes = _with_separate_experts(config)
    tensors = _in_fp8(shapes | _trailing_head(shapes, config, like=6), r"(?<!weights)(?<!eh)_proj|\.w(q_b|k)\.")
    return _save(folder, config.to_dict(), tensors)


def deepseek_v32(folder):
    return _dsa(folder, "deepseek_v32")


def glm_5_2(folder):
    indexers = ["full" if layer < 3 or layer % 4 == 2 else "shared" for layer in range(78)]
    return _dsa(folder, "glm_moe_dsa", indexer_types=indexers)


def glm_5_3_flash(folder):
    config = AutoConfig.for_model("glm5_next_text", index_kpool=4, num_nextn_predict_layers=1)
    stock, shapes = _with_separate_experts(config), {"model.visual.blocks.0.attn.qkv.weight": (3072, 1024)}
    for name, shape in (stock | _trailing_head(stock, config, like=3)).items():
        name = re.sub(r"(attn|ffn)_hc\.", r"hc_\1_", name).replace("forget_gate.", "").replace("model.", _TEXT)
        if "conv1d" in name:
            shapes |= {name.replace("conv1d", f"{part}_conv1d"): (8192, 1, 4) for part in "qkv"}
        else:
            shapes[name] = shape
    whole = {"model_type": "glm5_next", "text_config": config.to_dict(), "quantization_config": _FP8}
    return _save(folder, whole, _in_fp8(shapes, r"mlp\..*_proj|q_[ab]_proj|kv_a_proj"))


def deepseek_v4_flash(folder):
    config = AutoConfig.for_model("deepseek_v4", compress_ratios=[0, 0, *[4, 128] * 20, 4])
    shapes, width = _shapes(deepseek_v4.makers_tensors(tiny.empty(config).state_dict())), config.hidden_size
    shapes |= _copies(shapes, "layers.3.", "mtp.0.", but="compressor") | _copies(shapes, "hc_head", "mtp.0.hc_head")
    shapes |= {f"mtp.0.{part}.weight": (width,) for part in ("enorm", "hnorm", "norm")}
    shapes |= {f"mtp.0.{part}_proj.weight": (width, width) for part in "eh"}
    tensors = _in_fp8(shapes, r"attn\.w|indexer\.wq|shared_experts|\.[eh]_proj", "scale", "F8_E8M0")
    for name, (rows, columns) in ((name, shape) for name, shape in shapes.items() if ".experts." in name):
        tensors[name] = "I8", (rows, columns // 2)
        tensors[name.replace("weight", "scale")] = "F8_E8M0", (rows, columns // 32)
    quantization = {"expert_dtype": "fp4", "quantization_config": _FP8 | {"scale_fmt": "ue8m0"}}
    return _save(folder, deepseek_v4.makers_config(config) | quantization | {"rope_scaling": None}, tensors)


def qwen3_8_flash_next(folder):
    text = {
        "hidden_size": 2560,
        "num_hidden_layers": 48,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
        "moe_intermediate_size": 640,
        "shared_expert_intermediate_size": 640,
        "output_gate_type": "sigmoid",
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [2],
        "ple_embed_dim": 2560,
        "split_ngram_parts": 128,
        "max_position_embeddings": 262144,
        "eos_token_id": 248044,
        "partial_rotary_factor": 0.25,
    }
    config = AutoConfig.for_model("qwen4_exp_text", mtp_num_hidden_layers=1, **text)
    stock, hashes = _with_separate_experts(config), f"{_TEXT}layers.1.ple.ple_embedding."
    shapes = {name.replace("model.", _TEXT): shape for name, shape in stock.items() if "ngram_embedding" not in name}
    shapes |= _copies(stock, "model.layers.3.", "mtp.layers.0.") | _copies(stock, "model.hyper", "mtp.hyper")
    shapes |= {f"mtp.fc_{part}.weight": (2560, 2560) for part in ("embedding", "hidden")}
    shapes |= {"mtp.pre_fc_norm_embedding.weight": (2560,), "mtp.pre_fc_norm_hidden.weight": (4 * 2560,)}
    shapes |= {"model.visual.blocks.0.attn.qkv.weight": (3456, 1152), f"{hashes}ngram_embedding.weight_scale": (1,)}
    tensors = _in_fp8(shapes, r"\.experts\.\d", scale_type="BF16")
    tensors |= {f"{hashes}ngram_embedding.shard_{part}.weight": ("F8_E4M3", (2_500_012, 160)) for part in range(128)}
    values = {  # which the plan reads and checks
        f"{hashes}layer_multipliers": torch.tensor([3, 5, 7]),
        f"{hashes}ngram_heads_vocab_sizes": torch.full([16], 20_000_003),
        f"{hashes}ngram_heads_offsets": torch.arange(16) * 20_000_003,
        f"{hashes}ngram_embedding.weight_scale": torch.ones(1).bfloat16(),
    }
    whole = {"model_type": "qwen4_exp", "text_config": config.to_dict(), "quantization_config": _FP8}
    return _save(folder, whole, tensors, values)


def minimax_m3(folder):
    layers = [0] * 3 + [1] * 57
    config = AutoConfig.for_model(
        "minimax_m3_vl_text",
        moe_layer_freq=layers,
        sparse_attention_config={"sparse_attention_freq": layers},
        rope_parameters={"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5},
    )
    shapes = _shapes(minimax_m3_vl_text.makers_tensors(tiny.empty(config)))
    shapes["vision_tower.vision_model.pre_layrnorm.weight"] = (1280,)
    tensors = _in_fp8(shapes, r"(_proj|w\d)\.weight", scale_type="U8", block=(1, 32))
    quantization = {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]}
    return _save(folder, minimax_m3_vl_text.makers_config(config) | {"quantization_config": quantization}, tensors)
