"""Files of real sizes that take no disk space: a header, and then a hole."""

import math
import os

import gguf

Q = gguf.GGMLQuantizationType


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
