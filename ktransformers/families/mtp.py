"""A multi-token prediction (MTP) head: one more decoder layer, which predicts the token after the next.

It takes the model's hidden state of a token, after the final norm, and the embedding of the token that follows. Its own
output, after its own norm, takes the place of that state for each further draft. In some families with several residual
streams, those states are all the streams instead, from before their collapse, and the embedding goes into each.
"""

import copy
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ktransformers.errors import KTransformersError
from ktransformers.families.base import Family, StockModule
from ktransformers.families.layers import LayerBuilder, PagedAttention, epsilon_of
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

    def __init__(self, family: type[Family], decoder: PreTrainedModel, has_output: bool, has_eh_proj: bool) -> None:
        """On the meta device. `decoder` is still the stock one. Without `eh_proj`, it has that matrix's two halves."""
        super().__init__()
        self.family, self.config = family, decoder.config
        self.built_like = _last_attention_layer(family, decoder)
        width, vocabulary = self.config.hidden_size, self.config.vocab_size
        self.width = width * (family.stream_count(self.config) if family.mtp_takes_streams else 1)  # of its states
        norm = decoder.layers[self.built_like].get_submodule(family.input_norm)

        def new_norm(size: int) -> StockModule:
            return type(norm)(size, eps=epsilon_of(norm))

        def new_linear(inputs: int, outputs: int, is_present: bool) -> Any:
            return nn.Linear(inputs, outputs, bias=False) if is_present else None

        with torch.device("meta"):
            self.embed_tokens: Any = nn.Embedding(vocabulary, width)
            self.enorm, self.hnorm = new_norm(width), new_norm(len(norm.weight))  # for one stream, or for all
            self.eh_proj = new_linear(2 * width, width, has_eh_proj)
            self.e_proj, self.h_proj = (new_linear(width, width, not has_eh_proj) for _ in range(2))
            self.layer = family.mtp_layer(decoder, self.built_like)
            self.collapse = None
            if family.mtp_takes_streams and family.collapse:
                self.collapse = copy.deepcopy(getattr(decoder, family.collapse)).to("meta")
            self.norm = new_norm(width) if family.final_norm else None
            self.lm_head = new_linear(width, vocabulary, has_output)

    def compose(self, program: Program, rotary: nn.Module | None, embeddings: Slice) -> Slice:
        """From the model's states in `program.hidden` to the head's. Returns the input of the output matrix."""
        build = self._compose_input(program, rotary, embeddings)
        self.family.compose_layer(build, self.layer)
        return self.family.compose_end(build, self.collapse, self.norm, self.config)

    def compose_cached_rows(
        self, program: Program, rotary: nn.Module | None, embeddings: Slice
    ) -> tuple[Slice, Slice | None]:
        """Only what the layer and its indexer cache, which is all that later tokens need of a prompt."""
        build, attention = self._compose_input(program, rotary, embeddings), self.family.attention(self.layer)
        assert isinstance(attention, PagedAttention)
        return build.cached_rows(attention, self.family.compose_attention_input(build, self.layer))

    def _compose_input(self, program: Program, rotary: nn.Module | None, embeddings: Slice) -> LayerBuilder:
        build, width = LayerBuilder(program, rotary, self.family.norm_offset, last_attending=0), embeddings.width
        build.norm(self.enorm, embeddings, embeddings)
        build.norm(self.hnorm, program.hidden.heads(width), program.hidden.heads(width))
        projected = program.add_register(width)
        if self.eh_proj is None:
            source = program.add_register(width)
            program.linears(embeddings, [(self.e_proj, shared := program.add_register(width))])
        else:
            source = program.add_register(2 * width)
            program.copy(embeddings, source.columns(0, width))
        for first in range(0, self.width, width):
            stream = program.hidden.columns(first, width)
            program.copy(stream, source.columns(source.width - width, width))
            program.linears(source, [(self.h_proj if self.eh_proj is None else self.eh_proj, projected)])
            if self.eh_proj is None:
                program.copy(shared, source)  # since `add` may spoil it
                build.add(source, to=projected)
            program.copy(projected, stream)
        return build


def _last_attention_layer(family: type[Family], decoder: PreTrainedModel) -> int:
    """The head's layer is of that kind: it has keys and values, and the experts that the first layers may lack."""
    for index, layer in reversed(list(enumerate(decoder.layers))):
        if family.cache_spec(layer).paged:
            return index
    raise KTransformersError("the model has no attention layer.")
