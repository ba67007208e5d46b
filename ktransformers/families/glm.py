"""GLM-4 MoE (GLM-4.5 to 4.7), and its "lite" with latent attention (GLM-4.7-Flash)."""

from ktransformers.families.base import Family, StockModule, Values
from ktransformers.families.deepseek import TRAILING_MTP_LAYER, Deepseek2Family, deepseek_v3_moe, is_glm
from ktransformers.families.layers import Moe
from ktransformers.families.metadata import Metadata
from ktransformers.families.routing import SIGMOID, deepseek_style_experts, mlp_layer_types


class Glm4Moe(Family):
    model_type = "glm4_moe"
    architecture = "glm4moe"
    rotates_part_of_head = True
    names = Family.names | {"post_attention_layernorm": "post_attention_norm"}
    mtp_names = TRAILING_MTP_LAYER

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        return {
            **super().config_values(metadata),
            **deepseek_style_experts(metadata, SIGMOID),
            "attention_bias": metadata.has_attention_bias,
            "use_qk_norm": metadata.has_tensor("attn_q_norm.weight"),
        }

    @classmethod
    def moe(cls, block: StockModule) -> Moe:
        return deepseek_v3_moe(block)


class Glm4MoeLite(Deepseek2Family):
    model_type = "glm4_moe_lite"
    gating = SIGMOID
    mtp_names = TRAILING_MTP_LAYER

    @classmethod
    def describes(cls, metadata: Metadata) -> bool:
        return super().describes(metadata) and is_glm(metadata)

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        values = super().config_values(metadata)
        del values["first_k_dense_replace"]
        return values | {"mlp_layer_types": mlp_layer_types(metadata)}
