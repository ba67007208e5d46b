"""A tiny Llama 4, and its experts as the published quantized checkpoints hold them."""

import copy
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.quantizers import CompressedTensors, set_quantization

FP8 = CompressedTensors("float-quantized", type="float", num_bits=8, strategy="channel")
W4A16 = CompressedTensors(num_bits=4, group_size=32)


def saved(folder, **overrides):
    """As in Maverick, a dense layer comes before the one with experts."""
    sizes = {"num_hidden_layers": 2, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 64}
    return tiny.saved("llama4_text", folder, **sizes | {"num_experts_per_tok": 1} | overrides)


def quantized_by_expert(model, folder, writer):
    """Its stock model has the same values."""
    stock, stored = copy.deepcopy(model.stock), load_file(model.folder / "model.safetensors")
    module = "model.layers.1.feed_forward.experts"
    del stored[f"{module}.gate_up_proj"], stored[f"{module}.down_proj"]
    experts = stock.get_submodule(module)
    gate, up = experts.gate_up_proj.data.chunk(2, dim=-1)
    for projection, matrices in {"gate": gate, "up": up, "down": experts.down_proj.data}.items():
        for expert, matrix in enumerate(matrices.mT):
            parts, values = writer(matrix.clone(memory_format=torch.contiguous_format))
            stored |= {f"{module}.{expert}.{projection}_proj.{name}": part for name, part in parts.items()}
            matrix.copy_(values)
    shutil.copytree(model.folder, folder)
    save_file(stored, folder / "model.safetensors")
    set_quantization(folder, writer.config)
    return tiny.Saved(stock, folder)
