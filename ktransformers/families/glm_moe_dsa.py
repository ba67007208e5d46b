"""GLM-5 and later: DeepSeek-V3.2 with interleaved RoPE in the indexer. Since GLM-5.2, most layers share a selection."""

from collections.abc import Mapping
from typing import ClassVar

from transformers import PreTrainedConfig

from ktransformers.errors import warn
from ktransformers.families.base import Shape, Values
from ktransformers.families.deepseek_v32 import DeepseekV32
from ktransformers.families.indexer import TYPES_KEY, indexer_types, unused_indexers
from ktransformers.families.metadata import Metadata, context_length
from ktransformers.families.routing import mlp_layer_types
from ktransformers.runtime.program import Pairing
from ktransformers.weights.gguf_file import GGUFModel

_GLM_5_2_CONTEXT = 1 << 20


class GlmMoeDsa(DeepseekV32):
    model_type = "glm_moe_dsa"
    architecture = "glm-dsa"
    indexer_pairing = Pairing.NEIGHBOURS_TO_HALVES
    returns_selection = True
    mtp_layer_types: ClassVar = {"indexer_types": "full", "mlp_layer_types": "sparse"}

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        values = super().config_values(metadata)
        kinds = indexer_types(metadata, [] if TYPES_KEY in metadata else _implied_indexers(metadata))
        if kinds[0] == "shared":
            raise metadata.invalid(TYPES_KEY, "true for the first layer, which has no selection to share")
        return values | {"indexer_types": kinds, "mlp_layer_types": mlp_layer_types(metadata)}

    @classmethod
    def mend_config(cls, values: Values) -> Values:
        if (values.get("indexer_types") or ["full"])[0] == "shared":
            raise ValueError('indexer_types starts with "shared", but the first layer has no selection to share.')
        return super().mend_config(values)

    def __init__(self, file: GGUFModel, config: PreTrainedConfig, shapes: Mapping[str, Shape]) -> None:
        super().__init__(file, config, shapes)
        self.unused -= unused_indexers(config, self.unused)


def _implied_indexers(metadata: Metadata) -> list[bool]:
    """Early files do not say which layers have one, and some of GLM-5.2's hold an indexer's tensors in every layer."""
    layers = range(metadata.layers)
    as_in_5_2 = [layer < 2 or layer % 4 == 2 for layer in layers]
    if as_in_5_2 == ["indexer.attn_k.weight" in metadata.blocks[layer] for layer in layers]:
        return as_in_5_2
    if context_length(metadata) < _GLM_5_2_CONTEXT:  # llama.cpp goes by this too
        return [True] * len(layers)
    warn(
        f"{metadata.file} has no glm-dsa.{TYPES_KEY}. Its context length is that of GLM-5.2, so its layers share "
        "their selections as in that model: the first three have an indexer, and then every fourth."
    )
    return as_in_5_2
