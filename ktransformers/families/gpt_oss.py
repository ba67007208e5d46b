"""OpenAI's gpt-oss."""

import torch

from ktransformers.families.base import Family, Values
from ktransformers.families.layouts import Interleaved, mapped
from ktransformers.families.metadata import Metadata
from ktransformers.families.routing import expert_counts
from ktransformers.weights import views
from ktransformers.weights.tensor import LazyTensor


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

    def read(self, block: str, name: str) -> LazyTensor:
        """The model's experts are transposed, with gate and up interleaved."""
        experts, width = self.config.num_local_experts, self.config.intermediate_size
        if name == "ffn_gate_up_exps.weight":
            return views.transpose(Interleaved(*self._halves(block, name, experts, width, self.config.hidden_size)))
        if name == "ffn_gate_up_exps.bias":
            gate, up = self._halves(block, name, experts, width)
            return mapped(
                gate, lambda values: torch.stack([values, up.to_torch(values.dtype)], -1), (experts, 2 * width)
            )
        if name == "ffn_down_exps.weight":
            return views.transpose(self.stored(block + name, (experts, self.config.hidden_size, width)))
        return super().read(block, name)

    def _halves(self, block: str, name: str, *shape: int) -> list[LazyTensor]:
        if block + name not in self.file.tensors:
            return [self.stored(block + name.replace("gate_up", half), shape) for half in ("gate", "up")]
        fused = self.stored(block + name, (shape[0], 2 * shape[1], *shape[2:]))
        if len(shape) == 3:
            return list(views.split_in_two(fused, interleaved=False))
        return [
            mapped(fused, lambda bias: bias[:, : shape[1]], shape),
            mapped(fused, lambda bias: bias[:, shape[1] :], shape),
        ]
