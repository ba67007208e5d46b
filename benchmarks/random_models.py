"""Large models' geometry with random weights. Speed depends on shapes, types and routing, and not on the values."""

import ctypes
import math
from collections.abc import Callable, Iterable
from functools import cache
from itertools import accumulate, compress
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import sympy

from tests.support.gguf_writer import Contents

VOCABULARY = 49216  # cut down with the layers, so that the head keeps about its share of a token's bytes
SMALL_VOCABULARY = 8192  # likewise, for files with only two to four layers
POOL_PIECES = 4096
_WHOLE_NAMES = (".bias", ".scale", "ssm_a", "ssm_d")  # other tensors' names get ".weight"
_WIDE_KEYS = (".layer_multipliers", ".head_offsets", ".head_vocab_sizes")  # llama.cpp wants these as UINT64
_SINKHORN_KEYS = {
    "hyper_connection.count": 4,
    "hyper_connection.sinkhorn_iterations": 20,
    "hyper_connection.epsilon": 1e-6,
}

Pool = Callable[[gguf.GGMLQuantizationType, int, float, float], np.ndarray]  # as `_pool`


class Tensor(NamedTuple):
    type: str
    shape: tuple[int, ...]
    deviation: float = 0.02
    mean: float = 0
    values: Callable[[np.random.Generator], np.ndarray] | None = None  # of an F32 or I32 tensor, if they are not normal


class Sizes(NamedTuple):
    hidden: int
    heads: int
    dense_width: int
    experts: int
    active_experts: int
    expert_width: int
    shared_experts: int = 1
    query_rank: int = 256
    vocabulary: int = VOCABULARY

    def keys(self) -> dict[str, int]:
        return {
            "feed_forward_length": self.dense_width,
            "attention.head_count": self.heads,
            "expert_count": self.experts,
            "expert_used_count": self.active_experts,
            "expert_feed_forward_length": self.expert_width,
        }


QWEN3_30B = Sizes(2048, 32, 6144, experts=128, active_experts=8, expert_width=768)
QWEN35_35B = Sizes(2048, 16, 4096, experts=256, active_experts=8, expert_width=512)
GPT_OSS_20B = Sizes(2880, 64, 2880, experts=32, active_experts=4, expert_width=2880)
GEMMA4_26B = Sizes(2816, 16, 2112, experts=128, active_experts=8, expert_width=704)
NEMOTRON3_NANO = Sizes(2688, 32, 1856, experts=128, active_experts=6, expert_width=1856)
DEEPSEEK_V2_LITE = Sizes(2048, 16, 11264, 64, active_experts=6, expert_width=1408, shared_experts=2, query_rank=768)
DEEPSEEK_V3 = Sizes(7168, 128, 18432, experts=256, active_experts=8, expert_width=2048, query_rank=1536)
GLM_5 = Sizes(6144, 64, 12288, experts=256, active_experts=8, expert_width=2048, query_rank=2048)
DEEPSEEK_V4_FLASH = Sizes(4096, 64, 2048, experts=256, active_experts=6, expert_width=2048, query_rank=1024)
GLM_53_FLASH = Sizes(4096, 64, 12288, experts=288, active_experts=8, expert_width=2048, query_rank=1536)
MINIMAX_M3 = Sizes(6144, 64, 12288, experts=128, active_experts=4, expert_width=3072)
QWEN38_FLASH_NEXT = Sizes(2560, 24, 640, experts=512, active_experts=10, expert_width=640)


def qwen3moe(layers: int, expert_type: str | None = None, sizes: Sizes = QWEN3_30B) -> Contents:
    hidden, heads = sizes.hidden, sizes.heads
    keys = sizes.keys() | {
        "context_length": 40960,
        "attention.head_count_kv": 4,
        "attention.key_length": 128,
        "attention.value_length": 128,
        "rope.freq_base": 1e6,
    }

    def layer(index: int) -> dict[str, Tensor]:
        rich = "Q4_K" if index % 2 else "Q6_K"
        return {
            **_norms(hidden, "attn_norm", "ffn_norm"),
            "attn_q": Tensor("Q4_K", (heads * 128, hidden)),
            "attn_k": Tensor("Q4_K", (4 * 128, hidden)),
            "attn_v": Tensor(rich, (4 * 128, hidden)),
            "attn_output": Tensor("Q4_K", (hidden, heads * 128)),
            "attn_q_norm": _norm(128),
            "attn_k_norm": _norm(128),
            "ffn_gate_inp": Tensor("F32", (sizes.experts, hidden)),
            **_mlp("_exps", (sizes.experts,), sizes.expert_width, hidden, expert_type or "Q4_K", expert_type or rich),
        }

    return _model("qwen3moe", keys, [layer(index) for index in range(layers)], sizes)


def deepseek2(
    layers: int,
    sizes: Sizes = DEEPSEEK_V2_LITE,
    dense_layers: int = 1,
    key_width: int = 192,
    value_width: int = 128,
    rotated: int = 64,
) -> Contents:
    """DeepSeek-V3's layers, of which the first ones are dense. The widths are a head's."""
    hidden, heads, rank, width = sizes.hidden, sizes.heads, sizes.query_rank, sizes.expert_width
    keys = sizes.keys() | {
        "context_length": 32768,
        "leading_dense_block_count": dense_layers,
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": rank,
        "attention.kv_lora_rank": 512,
        "attention.key_length": 512 + rotated,
        "attention.value_length": 512,
        "attention.key_length_mla": key_width,
        "attention.value_length_mla": value_width,
        "rope.dimension_count": rotated,
        "rope.freq_base": 5e4,
        "expert_shared_count": sizes.shared_experts,
        "expert_weights_scale": 2.446,
        "expert_weights_norm": True,
        "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
    }
    attention = {
        **_norms(hidden, "attn_norm", "ffn_norm"),
        "attn_q_a": Tensor("Q4_K", (rank, hidden)),
        "attn_q_a_norm": _norm(rank),
        "attn_q_b": Tensor("Q4_K", (heads * key_width, rank)),
        "attn_kv_a_mqa": Tensor("Q4_K", (512 + rotated, hidden)),
        "attn_kv_a_norm": _norm(512),
        "attn_k_b": Tensor("Q5_0", (heads, 512, key_width - rotated)),
        "attn_v_b": Tensor("Q4_K", (heads, value_width, 512)),
        "attn_output": Tensor("Q4_K", (hidden, heads * value_width)),
    }

    def feed_forward(index: int) -> dict[str, Tensor]:
        if index < dense_layers:
            return _mlp("", (), sizes.dense_width, hidden, "Q4_K", "Q6_K")
        # V2-Lite's 1408 is no multiple of 256, so llama.cpp's quantizer falls back to blocks of 32.
        down_type = "Q6_K" if width % 256 == 0 else "Q5_0" if index % 2 else "Q8_0"
        return {
            "ffn_gate_inp": Tensor("F32", (sizes.experts, hidden)),
            "exp_probs_b.bias": Tensor("F32", (sizes.experts,)),
            **_mlp("_shexp", (), sizes.shared_experts * width, hidden, "Q4_K", "Q6_K"),
            **_mlp("_exps", (sizes.experts,), width, hidden, "Q4_K", down_type),
        }

    return _model("deepseek2", keys, [attention | feed_forward(index) for index in range(layers)], sizes)


def deepseek32(layers: int, sizes: Sizes = DEEPSEEK_V3, dense_layers: int = 0) -> Contents:
    """DeepSeek-V3's layers, each with an indexer."""
    model = deepseek2(layers, sizes, dense_layers)
    return _with_indexers(model, "deepseek32", sizes, heads=64, layers=range(layers))


def glm5(layers: int, sizes: Sizes = GLM_5, dense_layers: int = 0) -> Contents:
    """As in GLM-5.2, the first three layers and then every fourth have an indexer. The others share its selection."""
    model = deepseek2(layers, sizes, dense_layers, key_width=256, value_width=256)
    selects = [index < 3 or index % 4 == 2 for index in range(layers)]
    model.keys |= {"attention.indexer.types": selects, "rope.freq_base": 1e6, "expert_weights_scale": 2.5}
    return _with_indexers(model, "glm-dsa", sizes, heads=32, layers=compress(range(layers), selects))


def _with_indexers(model: Contents, architecture: str, sizes: Sizes, heads: int, layers: Iterable[int]) -> Contents:
    indexer = {
        "attn_q_b.weight": Tensor("Q4_K", (heads * 128, sizes.query_rank)),
        "attn_k.weight": Tensor("Q4_K", (128, sizes.hidden)),
        "k_norm.weight": _norm(128),
        "k_norm.bias": Tensor("F32", (128,)),
        "proj.weight": Tensor("F32", (heads, sizes.hidden)),
    }
    tensors = {f"blk.{index}.indexer.{name}": tensor for index in layers for name, tensor in indexer.items()}
    keys = _indexer_keys(heads, budget=2048) | {"context_length": 163840}
    return Contents(architecture, model.keys | keys, model.tensors | tensors)


def deepseek4(ratios: list[int], sizes: Sizes = DEEPSEEK_V4_FLASH, hash_layers: int = 1) -> Contents:
    """A layer for each compression ratio, where 0 is a window alone. The first layers route by token id."""
    hidden, heads, rank, width = sizes.hidden, sizes.heads, sizes.query_rank, sizes.expert_width
    keys = sizes.keys() | {
        "context_length": 1048576,
        "embedding_length_out": 4 * hidden,
        "attention.head_count_kv": 1,
        "attention.key_length": 512,
        "attention.value_length": 512,
        "attention.q_lora_rank": rank,
        "attention.sliding_window": 128,
        "attention.output_group_count": 8,
        "attention.output_lora_rank": 1024,
        "attention.compress_ratios": ratios,
        "attention.compress_rope_freq_base": 1.6e5,
        **_indexer_keys(heads=64, budget=512),
        "rope.dimension_count": 64,
        "rope.freq_base": 1e4,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 16.0,
        "rope.scaling.original_context_length": 65536,
        "rope.scaling.yarn_beta_fast": 32.0,
        "rope.scaling.yarn_beta_slow": 1.0,
        **_SINKHORN_KEYS,
        "hash_layer_count": hash_layers,
        "expert_shared_count": 1,
        "expert_weights_scale": 1.5,
        "expert_weights_norm": True,
        "expert_gating_func": 4,  # the square root of softplus
        **_clamp_keys(len(ratios)),
    }

    def compressor(name: str, ratio: int, row: int) -> dict[str, Tensor]:
        projected = 2 * row if ratio == 4 else row  # groups of 4 overlap
        return {
            f"{name}_compressor_kv": Tensor("Q8_0", (projected, hidden)),
            f"{name}_compressor_gate": Tensor("Q8_0", (projected, hidden)),
            f"{name}_compressor_ape": Tensor("F32", (ratio, projected)),
            f"{name}_compressor_norm": _norm(row),
        }

    def distinct_experts(random: np.random.Generator) -> np.ndarray:
        return random.random((sizes.vocabulary, sizes.experts)).argsort()[:, : sizes.active_experts]

    common = {
        **_norms(hidden, "attn_norm", "ffn_norm"),
        **_sinkhorn_streams(hidden),
        "attn_q_a": Tensor("Q8_0", (rank, hidden)),
        "attn_q_a_norm": _norm(rank),
        "attn_q_b": Tensor("Q8_0", (heads * 512, rank)),
        "attn_kv": Tensor("Q8_0", (512, hidden)),
        "attn_kv_a_norm": _norm(512),
        "attn_sinks": Tensor("F32", (heads,)),
        "attn_output_a": Tensor("Q8_0", (8 * 1024, heads * 512 // 8)),
        "attn_output_b": Tensor("Q8_0", (hidden, 8 * 1024)),
        "ffn_gate_inp": Tensor("BF16", (sizes.experts, hidden)),
        **_mlp("_shexp", (), width, hidden, "Q8_0", "Q8_0"),
        **_mlp("_exps", (sizes.experts,), width, hidden, "MXFP4", "MXFP4"),
    }
    indexer = {"indexer.attn_q_b": Tensor("Q8_0", (64 * 128, rank)), "indexer.proj": Tensor("Q8_0", (64, hidden))}
    compressors = {
        0: {},
        4: compressor("attn", 4, 512) | compressor("indexer", 4, 128) | indexer,
        128: compressor("attn", 128, 512),
    }
    by_token = {"ffn_gate_tid2eid": Tensor("I32", (sizes.vocabulary, sizes.active_experts), values=distinct_experts)}
    by_score = {"exp_probs_b.bias": Tensor("F32", (sizes.experts,))}
    layers = [
        common | compressors[ratio] | (by_token if index < hash_layers else by_score)
        for index, ratio in enumerate(ratios)
    ]
    model = _model("deepseek4", keys, layers, sizes)
    for name in ("token_embd.weight", "output.weight"):
        model.tensors[name] = model.tensors[name]._replace(type="Q8_0")
    model.tensors |= {
        "output_hc_fn.weight": Tensor("F32", (4, 4 * hidden)),
        "output_hc_base.weight": Tensor("F32", (4,)),
        "output_hc_scale.weight": _norm(1, 0.25),
    }
    return model


def qwen4exp(layers: int, sizes: Sizes = QWEN38_FLASH_NEXT, ngram_rows: int = 20_000_000) -> Contents:
    """Three gated delta nets to one indexed layer. The second adds n-grams: 16 heads of about `ngram_rows` rows."""
    hidden, heads, width, streams = sizes.hidden, sizes.heads, sizes.expert_width, 4 * sizes.hidden
    recurrent = [index % 4 != 3 for index in range(layers)]
    primes = [sympy.nextprime(ngram_rows - 1, head + 1) for head in range(16)]
    keys = (
        sizes.keys()
        | {
            "context_length": 262144,
            "full_attention_interval": 4,
            "attention.recurrent_layers": recurrent,
            "attention.compress_ratios": [0 if each else 4 for each in recurrent],
            "attention.head_count_kv": 2,
            "attention.key_length": 256,
            "attention.value_length": 256,
            **_indexer_keys(heads=4, budget=2048),
            "rope.freq_base": 1e7,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "expert_shared_feed_forward_length": width,
            "ssm.conv_kernel": 4,
            "ssm.state_size": 128,
            "ssm.group_count": 16,
            "ssm.time_step_rank": 48,
            "ssm.inner_size": 6144,
            "hyper_connection.count": 4,
            "hyper_connection.low_rank": 320,
            "embedding_length_per_layer_input": hidden // 16,
            "ple.layers": [1],
            "ple.ngram_size": 3,
            "ple.heads_per_ngram": 8,
            "ple.conv_kernel": 4,
            "ple.eos_token_id": 0,
            "ple.layer_multipliers": [23703573157769, 20109073645365, 8052911324071],  # any odd numbers of 45 bits
            "ple.head_offsets": [0, *accumulate(primes[:-1])],
            "ple.head_vocab_sizes": primes,
        }
    )

    def mixer(name: str, down: str, rows: int) -> dict[str, Tensor]:
        # The rank of 320 is no multiple of 256, so llama.cpp's quantizer falls back to blocks of 32.
        return {
            f"{name}_norm": _norm(streams),
            f"{name}_{down}": Tensor("Q4_K", (rows, streams)),
            f"{name}_up": Tensor("Q5_0", (streams, 320)),
        }

    attention = {
        "attn_q": Tensor("Q4_K", (2 * heads * 256, hidden)),  # with the output gate
        "attn_k": Tensor("Q4_K", (2 * 256, hidden)),
        "attn_v": Tensor("Q6_K", (2 * 256, hidden)),
        "attn_output": Tensor("Q4_K", (hidden, heads * 256)),
        **_norms(256, "attn_q_norm", "attn_k_norm"),
        "indexer.q_proj": Tensor("BF16", (4 * 128, hidden)),
        "indexer.k_proj": Tensor("BF16", (128, hidden)),
        **_norms(128, "indexer.q_norm", "indexer.k_norm"),
    }
    delta_net = {
        "attn_qkv_gate": Tensor("Q4_K", (10240 + 6144, hidden)),
        "ssm_beta_alpha": Tensor("Q4_K", (2 * 48, hidden)),
        "ssm_out": Tensor("Q4_K", (hidden, 6144)),
        "ssm_norm": _norm(128),
        "ssm_dt.bias": Tensor("F32", (48,)),
        "ssm_conv1d": Tensor("F32", (10240, 4), deviation=0.4),
        "ssm_a": Tensor("F32", (48,), values=lambda random: -np.exp(random.uniform(-4, 1, 48))),
    }
    ngrams = {
        "ple_key": Tensor("Q4_K", (streams, hidden)),
        "ple_value": Tensor("Q4_K", (hidden, hidden)),
        "ple_conv1d": Tensor("F32", (streams, 4), deviation=0.4),
        **_norms(streams, "ple_norm_key", "ple_norm_query", "ple_norm_conv"),
    }

    def layer(index: int) -> dict[str, Tensor]:
        down_type = "Q5_0" if index % 2 else "Q8_0"  # 640 is no multiple of 256 either
        return {
            **mixer("hc_attn", "down_inject", 320 + 4),
            **mixer("hc_ffn", "down_inject", 320 + 4),
            **(delta_net if recurrent[index] else attention),
            **(ngrams if index == 1 else {}),
            "ffn_gate_inp": Tensor("F32", (sizes.experts, hidden)),
            "ffn_gate_inp_shexp": Tensor("F32", (1, hidden)),
            **_mlp("_exps", (sizes.experts,), width, hidden, "Q4_K", down_type),
            **_mlp("_shexp", (), width, hidden, "Q4_K", down_type),
        }

    model = _model("qwen4exp", keys, [layer(index) for index in range(layers)], sizes)
    del model.tensors["output_norm.weight"]
    model.tensors |= {f"{name}.weight": tensor for name, tensor in mixer("output_hc", "down", 320).items()}
    table_shape = (math.ceil(sum(primes) / 128) * 128, hidden // 16)
    model.tensors["per_layer_token_embd.weight"] = Tensor("IQ4_NL", table_shape, deviation=1)
    return model


def glm5_next(layers: int, sizes: Sizes = GLM_53_FLASH, dense_layers: int = 0) -> Contents:
    """Three KDA layers to one with latent attention, which has no RoPE and whose indexer pools 4 tokens."""
    hidden, heads, inner = sizes.hidden, sizes.heads, sizes.heads * 128
    indexed = [index % 4 == 3 for index in range(layers)]
    model = deepseek2(layers, sizes, dense_layers, key_width=256, value_width=256, rotated=0)
    model = _with_indexers(model, "glm5-next", sizes, heads=32, layers=compress(range(layers), indexed))
    model.keys |= {
        "context_length": 1048576,
        "attention.head_count_kv": [int(each) for each in indexed],
        "attention.layer_norm_epsilon": 1e-6,
        "attention.indexer.kpool": 4,
        "attention.indexer.kpool_select_tail": True,
        "ssm.conv_kernel": 4,
        "kda.head_dim": 128,
        "kda.gate_lower_bound": -5.0,
        **_SINKHORN_KEYS,
        **_clamp_keys(layers),
    }
    kda = {
        **dict.fromkeys(("attn_q", "attn_k", "attn_v"), Tensor("Q4_K", (inner, hidden))),
        **{f"ssm_conv1d_{part}": Tensor("F32", (1, inner, 1, 4), deviation=0.4) for part in "qkv"},
        **{f"ssm_{gate}_a": Tensor("BF16", (128, hidden)) for gate in "fg"},
        **{f"ssm_{gate}_b": Tensor("BF16", (inner, 128)) for gate in "fg"},
        "ssm_beta": Tensor("BF16", (heads, hidden)),
        "ssm_dt.bias": Tensor("F32", (inner,)),
        "ssm_a": Tensor("F32", (heads,), values=lambda random: -np.exp(random.uniform(-4, 1, heads))),
        "ssm_norm": _norm(128),
        "attn_output": Tensor("Q4_K", (hidden, inner)),
    }
    pooling = {
        "indexer_compressor_gate": Tensor("F32", (128, hidden)),
        "indexer_compressor_ape": Tensor("F32", (4, 128)),
    }
    for index in range(layers):
        if not indexed[index]:
            latent = tuple(f"blk.{index}.attn_{part}_" for part in ("q", "k", "v", "kv"))
            model.tensors = {name: tensor for name, tensor in model.tensors.items() if not name.startswith(latent)}
        model.tensors |= _in_block(index, _sinkhorn_streams(hidden) | (pooling if indexed[index] else kda))
    return model


def minimax_m3(layers: int, sizes: Sizes = MINIMAX_M3, dense_layers: int = 0) -> Contents:
    """The dense layers have full attention. In the others, each KV head's indexer selects blocks of 128 tokens."""
    hidden, heads, width = sizes.hidden, sizes.heads, sizes.expert_width
    keys = sizes.keys() | {
        "context_length": 524288,
        "leading_dense_block_count": dense_layers,
        "attention.head_count_kv": 4,
        "attention.key_length": 128,
        "attention.value_length": 128,
        **_indexer_keys(heads=4, budget=16),
        "attention.indexer.block_size": 128,
        "attention.indexer.local_blocks": 1,
        "attention.indexer.types": [index >= dense_layers for index in range(layers)],
        "rope.dimension_count": 64,
        "rope.freq_base": 5e6,
        "expert_shared_count": 1,
        "expert_weights_scale": 2.0,
        "expert_weights_norm": True,
        "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
    }
    attention = {
        **_norms(hidden, "attn_norm", "ffn_norm"),
        "attn_q": Tensor("Q4_K", (heads * 128, hidden)),
        "attn_k": Tensor("Q4_K", (4 * 128, hidden)),
        "attn_v": Tensor("Q6_K", (4 * 128, hidden)),
        "attn_output": Tensor("Q4_K", (hidden, heads * 128)),
        **_norms(128, "attn_q_norm", "attn_k_norm"),
    }
    dense = _mlp("", (), sizes.dense_width, hidden, "Q4_K", "Q6_K")
    sparse = {
        "indexer.q_proj": Tensor("F32", (4 * 128, hidden)),
        "indexer.k_proj": Tensor("F32", (128, hidden)),
        **_norms(128, "indexer.q_norm", "indexer.k_norm"),
        "ffn_gate_inp": Tensor("F32", (sizes.experts, hidden)),
        "exp_probs_b.bias": Tensor("F32", (sizes.experts,)),
        **_mlp("_shexp", (), width, hidden, "Q4_K", "Q6_K"),
        **_mlp("_exps", (sizes.experts,), width, hidden, "Q4_K", "Q6_K"),
    }
    blocks = [attention | (dense if index < dense_layers else sparse) for index in range(layers)]
    return _model("minimax-m3", keys, blocks, sizes)


def gptoss(layers: int, sizes: Sizes = GPT_OSS_20B) -> Contents:
    hidden, heads, experts, width = sizes.hidden, sizes.heads, sizes.experts, sizes.expert_width
    keys = sizes.keys() | {
        "context_length": 131072,
        "attention.head_count_kv": 8,
        "attention.key_length": 64,
        "attention.value_length": 64,
        "attention.sliding_window": 128,
        "rope.freq_base": 1.5e5,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }
    weights = {
        "attn_q": Tensor("Q8_0", (heads * 64, hidden)),
        "attn_k": Tensor("Q8_0", (8 * 64, hidden)),
        "attn_v": Tensor("Q8_0", (8 * 64, hidden)),
        "attn_output": Tensor("Q8_0", (hidden, heads * 64)),
        "ffn_gate_inp": Tensor("F32", (experts, hidden)),
        **_mlp("_exps", (experts,), width, hidden, "MXFP4", "MXFP4"),
    }
    biases = {f"{name}.bias": Tensor("F32", weight.shape[:-1]) for name, weight in weights.items()}
    layer = weights | biases | _norms(hidden, "attn_norm", "post_attention_norm")
    model = _model("gpt-oss", keys, [layer | {"attn_sinks": Tensor("F32", (heads,))}] * layers, sizes)
    model.tensors["token_embd.weight"] = Tensor("Q8_0", (sizes.vocabulary, hidden), deviation=16)
    model.tensors["output.weight"] = Tensor("Q8_0", (sizes.vocabulary, hidden))
    return model


def qwen35moe(layers: int, sizes: Sizes = QWEN35_35B, has_mtp: bool = False) -> Contents:
    """Three gated delta nets to one attention layer. The MTP head is one more attention layer, with its inputs."""
    hidden, heads, width = sizes.hidden, sizes.heads, sizes.expert_width
    keys = sizes.keys() | {
        "context_length": 262144,
        "full_attention_interval": 4,
        "attention.head_count_kv": 2,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "expert_shared_feed_forward_length": width,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 32,
        "ssm.inner_size": 4096,
    }
    attention = {
        "attn_q": Tensor("Q4_K", (2 * heads * 256, hidden)),  # with the output gate
        "attn_k": Tensor("Q4_K", (2 * 256, hidden)),
        "attn_v": Tensor("Q6_K", (2 * 256, hidden)),
        "attn_output": Tensor("Q4_K", (hidden, heads * 256)),
        **_norms(256, "attn_q_norm", "attn_k_norm"),
    }
    delta_net = {
        "attn_gate": Tensor("Q4_K", (4096, hidden)),
        "ssm_alpha": Tensor("Q4_K", (32, hidden)),
        "ssm_beta": Tensor("Q4_K", (32, hidden)),
        "ssm_out": Tensor("Q4_K", (hidden, 4096)),
        "ssm_norm": _norm(128),
        "ssm_dt.bias": Tensor("F32", (32,)),
        "ssm_conv1d": Tensor("F32", (8192, 4), deviation=0.4),
        "ssm_a": Tensor("F32", (32,), values=lambda random: -np.exp(random.uniform(-4, 1, 32))),
    }

    def layer(index: int) -> dict[str, Tensor]:
        rich, has_attention = "Q4_K" if index % 2 else "Q6_K", index % 4 == 3 or index == layers
        return {
            **_norms(hidden, "attn_norm", "post_attention_norm"),
            **(attention if has_attention else {"attn_qkv": Tensor(rich, (8192, hidden))} | delta_net),
            "ffn_gate_inp": Tensor("F32", (sizes.experts, hidden)),
            "ffn_gate_inp_shexp": Tensor("F32", (hidden,)),
            **_mlp("_exps", (sizes.experts,), width, hidden, "Q4_K", rich),
            **_mlp("_shexp", (), width, hidden, "Q4_K", rich),
        }

    blocks = [layer(index) for index in range(layers)]
    if has_mtp:
        keys["nextn_predict_layers"] = 1
        norms = _norms(hidden, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
        blocks.append(layer(layers) | norms | {"nextn.eh_proj": Tensor("Q8_0", (hidden, 2 * hidden))})
    return _model("qwen35moe", keys, blocks, sizes)


def gemma4(layers: int, sizes: Sizes = GEMMA4_26B) -> Contents:
    """Five sliding layers to a global one, whose values come from its keys."""
    hidden, heads, experts, width = sizes.hidden, sizes.heads, sizes.experts, sizes.expert_width
    slides = [index % 6 != 5 for index in range(layers)]
    keys = sizes.keys() | {
        "context_length": 262144,
        "embedding_length_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        "attention.shared_kv_layers": 0,
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": slides,
        "attention.head_count_kv": [8 if each else 2 for each in slides],
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key: 512, f"{key}_swa": 256}

    def layer(index: int) -> dict[str, Tensor]:
        kv_heads, head = (8, 256) if slides[index] else (2, 512)
        # Neither MLP's width is a multiple of 256, so llama.cpp's quantizer falls back to blocks of 32.
        value_type, down_type = ("Q4_K", "Q5_0") if index % 2 else ("Q6_K", "Q8_0")
        return {
            **_norms(hidden, "attn_norm", "post_attention_norm", "ffn_norm", "pre_ffw_norm_2"),
            **_norms(hidden, "post_ffw_norm", "post_ffw_norm_1", "post_ffw_norm_2"),
            "attn_q": Tensor("Q4_K", (heads * head, hidden)),
            "attn_k": Tensor("Q4_K", (kv_heads * head, hidden)),
            **({"attn_v": Tensor(value_type, (kv_heads * head, hidden))} if slides[index] else {}),
            "attn_output": Tensor("Q4_K", (hidden, heads * head)),
            "attn_q_norm": _norm(head),
            "attn_k_norm": _norm(head, head**-0.5),  # the model has no other scale for its scores
            **_mlp("", (), sizes.dense_width, hidden, "Q4_K", down_type),
            "ffn_gate_inp": Tensor("F32", (experts, hidden)),
            "ffn_gate_inp.scale": _norm(hidden, hidden**0.5),  # which the router divides by
            "ffn_gate_up_exps": Tensor("Q4_K", (experts, 2 * width, hidden)),
            "ffn_down_exps": Tensor(down_type, (experts, hidden, width)),
            "ffn_down_exps.scale": Tensor("F32", (experts,), mean=1),
            "layer_output_scale": _norm(1),
        }

    model = _model("gemma4", keys, [layer(index) for index in range(layers)], sizes)
    del model.tensors["output.weight"]
    model.tensors |= {
        "token_embd.weight": Tensor("Q6_K", (sizes.vocabulary, hidden), deviation=4 / hidden**0.5),
        # With positive weights here, the tied head would repeat its input token, and so choose the same experts.
        "output_norm.weight": Tensor("F32", (hidden,), deviation=0.25),
        "rope_freqs.weight": Tensor("F32", (256,), values=lambda _: np.repeat([1, 1e30], [64, 192])),
    }
    return model


def nemotron_h_moe(layers: int, sizes: Sizes = NEMOTRON3_NANO) -> Contents:
    """Each layer is Mamba-2 (M), experts without a gate (E) or attention (*)."""
    hidden, heads, experts, width = sizes.hidden, sizes.heads, sizes.experts, sizes.expert_width
    pattern = ("MEMEM*E" * layers)[:layers]
    keys = sizes.keys() | {
        "context_length": 262144,
        "feed_forward_length": [width if kind == "E" else 0 for kind in pattern],
        "attention.head_count_kv": [2 if kind == "*" else 0 for kind in pattern],
        "attention.key_length": 128,
        "attention.value_length": 128,
        "attention.layer_norm_epsilon": 1e-6,
        "expert_shared_feed_forward_length": 2 * width,
        "expert_shared_count": 1,
        "expert_weights_norm": True,
        "expert_weights_scale": 2.5,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 8,
        "ssm.time_step_rank": 64,
        "ssm.inner_size": 4096,
    }
    # Only the mixers' inner width is a multiple of 256. Elsewhere llama.cpp's quantizer falls back to blocks of 32.
    mamba = {
        "ssm_in": Tensor("Q5_0", (4096 + 6144 + 64, hidden)),
        "ssm_conv1d": Tensor("F32", (6144, 4), deviation=0.4),
        "ssm_conv1d.bias": Tensor("F32", (6144,)),
        "ssm_dt.bias": Tensor("F32", (64,), deviation=1, mean=-4),
        "ssm_a": Tensor("F32", (64, 1), values=lambda random: -random.uniform(1, 16, (64, 1))),
        "ssm_d": Tensor("F32", (64, 1), mean=1),
        "ssm_norm": Tensor("F32", (8, 512), deviation=0, mean=1),
        "ssm_out": Tensor("Q4_K", (hidden, 4096)),
    }
    attention = {
        "attn_q": Tensor("Q5_0", (heads * 128, hidden)),
        "attn_k": Tensor("Q5_0", (2 * 128, hidden)),
        "attn_v": Tensor("Q8_0", (2 * 128, hidden)),
        "attn_output": Tensor("Q4_K", (hidden, heads * 128)),
    }

    def moe(index: int) -> dict[str, Tensor]:
        down_type = "Q5_0" if index % 2 else "Q8_0"
        return {
            "ffn_gate_inp": Tensor("F32", (experts, hidden)),
            "exp_probs_b.bias": Tensor("F32", (experts,), deviation=0.002),
            "ffn_up_exps": Tensor("Q5_0", (experts, width, hidden)),
            "ffn_down_exps": Tensor(down_type, (experts, hidden, width)),
            "ffn_up_shexp": Tensor("Q5_0", (2 * width, hidden)),
            "ffn_down_shexp": Tensor(down_type, (hidden, 2 * width)),
        }

    mixers = [{"M": mamba, "*": attention, "E": moe(index)}[kind] for index, kind in enumerate(pattern)]
    model = _model("nemotron_h_moe", keys, [_norms(hidden, "attn_norm") | mixer for mixer in mixers], sizes)
    for name, kind in (("token_embd.weight", "Q5_0"), ("output.weight", "Q8_0")):
        model.tensors[name] = model.tensors[name]._replace(type=kind)
    return model


def write(model: Contents, path: Path, pool: Pool | None = None) -> None:
    """With one tensor in memory at a time. By default, ggml makes the blocks."""
    writer, random = write_header(model, path), np.random.default_rng(0)
    for tensor in model.tensors.values():
        writer.write_tensor_data(_draw(tensor, random, pool or _pool))
    writer.close()


def write_header(model: Contents, path: Path) -> gguf.GGUFWriter:
    """The writer is left open for the tensors' data."""
    writer = model.writer_with_keys(path)
    for name, field in writer.kv_data[0].items():
        if name.endswith(_WIDE_KEYS):
            field.sub_type = gguf.GGUFValueType.UINT64
    for name, tensor in model.tensors.items():
        kind = gguf.GGMLQuantizationType[tensor.type]
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer


def _model(architecture: str, keys: dict, layers: list[dict[str, Tensor]], sizes: Sizes) -> Contents:
    hidden, vocabulary = sizes.hidden, sizes.vocabulary
    tensors = {
        # Large embeddings keep tokens distinct through the layers, so routing stays spread out.
        "token_embd.weight": Tensor("Q4_K", (vocabulary, hidden), deviation=4),
        "output.weight": Tensor("Q6_K", (vocabulary, hidden)),
        "output_norm.weight": _norm(hidden),
    }
    for index, layer in enumerate(layers):
        tensors |= _in_block(index, layer)
    common = {
        "block_count": len(layers),
        "embedding_length": hidden,
        "vocab_size": vocabulary,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    return Contents(architecture, keys | common, tensors)


def _in_block(index: int, layer: dict[str, Tensor]) -> dict[str, Tensor]:
    whole = {name if name.endswith(_WHOLE_NAMES) else f"{name}.weight": tensor for name, tensor in layer.items()}
    return {f"blk.{index}.{name}": tensor for name, tensor in whole.items()}


def _norm(width: int, weight: float = 1) -> Tensor:
    return Tensor("F32", (width,), deviation=0, mean=weight)


def _norms(width: int, *names: str) -> dict[str, Tensor]:
    return dict.fromkeys(names, _norm(width))


def _indexer_keys(heads: int, budget: int) -> dict[str, int]:
    return {
        "attention.indexer.head_count": heads,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": budget,
    }


def _clamp_keys(layers: int) -> dict[str, list[float]]:
    return {"swiglu_clamp_exp": [10.0] * layers, "swiglu_clamp_shexp": [10.0] * layers}


def _sinkhorn_streams(hidden: int) -> dict[str, Tensor]:
    mixer = {"fn": Tensor("F32", (24, 4 * hidden)), "base": Tensor("F32", (24,)), "scale": _norm(3, 0.25)}
    return {f"hc_{block}_{name}": tensor for block in ("attn", "ffn") for name, tensor in mixer.items()}


def _mlp(
    suffix: str, experts: tuple[int, ...], width: int, hidden: int, up_type: str, down_type: str
) -> dict[str, Tensor]:
    up, down = Tensor(up_type, (*experts, width, hidden)), Tensor(down_type, (*experts, hidden, width))
    return {f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up, f"ffn_down{suffix}": down}


def _draw(tensor: Tensor, random: np.random.Generator, pool: Pool) -> np.ndarray:
    """Quantizing billions of weights would take hours, so their blocks come from a pool."""
    if tensor.values:
        return tensor.values(random).astype(np.int32 if tensor.type == "I32" else np.float32)
    kind = gguf.GGMLQuantizationType[tensor.type]
    columns = max(gguf.GGML_QUANT_SIZES[kind][0], math.gcd(32, tensor.shape[-1]))
    picks = random.integers(POOL_PIECES, size=math.prod(tensor.shape) // columns)
    return pool(kind, columns, tensor.mean, tensor.deviation).take(picks, axis=0)


@cache
def _pool(kind: gguf.GGMLQuantizationType, columns: int, mean: float, deviation: float) -> np.ndarray:
    """Rows of normal values, as ggml itself quantizes them."""
    import llama_cpp

    ggml = ctypes.CDLL(str(next(Path(llama_cpp.__file__).with_name("lib").glob("libggml-base.*"))))
    ggml.ggml_quantize_requires_imatrix.restype = ctypes.c_bool
    ggml.ggml_quantize_chunk.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    values = np.random.default_rng(0).normal(mean, deviation, (POOL_PIECES, columns)).astype(np.float32)
    pool = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    importance = np.ones(columns, np.float32)
    weighted = importance.ctypes.data if ggml.ggml_quantize_requires_imatrix(kind) else None
    ggml.ggml_quantize_chunk(kind, values.ctypes.data, pool.ctypes.data, 0, POOL_PIECES, columns, weighted)
    return pool
