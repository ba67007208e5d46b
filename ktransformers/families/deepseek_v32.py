"""DeepSeek-V3.2, which is V3 with an indexer in each layer."""

from typing import ClassVar

from ktransformers.families.base import StockModule, Values, refuse_other_values
from ktransformers.families.deepseek import TRAILING_MTP_LAYER, Deepseek2Family
from ktransformers.families.indexer import INDEXER_NAMES, LightningIndexer, indexer_values, sparse_attention
from ktransformers.families.layers import LatentAttention
from ktransformers.families.metadata import Metadata
from ktransformers.families.routing import SIGMOID
from ktransformers.runtime.program import Pairing


class DeepseekV32(Deepseek2Family):
    model_type = "deepseek_v32"
    architecture = "deepseek32"
    gating = SIGMOID
    names = Deepseek2Family.names | INDEXER_NAMES
    has_sparse_attention = True
    mtp_names = TRAILING_MTP_LAYER
    indexer_pairing: ClassVar[Pairing] = Pairing.HALVES

    @classmethod
    def attention(cls, layer: StockModule) -> LatentAttention:
        indexer = LightningIndexer(layer.self_attn.indexer, cls.indexer_pairing)
        return sparse_attention(layer.self_attn, Pairing.NEIGHBOURS_TO_HALVES, indexer)

    @classmethod
    def describes(cls, metadata: Metadata) -> bool:
        return True

    @classmethod
    def attention_values(cls, metadata: Metadata) -> Values:
        return super().attention_values(metadata) | indexer_values(metadata)

    @classmethod
    def mend_config(cls, values: Values) -> Values:
        built_in = {"rope_interleave": True, "indexer_rope_interleave": cls.indexer_pairing != Pairing.HALVES}
        refuse_other_values(values, built_in | {"scoring_func": "sigmoid"})
        return values
