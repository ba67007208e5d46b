"""MiniMax-M2."""

from ktransformers.families.base import Family, StockModule, Values
from ktransformers.families.layers import Moe
from ktransformers.families.metadata import Metadata
from ktransformers.families.routing import SIGMOID, expert_counts
from ktransformers.runtime.experts.backend import RouterConfig


class MiniMaxM2(Family):
    model_type = "minimax_m2"
    architecture = "minimax-m2"
    rotates_part_of_head = True
    names = Family.names | {"mlp.e_score_correction_bias": "exp_probs_b.bias"}

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        metadata.expect("expert_weights_norm", True)
        values = super().config_values(metadata) | expert_counts(metadata, "num_local_experts", SIGMOID)
        return values | {"intermediate_size": metadata.count("expert_feed_forward_length")}

    @classmethod
    def mend_config(cls, values: Values) -> Values:
        return with_rotary_factor(values)

    @classmethod
    def moe(cls, block: StockModule) -> Moe:
        config = RouterConfig(block.gate.top_k, "sigmoid")
        return Moe(block.experts, block.gate, config, block.e_score_correction_bias)


def with_rotary_factor(values: Values) -> Values:
    """Some versions of transformers overlook `rotary_dim`, and would rotate the whole head."""
    rotated, width = values.get("rotary_dim"), values.get("head_dim")
    if isinstance(rotated, int) and isinstance(width, int) and width > 0:
        return {"partial_rotary_factor": rotated / width} | values
    return values
