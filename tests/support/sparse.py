"""Files of real sizes that take no disk space: a header, and then a hole."""

import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass

import gguf
import torch

from benchmarks import random_models as models
from tests.support.gguf_writer import Contents

Q = gguf.GGMLQuantizationType

CONTEXT = 131072
_ITEM_BYTES = {"F8_E4M3": 1, "F8_E8M0": 1, "I8": 1, "U8": 1, "BF16": 2, "F32": 4, "I64": 8}


@dataclass(frozen=True)
class Published:
    """A released model with sparse attention, and arithmetic from its config."""

    contents: Callable[[], Contents]
    token_values: int  # in the cache, without windows
    values_read: int  # of the cache, by the last token of CONTEXT
    window_values: int = 0  # of a token
    state_values: int = 0  # of a sequence, in linear attention and in compressors' tails
    table_bytes: int = 0

    def assert_cache(self, size, tokens):
        """With 16 bits a value. Windows have room for 16 sequences, a prefill chunk and some checkpoints."""
        windows = size / 2 - tokens * self.token_values
        assert (16 * 128 + 2048) * self.window_values <= windows <= 21000 * self.window_values


PUBLISHED = {
    "deepseek_v32": Published(
        lambda: models.deepseek32(61, models.DEEPSEEK_V3._replace(vocabulary=129280), dense_layers=3),
        token_values=61 * (576 + 128),
        values_read=61 * (2048 * 576 + CONTEXT * 128),
    ),
    "glm_moe_dsa": Published(  # GLM-5.2, which has 21 indexers
        lambda: models.glm5(78, models.GLM_5._replace(vocabulary=154880), dense_layers=3),
        token_values=78 * 576 + 21 * 128,
        values_read=78 * 2048 * 576 + 21 * CONTEXT * 128,
    ),
    "deepseek_v4": Published(
        lambda: models.deepseek4(
            [0, 0, *[4, 128] * 20, 4], models.DEEPSEEK_V4_FLASH._replace(vocabulary=129280), hash_layers=3
        ),
        token_values=21 * (512 + 128) // 4 + 20 * 512 // 64,  # each block of 64 tokens has room for an entry of 128
        values_read=43 * 128 * 512 + 21 * (512 * 512 + CONTEXT // 4 * 128) + 20 * CONTEXT // 128 * 512,
        window_values=43 * 512,
        state_values=21 * 8 * 4 * (512 + 128) + 20 * 128 * 2 * 512,
    ),
    "qwen4_exp": Published(
        lambda: models.qwen4exp(48, models.QWEN38_FLASH_NEXT._replace(vocabulary=248320)),
        token_values=12 * (2 * 512 + 128 // 4),
        values_read=12 * (2048 * 2 * 512 + CONTEXT // 4 * 128),
        state_values=36 * (48 * 128 * 128 + 10240 * 4),
        table_bytes=320_001_536 * 160 * 18 // 32,
    ),
    "glm5_next": Published(
        lambda: models.glm5_next(45, models.GLM_53_FLASH._replace(vocabulary=154880), dense_layers=3),
        token_values=11 * (512 + 128 // 4),
        values_read=11 * (2048 * 512 + CONTEXT // 4 * 128),
        state_values=34 * (64 * 128 * 128 + 3 * 8192 * 4),
    ),
    "minimax_m3": Published(
        lambda: models.minimax_m3(60, models.MINIMAX_M3._replace(vocabulary=200064), dense_layers=3),
        token_values=60 * 4 * 256 + 57 * 128,
        values_read=3 * CONTEXT * 4 * 256 + 57 * (16 * 128 * 4 * 256 + CONTEXT * 128),
    ),
}

# A few layers of each, with their real heads and indexers but few heads and a narrow hidden state.
_SMALL = models.Sizes(512, 4, 512, experts=16, active_experts=4, expert_width=256, vocabulary=256)
NARROW = {
    "deepseek_v32": lambda: models.deepseek32(1, _SMALL),
    "glm_moe_dsa": lambda: models.glm5(1, _SMALL),
    "deepseek_v4": lambda: models.deepseek4([4, 128], _SMALL),
    "qwen4_exp": lambda: models.qwen4exp(4, _SMALL, ngram_rows=1000),
    "glm5_next": lambda: models.glm5_next(4, _SMALL),
    "minimax_m3": lambda: models.minimax_m3(2, _SMALL, dense_layers=1),
}


def write_published(name, folder):
    return write_hollow(PUBLISHED[name].contents(), folder / f"{name}.gguf")


def write_hollow(model, path):
    """Any model of benchmarks/random_models.py, with zeros for weights."""
    writer = models.write_header(model, path)
    sizes = [path.stat().st_size, *(tensor.nbytes for tensor in writer.tensors[0].values())]
    writer.close()
    os.truncate(path, sum(size + -size % gguf.GGUF_DEFAULT_ALIGNMENT for size in sizes))
    return path


def write_safetensors(path, tensors, values=None):
    """`tensors` maps names to (type, shape). They hold zeros, but for those with `values`."""
    header, end = {}, 0
    for name, (kind, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * _ITEM_BYTES[kind]
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + end)
    with path.open("r+b") as file:
        for name, tensor in (values or {}).items():
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            file.write(tensor.view(torch.uint8).numpy().tobytes())
    return path


def write_gguf(path, architecture, keys, tensors):
    """`tensors` maps names to (type, shape). Returns the offset of each one's data."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        name = key if key.startswith("tokenizer.") else f"{architecture}.{key}"
        writer.add_key_value(
            name, value, gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
    sizes = {}
    for name, (kind, shape) in tensors.items():
        sizes[name] = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(name, shape, None, sizes[name], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    offsets, end = {}, path.stat().st_size
    for name, size in sizes.items():
        offsets[name] = end + -end % gguf.GGUF_DEFAULT_ALIGNMENT
        end = offsets[name] + size
    os.truncate(path, end)
    return offsets


def write_deepseek_v3(path):
    """DeepSeek-V3 in Q4_K_M's types, with its real shapes and a vocabulary of its real size."""
    vocabulary, hidden, heads, experts = 129280, 7168, 128, 256
    tokens = [f"token{number}" for number in range(vocabulary)]
    keys = {
        "block_count": 61,
        "context_length": 163840,
        "embedding_length": hidden,
        "feed_forward_length": 18432,
        "leading_dense_block_count": 3,
        "attention.head_count": heads,
        "attention.head_count_kv": 1,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.q_lora_rank": 1536,
        "attention.kv_lora_rank": 512,
        "attention.key_length_mla": 192,
        "attention.value_length_mla": 128,
        "rope.dimension_count": 64,
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_group_count": 8,
        "expert_group_used_count": 4,
        "expert_feed_forward_length": 2048,
        "expert_shared_count": 1,
        "expert_gating_func": 2,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "deepseek-v3",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1] * vocabulary,
        "tokenizer.ggml.merges": [f"{token[:-1]} {token[-1]}" for token in tokens[10:]],
    }
    tensors = {
        "token_embd.weight": (Q.Q4_K, (vocabulary, hidden)),
        "output.weight": (Q.Q6_K, (vocabulary, hidden)),
        "output_norm.weight": (Q.F32, (hidden,)),
    }
    attention = {
        "attn_norm": (Q.F32, (hidden,)),
        "attn_q_a": (Q.Q4_K, (1536, hidden)),
        "attn_q_a_norm": (Q.F32, (1536,)),
        "attn_q_b": (Q.Q4_K, (heads * 192, 1536)),
        "attn_kv_a_mqa": (Q.Q4_K, (576, hidden)),
        "attn_kv_a_norm": (Q.F32, (512,)),
        "attn_k_b": (Q.Q5_0, (heads, 512, 128)),
        "attn_v_b": (Q.Q4_K, (heads, 128, 512)),
        "attn_output": (Q.Q4_K, (hidden, heads * 128)),
        "ffn_norm": (Q.F32, (hidden,)),
    }

    def mlp(suffix, *leading, width):
        inward = (Q.Q4_K, (*leading, width, hidden))
        return {
            f"ffn_gate{suffix}": inward,
            f"ffn_up{suffix}": inward,
            f"ffn_down{suffix}": (Q.Q6_K, (*leading, hidden, width)),
        }

    moe = mlp("_exps", experts, width=2048) | mlp("_shexp", width=2048) | {"ffn_gate_inp": (Q.F32, (experts, hidden))}
    for layer in range(61):
        block = attention | (moe if layer >= 3 else mlp("", width=18432))
        tensors |= {f"blk.{layer}.{name}.weight": tensor for name, tensor in block.items()}
        if layer >= 3:
            tensors[f"blk.{layer}.exp_probs_b.bias"] = (Q.F32, (experts,))
    write_gguf(path, "deepseek2", keys, tensors)
    return path
