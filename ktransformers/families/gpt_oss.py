"""OpenAI's gpt-oss."""

import torch

from ktransformers.families.base import Family, StockModule, Values, mapped
from ktransformers.families.layers import GroupedAttention, Moe
from ktransformers.families.metadata import Metadata
from ktransformers.families.routing import expert_counts
from ktransformers.runtime.experts.backend import RouterConfig
from ktransformers.weights import views
from ktransformers.weights.tensor import LazyTensor
from ktransformers.weights.views import Interleaved


class GptOss(Family):
    model_type = "gpt_oss"
    architecture = "gpt-oss"
    names = Family.names | {
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
        "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
        "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    }

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        values = super().config_values(metadata) | expert_counts(metadata, "num_local_experts")
        rope = values["rope_parameters"]
        if rope["rope_type"] == "yarn":
            rope.setdefault("truncate", False)  # as in every gpt-oss; older files have no key for it
        if metadata.number("rope.freq_base_swa", rope["rope_theta"]) != rope["rope_theta"]:
            raise metadata.inexpressible("rope.freq_base_swa")
        if (slides := metadata.listed("attention.sliding_window_pattern", metadata.layers)) is None:
            period = metadata.count("attention.sliding_window_pattern", 2)
            slides = [(layer + 1) % period for layer in range(metadata.layers)]
        return values | {
            "intermediate_size": metadata.count("expert_feed_forward_length"),
            "sliding_window": metadata.count("attention.sliding_window"),
            "layer_types": ["sliding_attention" if slides[i] else "full_attention" for i in range(metadata.layers)],
        }

    @classmethod
    def attention(cls, layer: StockModule) -> GroupedAttention:
        return GroupedAttention(layer.self_attn, window=cls.window(layer.self_attn), sinks=layer.self_attn.sinks)

    @classmethod
    def moe(cls, block: StockModule) -> Moe:
        return Moe(block.experts, block.router, RouterConfig(block.router.top_k))

    def read(self, block: str, name: str) -> LazyTensor:
        """The model's experts are transposed, with gate and up interleaved."""
        if name == "ffn_gate_up_exps.bias":
            experts, width = shape = self.shapes[block + name]
            gate, up = (self.stored(f"{block}ffn_{half}_exps.bias", (experts, width // 2)) for half in ("gate", "up"))
            return mapped(gate, lambda bias: torch.stack([bias, up.to_torch(bias.dtype)], dim=-1), shape)
        tensor = super().read(block, name)
        if name not in ("ffn_gate_up_exps.weight", "ffn_down_exps.weight"):
            return tensor
        experts, columns, rows = self.shapes[block + name]
        tensor = self.checked(tensor, (experts, rows, columns))
        if name == "ffn_gate_up_exps.weight":
            tensor = Interleaved(*views.split_in_two(tensor, interleaved=False))
        return views.transpose(tensor)
