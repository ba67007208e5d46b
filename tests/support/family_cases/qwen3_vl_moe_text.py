"""The text model of Qwen3-VL-MoE."""

import copy
from types import SimpleNamespace

from safetensors.torch import load_file, save_file

from tests.support import gguf_writer, tiny

ROPE = {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
_YARN = ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_COMMON = {"head_dim": 32, "rms_norm_eps": 0.02, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
CASES = {
    "qwen3_vl_moe_text": _COMMON | {"rope_parameters": ROPE, "tie_word_embeddings": False},
    "qwen3_vl_moe_text-yarn": _COMMON | {"rope_parameters": _YARN, "tie_word_embeddings": True},
}


def contents(model, tokenizer_keys):
    """They are Qwen3's, under another architecture."""
    is_moe, config = hasattr(model.config, "num_experts"), copy.copy(model.config)
    config.model_type = "qwen3_moe" if is_moe else "qwen3"
    written = gguf_writer.contents(SimpleNamespace(config=config, state_dict=model.state_dict), tokenizer_keys)
    architecture = "qwen3vlmoe" if is_moe else "qwen3vl"
    return gguf_writer.Contents(architecture, written.keys | {"n_deepstack_layers": 2}, written.tensors)


def save_as_published(model, folder):
    """Inside its multimodal model, with the experts' matrices transposed."""
    whole = tiny.multimodal(model.config.model_type.removesuffix("_text"), model.config)
    whole.model.language_model, whole.lm_head = model.model, model.lm_head
    whole.save_pretrained(folder)
    tensors = load_file(path := folder / "model.safetensors")
    save_file({name: each.mT.contiguous() if ".experts." in name else each for name, each in tensors.items()}, path)
