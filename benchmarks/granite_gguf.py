"""Writes the file that speed and accuracy are measured on: granite in llama.cpp's conventions, through its quantizer.

python benchmarks/granite_gguf.py models/granite-Q4_K_M.gguf [--type Q4_K_M]
"""

import argparse
import ctypes
import json
import tempfile
from pathlib import Path

import gguf
import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

# GGUF's names to the checkpoint's, for the tensors of a layer that are stored as they are.
PLAIN_TENSORS = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    "ffn_down_exps": "block_sparse_moe.output_linear",
}


def add_config(writer: gguf.GGUFWriter, config: dict) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: dict) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    tokens = {index: token for token, index in tokenizer["model"]["vocab"].items()} | added
    ids = range(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact")
    writer.add_token_list([tokens[index] for index in ids])
    writer.add_token_types([gguf.TokenType.CONTROL if index in added else gguf.TokenType.NORMAL for index in ids])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_pad_token_id(config["pad_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])


def add_tensors(writer: gguf.GGUFWriter, folder: Path, config: dict) -> None:
    source = safe_open(folder / "model.safetensors", "pt")

    def get(name: str) -> torch.Tensor:
        return source.get_tensor(f"model.{name}.weight")

    def put(name: str, tensor: torch.Tensor) -> None:
        if tensor.ndim == 1 or "gate_inp" in name:
            writer.add_tensor(f"{name}.weight", tensor.float().numpy())
        else:
            data = tensor.contiguous().view(torch.uint8).numpy()
            writer.add_tensor(f"{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType.BF16)

    put("token_embd", get("embed_tokens"))
    put("output_norm", get("norm"))
    for layer in range(config["num_hidden_layers"]):
        for theirs, ours in PLAIN_TENSORS.items():
            put(f"blk.{layer}.{theirs}", get(f"layers.{layer}.{ours}"))
        for letter, heads in (("q", config["num_attention_heads"]), ("k", config["num_key_value_heads"])):
            weight = get(f"layers.{layer}.self_attn.{letter}_proj")  # llama.cpp rotates adjacent rows, not halves
            put(f"blk.{layer}.attn_{letter}", weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2))
        gate, up = get(f"layers.{layer}.block_sparse_moe.input_linear").chunk(2, dim=1)
        put(f"blk.{layer}.ffn_gate_exps", gate)
        put(f"blk.{layer}.ffn_up_exps", up)


def write_bf16(path: Path) -> None:
    folder = Path(snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"]))
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "granitemoe")
    add_config(writer, config)
    add_tokenizer(writer, folder, config)
    add_tensors(writer, folder, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_quantized(path: Path, kind: str) -> None:
    import llama_cpp

    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = gguf.LlamaFileType[f"MOSTLY_{kind}"].value
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        unquantized, quantized = Path(scratch, "bf16.gguf"), Path(scratch, "quantized.gguf")
        write_bf16(unquantized)
        if llama_cpp.llama_model_quantize(bytes(unquantized), bytes(quantized), ctypes.byref(parameters)):
            raise SystemExit("llama.cpp could not quantize the model")
        quantized.rename(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--type", default="Q4_K_M")
    arguments = parser.parse_args()
    write_quantized(arguments.out, arguments.type)
