"""Sparse GGUF files with the shapes and types of well-known ones, without their tokenizers."""

from tests.support.sparse import Q, write_gguf


def write_qwen3_30b(path):
    """Qwen3-30B-A3B in Q4_K_M."""
    vocabulary, hidden, experts, width = 151936, 2048, 128, 768
    keys = _keys(48, hidden, 32, 4, 128, experts, 8, width) | {"context_length": 40960, "feed_forward_length": 6144}
    tensors = _ends(vocabulary, hidden, Q.Q4_K, Q.Q6_K)
    for layer in range(48):
        # The first and last eighths of the layers, and every third between them, have more bits in two tensors.
        richer = Q.Q6_K if not 6 <= layer < 42 or layer % 3 == 2 else Q.Q4_K
        block = {
            "attn_norm": (Q.F32, (hidden,)),
            "attn_q": (Q.Q4_K, (32 * 128, hidden)),
            "attn_k": (Q.Q4_K, (4 * 128, hidden)),
            "attn_v": (richer, (4 * 128, hidden)),
            "attn_q_norm": (Q.F32, (128,)),
            "attn_k_norm": (Q.F32, (128,)),
            "attn_output": (Q.Q4_K, (hidden, 32 * 128)),
            "ffn_norm": (Q.F32, (hidden,)),
            "ffn_gate_inp": (Q.F32, (experts, hidden)),
            "ffn_gate_exps": (Q.Q4_K, (experts, width, hidden)),
            "ffn_up_exps": (Q.Q4_K, (experts, width, hidden)),
            "ffn_down_exps": (richer, (experts, hidden, width)),
        }
        tensors |= {f"blk.{layer}.{name}.weight": tensor for name, tensor in block.items()}
    write_gguf(path, "qwen3moe", keys, tensors)
    return path


def write_gpt_oss_120b(path):
    """With MXFP4 experts, and Q8_0 for the rest."""
    vocabulary, hidden, experts = 201088, 2880, 128
    keys = _keys(36, hidden, 64, 8, 64, experts, 4, hidden)
    keys |= {"context_length": 131072, "feed_forward_length": hidden, "attention.sliding_window": 128}
    linears = {
        "attn_q": (Q.Q8_0, (64 * 64, hidden)),
        "attn_k": (Q.Q8_0, (8 * 64, hidden)),
        "attn_v": (Q.Q8_0, (8 * 64, hidden)),
        "attn_output": (Q.Q8_0, (hidden, 64 * 64)),
        "ffn_gate_inp": (Q.F32, (experts, hidden)),
    } | {f"ffn_{name}_exps": (Q.MXFP4, (experts, hidden, hidden)) for name in ("gate", "up", "down")}
    block = {f"{name}.weight": tensor for name, tensor in linears.items()}
    block |= {f"{name}.bias": (Q.F32, shape[:-1]) for name, (_, shape) in linears.items()}
    block |= {f"{name}.weight": (Q.F32, (hidden,)) for name in ("attn_norm", "post_attention_norm")}
    block["attn_sinks.weight"] = Q.F32, (64,)
    tensors = {f"blk.{layer}.{name}": tensor for layer in range(36) for name, tensor in block.items()}
    write_gguf(path, "gpt-oss", keys, _ends(vocabulary, hidden, Q.Q8_0, Q.Q8_0) | tensors)
    return path


def _keys(layers, hidden, heads, kv_heads, head_width, experts, top_k, expert_width):
    return {
        "block_count": layers,
        "embedding_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_width,
        "attention.value_length": head_width,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "expert_count": experts,
        "expert_used_count": top_k,
        "expert_feed_forward_length": expert_width,
    }


def _ends(vocabulary, hidden, embedding_type, head_type):
    return {
        "token_embd.weight": (embedding_type, (vocabulary, hidden)),
        "output.weight": (head_type, (vocabulary, hidden)),
        "output_norm.weight": (Q.F32, (hidden,)),
    }
