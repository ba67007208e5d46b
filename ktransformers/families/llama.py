"""Dense Llama, and Mistral, which GGUF files under the same architecture."""

from ktransformers.errors import warn
from ktransformers.families.base import Family, StockModule, Values, swapped_axes, take_rows
from ktransformers.families.metadata import ATTENTION_BIASES, Metadata
from ktransformers.weights.tensor import LazyTensor

_MLP_BIASES = ("ffn_gate.bias", "ffn_up.bias", "ffn_down.bias")
_WINDOW = "attention.sliding_window"

# Converters drop the window of Mistral-7B-v0.1. Its successors have none, and another frequency base.
_MISTRAL_WINDOW = 4096
_MISTRAL = {"embedding_length": 4096, "feed_forward_length": 14336, "attention.head_count_kv": 8, "rope.freq_base": 1e4}
_MISTRAL_VOCABULARIES = range(32000, 32256)  # fine-tunes add a few tokens


class AdjacentPairs(Family):
    """llama.cpp rotates adjacent rows of a head together, and transformers row i with row i + half."""

    optional = ATTENTION_BIASES

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        return super().config_values(metadata) | {"intermediate_size": metadata.count("feed_forward_length")}

    def read(self, block: str, name: str) -> LazyTensor:
        tensor = super().read(block, name)
        if not name.startswith(("attn_q.", "attn_k.")):
            return tensor
        heads = self.config.num_attention_heads if name.startswith("attn_q.") else self.config.num_key_value_heads
        tensor = self.checked(tensor, self.shapes[block + name])
        return take_rows(tensor, swapped_axes(heads, tensor.shape[0] // heads // 2, 2, 1))


class Llama(AdjacentPairs):
    model_type = "llama"
    architecture = "llama"
    optional = ATTENTION_BIASES + _MLP_BIASES

    @classmethod
    def describes(cls, metadata: Metadata) -> bool:
        return not has_experts(metadata) and not Mistral.describes(metadata)

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        return super().config_values(metadata) | {
            "attention_bias": metadata.has_attention_bias,
            "mlp_bias": any(map(metadata.has_tensor, _MLP_BIASES)),
        }


class Mistral(AdjacentPairs):
    """Without a window it is a Llama."""

    model_type = "mistral"
    architecture = "llama"

    @classmethod
    def describes(cls, metadata: Metadata) -> bool:
        return not has_experts(metadata) and (bool(sliding_window(metadata)) or _has_lost_its_window(metadata))

    @classmethod
    def config_values(cls, metadata: Metadata) -> Values:
        if _has_lost_its_window(metadata):
            warn(
                f"{metadata.file} has no llama.{_WINDOW}. Its sizes are those of Mistral-7B-v0.1, "
                f"so it gets that model's window of {_MISTRAL_WINDOW:,} tokens."
            )
        return super().config_values(metadata) | {"sliding_window": sliding_window(metadata) or _MISTRAL_WINDOW}

    @classmethod
    def window(cls, attention: StockModule) -> int:
        return attention.config.sliding_window or 0


def has_experts(metadata: Metadata) -> bool:
    return metadata.has_tensor("ffn_gate_inp.weight")


def sliding_window(metadata: Metadata) -> int | None:
    return metadata.count(_WINDOW, 0) or None


def _has_lost_its_window(metadata: Metadata) -> bool:
    return (
        not any(key in metadata for key in (_WINDOW, "rope.scaling.factor"))
        and all(metadata.number(key, 0.0) == value for key, value in _MISTRAL.items())
        and metadata.vocabulary in _MISTRAL_VOCABULARIES
    )
