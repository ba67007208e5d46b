"""Mixtral, which GGUF files under the Llama architecture."""

from ktransformers.families.base import StockModule, Values
from ktransformers.families.layers import Moe
from ktransformers.families.llama import AdjacentPairs, has_experts, sliding_window
from ktransformers.families.metadata import Metadata
from ktransformers.families.routing import expert_counts
from ktransformers.runtime.experts.backend import RouterConfig
from ktransformers.weights import views
from ktransformers.weights.tensor import LazyTensor


class Mixtral(AdjacentPairs):
    model_type = "mixtral"
    architecture = "llama"

    @classmethod
    def describes(cls, metadata: Metadata) -> bool:
        return has_experts(metadata)

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        metadata.expect("expert_weights_norm", True)
        values = super().config_values(metadata) | expert_counts(metadata, "num_local_experts")
        return values | {"sliding_window": sliding_window(metadata)}

    def read(self, block: str, name: str) -> LazyTensor:
        stem = block + name.removesuffix("_exps.weight")
        if f"{stem}.0.weight" in self.file.tensors:  # early files have a tensor for each expert
            return views.stack([self.stored(f"{stem}.{i}.weight") for i in range(self.config.num_local_experts)])
        return super().read(block, name)

    @classmethod
    def window(cls, attention: StockModule) -> int:
        return attention.config.sliding_window or 0

    @classmethod
    def moe(cls, block: StockModule) -> Moe:
        return Moe(block.experts, block.gate, RouterConfig(block.gate.top_k))
