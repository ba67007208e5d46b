"""The config values that say how tokens choose their experts."""

from gguf import ExpertGatingFuncType
from transformers import PreTrainedConfig

from ktransformers.families.base import Values
from ktransformers.families.metadata import Metadata

SOFTMAX, SIGMOID = ExpertGatingFuncType.SOFTMAX.value, ExpertGatingFuncType.SIGMOID.value
SQRT_SOFTPLUS = 4  # newer than the gguf package may be
EXPERT_COUNT_NAMES = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")  # a config has one
ACTIVE_COUNT_NAMES = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")


def expert_count(config: PreTrainedConfig) -> int | None:
    return _most(config, EXPERT_COUNT_NAMES)


def active_experts(config: PreTrainedConfig) -> int | None:
    """How many a token chooses."""
    return _most(config, ACTIVE_COUNT_NAMES)


def _most(config: PreTrainedConfig, names: tuple[str, ...]) -> int | None:
    """Some configs have a list, with a count for each layer."""
    count = next(filter(None, (getattr(config.get_text_config(), name, None) for name in names)), None)
    return max(count) if isinstance(count, list | tuple) else count


def expert_counts(metadata: Metadata, count_name: str, gating: int = SOFTMAX) -> Values:
    """`gating` is what the stock router applies."""
    metadata.expect("expert_gating_func", gating, 0)
    experts = metadata.count("expert_count")
    return {count_name: experts, "num_experts_per_tok": metadata.count("expert_used_count", most=experts)}


def grouped_experts(metadata: Metadata, gating: int, normalizes: bool) -> Values:
    """DeepSeek's routed experts. `normalizes` is for files that do not say."""
    values = expert_counts(metadata, "n_routed_experts", gating)
    experts, chosen = values.values()
    groups = metadata.count("expert_group_count", 1)
    if experts % groups or (groups > 1 and experts // groups < 2):
        raise metadata.invalid("expert_group_count", f"a number of equal groups, of two or more of {experts} experts")
    top_groups = metadata.count("expert_group_used_count", most=groups) if groups > 1 else 1
    if top_groups * (experts // groups) < chosen:
        raise metadata.invalid("expert_group_used_count", f"enough groups to choose {chosen} experts from")
    return values | {
        "n_group": groups,
        "topk_group": top_groups,
        "moe_intermediate_size": metadata.count("expert_feed_forward_length"),
        "routed_scaling_factor": metadata.number("expert_weights_scale", 1.0),
        "norm_topk_prob": metadata.flag("expert_weights_norm", normalizes),
    }


def mlp_layer_types(metadata: Metadata) -> list[str]:
    dense_layers = metadata.count("leading_dense_block_count", 0)
    return ["dense" if layer < dense_layers else "sparse" for layer in range(metadata.layers)]


def deepseek_style_experts(metadata: Metadata, gating: int) -> Values:
    """Dense layers first, then routed experts in groups beside shared ones."""
    dense_layers = metadata.count("leading_dense_block_count", 0)
    return grouped_experts(metadata, gating, normalizes=False) | {
        "first_k_dense_replace": dense_layers,
        "intermediate_size": metadata.count("feed_forward_length", None if dense_layers else 1),
        "n_shared_experts": metadata.count("expert_shared_count"),
    }
