"""DeepSeek-V2, V3 and R1, and Kimi-K2, which is V3 at another size."""

import re
from typing import ClassVar

from ktransformers.errors import KTransformersError, warn
from ktransformers.families.base import Family, StockModule, Values
from ktransformers.families.layers import LatentAttention, Moe
from ktransformers.families.metadata import Metadata, rope_parameters
from ktransformers.families.routing import SIGMOID, SOFTMAX, deepseek_style_experts
from ktransformers.runtime.experts.backend import RouterConfig
from ktransformers.runtime.program import Pairing
from ktransformers.weights import views
from ktransformers.weights.tensor import LazyTensor

_GLM_VOCABULARY = 154880
_KIMI_K2_EXPERTS = (384, 8)
_V3_2 = re.compile(r"deepseek[-_ ]?v3\.2", re.IGNORECASE)

# V3 stores its MTP head as one more layer, and GLM has copied that.
TRAILING_MTP_LAYER = {
    "layer": "layers.{layers}",
    "enorm": "layers.{layers}.enorm",
    "hnorm": "layers.{layers}.hnorm",
    "eh_proj": "layers.{layers}.eh_proj",
    "norm": "layers.{layers}.shared_head.norm",
    "embed_tokens": "layers.{layers}.embed_tokens",
    "lm_head": "layers.{layers}.shared_head.head",
}


class MLAFamily(Family):
    """How GGUF describes multi-head latent attention and lays it out, in any architecture."""

    names = Family.names | {
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": "attn_kv_b",
    }

    @classmethod
    def rotated_width(cls, metadata: Metadata) -> int:
        return metadata.count("rope.dimension_count")

    @classmethod
    def attention_values(cls, metadata: Metadata) -> Values:
        # Files with split keys and values give the usual head keys to the latent, as if it were one wide head.
        suffix = "_mla" if "attention.key_length_mla" in metadata else ""
        key_width = metadata.count(f"attention.key_length{suffix}")
        rotated = cls.rotated_width(metadata)
        if rotated % 2 or rotated >= key_width:
            raise metadata.invalid("rope.dimension_count", f"even, and less than the head's width of {key_width}")
        heads = metadata.count("attention.head_count")
        return {
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "q_lora_rank": metadata.count("attention.q_lora_rank") if metadata.has_tensor("attn_q_a.weight") else None,
            "kv_lora_rank": metadata.count("attention.kv_lora_rank"),
            "qk_nope_head_dim": key_width - rotated,
            "qk_rope_head_dim": rotated,
            "v_head_dim": metadata.count(f"attention.value_length{suffix}"),
            "attention_bias": metadata.has_tensor("attn_output.bias"),
        }

    def read(self, block: str, name: str) -> LazyTensor:
        if name != "attn_kv_b.weight":
            return super().read(block, name)
        if block + name in self.file.tensors:
            self.unused -= {f"{block}attn_k_b.weight", f"{block}attn_v_b.weight"}  # some files hold both layouts
            return self.stored(block + name)
        # Keys are [heads, rank, nope], ready to be absorbed into the query; values are [heads, v, rank].
        rank = self.config.kv_lora_rank
        keys = self._by_head(f"{block}attn_k_b.weight", rank, self.config.qk_nope_head_dim)
        values = self._by_head(f"{block}attn_v_b.weight", self.config.v_head_dim, rank)
        heads = views.Joined([views.transpose(keys), values], dim=1)
        return views.Reshaped(heads, (heads.rows, heads.columns))

    def _by_head(self, name: str, rows: int, columns: int) -> LazyTensor:
        heads, tensor = self.config.num_attention_heads, self.stored(name)
        if tensor.shape == (heads * rows, columns):  # as ik_llama.cpp writes it
            return views.Reshaped(tensor, (heads, rows, columns))
        return self.checked(tensor, (heads, rows, columns))


class Deepseek2Family(MLAFamily):
    """What the families of the architecture deepseek2 share, and those that have added an indexer to it."""

    architecture = "deepseek2"
    gating: ClassVar[int]
    optional = ("exp_probs_b.bias",)

    # Older files have no keys for expert groups. (experts, chosen) to the maker's (groups, chosen groups).
    true_groups: ClassVar[dict[tuple[int, int], tuple[int, int]]] = {}

    @classmethod
    def describes(cls, metadata: Metadata) -> bool:
        # Only sigmoid routers have the bias.
        implied = SIGMOID if metadata.has_tensor("exp_probs_b.bias") else SOFTMAX
        return cls.gating == (metadata.choice("expert_gating_func", (0, SOFTMAX, SIGMOID), 0) or implied)

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        values = super().config_values(metadata) | deepseek_style_experts(metadata, cls.gating)
        groups = cls.true_groups.get((values["n_routed_experts"], values["num_experts_per_tok"]))
        if groups and "expert_group_count" not in metadata:
            values["n_group"], values["topk_group"] = groups
            warn(
                f"{metadata.file} has no deepseek2.expert_group_count. Its experts are those of {cls.model_type}, "
                f"so they are routed as in that model: in {groups[0]} groups, of which the top {groups[1]} are used."
            )
        return values

    @classmethod
    def attention_values(cls, metadata: Metadata) -> Values:
        values = super().attention_values(metadata)
        rope = rope_parameters(metadata, values["qk_rope_head_dim"])
        tenth = metadata.number("rope.scaling.yarn_log_multiplier", 0.0)
        if tenth and rope["rope_type"] == "yarn":
            rope["mscale"] = rope["mscale_all_dim"] = round(10 * tenth, 6)
        return values | {"rope_parameters": rope}

    @classmethod
    def attention(cls, layer: StockModule) -> LatentAttention:
        is_interleaved = layer.self_attn.config.rope_interleave
        return LatentAttention(layer.self_attn, Pairing.NEIGHBOURS_TO_HALVES if is_interleaved else Pairing.HALVES)

    @classmethod
    def moe(cls, block: StockModule) -> Moe:
        return deepseek_v3_moe(block)


class DeepseekV2(Deepseek2Family):
    model_type = "deepseek_v2"
    gating = SOFTMAX
    true_groups: ClassVar = {(160, 6): (8, 3)}

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        metadata.expect("expert_weights_norm", False)
        values = super().config_values(metadata)
        return values | {"topk_method": "group_limited_greedy" if values["n_group"] > 1 else "greedy"}

    @classmethod
    def attention(cls, layer: StockModule) -> LatentAttention:
        return LatentAttention(layer.self_attn, Pairing.NEIGHBOURS)

    @classmethod
    def moe(cls, block: StockModule) -> Moe:
        gate = block.gate
        groups = (gate.num_group, gate.topk_group) if gate.topk_method == "group_limited_greedy" else (1, 1)
        config = RouterConfig(gate.top_k, "softmax", False, gate.routed_scaling_factor, *groups)
        return Moe(block.experts, gate, config, shared_expert=getattr(block, "shared_experts", None))


class DeepseekV3(Deepseek2Family):
    model_type = "deepseek_v3"
    aliases = ("kimi_k2", "kimi_k25")
    gating = SIGMOID
    true_groups: ClassVar = {(256, 8): (8, 4)}
    mtp_names = TRAILING_MTP_LAYER

    @classmethod
    def describes(cls, metadata: Metadata) -> bool:
        return super().describes(metadata) and not is_glm(metadata)

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        if _V3_2.search(name := str(metadata.file.metadata.get("general.name"))):
            raise KTransformersError(
                f"{metadata.file} holds {name} as deepseek2, without the tensors of its indexer. It would run with "
                "dense attention, which is another model past 2,048 tokens. Use a file whose architecture is "
                "deepseek32, or accept that by putting DeepSeek-V3's config.json beside it."
            )
        values = super().config_values(metadata)
        rope, key = values["rope_parameters"], "rope.scaling.yarn_beta_fast"
        if rope["rope_type"] == "yarn" and key not in metadata and _is_kimi_k2(metadata, values):
            rope["beta_fast"] = 1.0
            warn(f"{metadata.file} has no deepseek2.{key}. Its experts are those of Kimi-K2, so it is taken as 1.")
        return values


def deepseek_v3_moe(block: StockModule) -> Moe:
    """Many later models have copied it: sigmoid scores with a bias, experts in groups, and perhaps a shared one."""
    gate, shared = block.gate, getattr(block, "shared_experts", None)
    groups = gate.num_group, gate.topk_group, 2 if gate.topk_group < gate.num_group else 1
    config = RouterConfig(gate.top_k, "sigmoid", bool(gate.norm_topk_prob), gate.routed_scaling_factor, *groups)
    return Moe(block.experts, gate, config, gate.e_score_correction_bias, shared)


def _is_kimi_k2(metadata: Metadata, values: Values) -> bool:
    """K2.5 and later have the same sizes but YaRN's default betas. Only their tokens for images tell them apart."""
    has_experts = (values["n_routed_experts"], values["num_experts_per_tok"]) == _KIMI_K2_EXPERTS
    tokens = metadata.file.metadata.get("tokenizer.ggml.tokens")
    return has_experts and not (isinstance(tokens, list) and "<|media_pad|>" in tokens)


def is_glm(metadata: Metadata) -> bool:
    """GLM's "lite" computes what V3 does. Only the vocabulary tells them apart."""
    return metadata.file.metadata.get("tokenizer.ggml.pre") == "glm4" or metadata.vocabulary == _GLM_VOCABULARY
