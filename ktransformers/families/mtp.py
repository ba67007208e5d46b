"""A multi-token prediction (MTP) head: one more decoder layer, which predicts the token after the next.

It takes the model's hidden state of a token, after the final norm, and the embedding of the token that follows. Its own
output, after its own norm, takes the place of that state for each further draft.
"""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ktransformers.errors import KTransformersError
from ktransformers.families.base import Family, StockModule
from ktransformers.families.layers import GroupedAttention, LatentAttention, LayerBuilder, epsilon_of
from ktransformers.runtime.program import Program, Slice

# The head's parts, by their names in a GGUF's block. Those of its layer are named as in any other block.
GGUF_NAMES = {
    "enorm": "nextn.enorm",
    "hnorm": "nextn.hnorm",
    "eh_proj": "nextn.eh_proj",
    "norm": "nextn.shared_head_norm",
    "embed_tokens": "nextn.embed_tokens",
    "lm_head": "nextn.shared_head_head",
}


class MtpHead(nn.Module):
    """It is no part of the model, and has no `forward`: it only holds the modules that a program reads."""

    def __init__(self, family: type[Family], decoder: PreTrainedModel, has_output: bool) -> None:
        """On the meta device. `decoder` is still the stock one."""
        super().__init__()
        self.family, self.config = family, decoder.config
        self.built_like = _last_attention_layer(family, decoder)
        width, vocabulary, norm = self.config.hidden_size, self.config.vocab_size, getattr(decoder, family.final_norm)
        with torch.device("meta"):
            self.embed_tokens: Any = nn.Embedding(vocabulary, width)
            self.enorm, self.hnorm = (type(norm)(width, eps=epsilon_of(norm)) for _ in range(2))
            self.eh_proj: Any = nn.Linear(2 * width, width, bias=False)
            self.layer: StockModule = type(decoder.layers[self.built_like])(self.config, self.built_like)
            self.norm = type(norm)(width, eps=epsilon_of(norm))
            self.lm_head: Any = nn.Linear(width, vocabulary, bias=False) if has_output else None

    def compose(self, program: Program, rotary: nn.Module, embeddings: Slice) -> None:
        """From the model's states in `program.hidden` to the head's."""
        build = self._compose_input(program, rotary, embeddings)
        self.family.compose_layer(build, self.layer)
        build.norm(self.norm, out=program.hidden)

    def compose_cached_rows(self, program: Program, rotary: nn.Module, embeddings: Slice) -> tuple[Slice, Slice | None]:
        """Only the layer's keys and values, which is all that later tokens need of a prompt."""
        build, attention = self._compose_input(program, rotary, embeddings), self.family.attention(self.layer)
        assert isinstance(attention, GroupedAttention | LatentAttention)
        return build.cached_rows(attention, build.norm(getattr(self.layer, self.family.input_norm)))

    def _compose_input(self, program: Program, rotary: nn.Module, embeddings: Slice) -> LayerBuilder:
        build, width = LayerBuilder(program, rotary, self.family.norm_offset, last_attending=0), embeddings.width
        joined = program.add_register(2 * width)
        build.norm(self.enorm, embeddings, joined.columns(0, width))
        build.norm(self.hnorm, program.hidden, joined.columns(width, width))
        program.linears(joined, [(self.eh_proj, program.hidden)])
        return build


def _last_attention_layer(family: type[Family], decoder: PreTrainedModel) -> int:
    """The head's layer is of that kind: it has keys and values, and the experts that the first layers may lack."""
    for index, layer in reversed(list(enumerate(decoder.layers))):
        if family.cache_spec(layer).paged:
            return index
    raise KTransformersError("the model has no attention layer.")
