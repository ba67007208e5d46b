"""Calls a decoder on a long prompt a chunk at a time, so that it never holds all tokens' hidden states."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from ktransformers.compat import CACHE_KEYWORD, cache_among
from ktransformers.runtime.forward_batch import ForwardBatch, expanded_tokens
from ktransformers.runtime.watch import is_unwatched

_TOKEN_AXES = {"input_ids": 1, "inputs_embeds": 1, "ple_input_ids": 1, "position_ids": -1}

Call = Callable[[ForwardBatch, dict[str, Any]], Any]


def call_in_chunks(call: Call, decoder: PreTrainedModel, batch: ForwardBatch, inputs: dict[str, Any], size: int) -> Any:
    """`inputs` have no mask. The last chunk is a whole one, as a cache may record its last states."""
    first, hidden = batch.entries[0], []
    if first.num_new <= size or not is_unwatched(decoder.get_input_embeddings()):
        return call(batch, inputs)
    returns_cache = True
    if cache_among(inputs) is None:  # the chunks need one, even if the caller does not
        returns_cache = decoder.config.use_cache if inputs.get("use_cache") is None else inputs["use_cache"]
        inputs = inputs | {CACHE_KEYWORD: DynamicCache(config=decoder.config)}
    for stop in reversed(range(first.num_new, 0, -size)):
        tokens = range(max(0, stop - size), stop)
        parts = {
            name: inputs[name].narrow(axis, tokens.start, len(tokens))
            for name, axis in _TOKEN_AXES.items()
            if inputs.get(name) is not None
        }
        output = call(_part_of(batch, tokens), inputs | parts)
        hidden.append(output[0])
    fields = {"last_hidden_state": torch.cat(hidden, dim=1)}  # a native call records nothing else
    fields |= {CACHE_KEYWORD: cache_among(inputs)} if returns_cache else {}
    return tuple(fields.values()) if isinstance(output, tuple) else type(output)(**fields)


def _part_of(batch: ForwardBatch, tokens: range) -> ForwardBatch:
    """Each chunk has at least one output, which stock modules need. Callers count their logits from the end.

    MLA expands for the same tokens as in one pass, so that chunks change no bit.
    """
    first = batch.entries[0]
    outputs = range(min(max(first.output_tokens[0] - tokens.start, 0), len(tokens) - 1), len(tokens))
    part: dict[str, Any] = {"num_cached": first.num_cached + tokens.start, "num_new": len(tokens), "outputs": outputs}
    return ForwardBatch(
        [
            replace(each, **part, expanded=expanded_tokens(max(each.num_cached, each.padding), each.length))
            for each in batch.entries
        ]
    )
