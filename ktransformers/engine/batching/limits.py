"""How much the engine takes on, from what the user asks for and the memory that there is."""

from dataclasses import dataclass

from transformers import PreTrainedModel

from ktransformers.engine.lengths import context_length, default_chunk_size
from ktransformers.errors import KTransformersError, format_bytes
from ktransformers.kernels import devices
from ktransformers.kernels.gpu.attention import PAGE_TOKENS
from ktransformers.operators._stack.ragged import SerialModel

_USUAL_TOKENS = 32768  # the least cache by default, and the context of a model that has no limit


@dataclass(frozen=True)
class Limits:
    context: int  # of one request, with its answer
    total_tokens: int  # of the cache
    chunk_tokens: int  # of prompts, in one step
    running: int
    waiting: int
    cache_bytes: int  # apart from the GPUs' pages, which the plan has counted
    snapshot_bytes: int


def check_request(model: PreTrainedModel, max_context: int | None, max_total_tokens: int | None) -> None:
    """All that can be said before the weights are loaded."""
    if max_context and (limit := context_length(model)) and max_context > limit:
        raise KTransformersError(f"max_context is {max_context:,}, and the model's context holds {limit:,} tokens.")
    if max_context and max_total_tokens and max_total_tokens < max_context:
        raise KTransformersError(
            f"max_total_tokens is {max_total_tokens:,}, so one request of max_context={max_context:,} would not fit."
        )


def choose_limits(
    model: PreTrainedModel,
    runner: SerialModel,
    module_token_bytes: int,
    max_context: int | None,
    max_total_tokens: int | None,
    chunk_size: int | None,
    running: int,
    waiting: int,
) -> Limits:
    check_request(model, max_context, max_total_tokens)
    context = max_context or context_length(model) or max_total_tokens or _USUAL_TOKENS
    asked = max_total_tokens or max_context or 0
    total = max_total_tokens or max(context, min(_USUAL_TOKENS, running * context))

    token_bytes = {devices.CPU: runner.token_bytes}
    token_bytes[model.device] = token_bytes.get(model.device, 0) + module_token_bytes
    for device, size in token_bytes.items():
        if asked * size > (free := devices.available_memory(device)):
            raise KTransformersError(
                f"a cache of {asked:,} tokens takes {format_bytes(asked * size)}, and {device} has "
                f"{format_bytes(free)} free, which is room for {free // size:,}."
            )
        total = min(total, free // 2 // size) if size else total  # unless asked, we leave half to others
    total = max(min(total, runner.gpu_tokens or total), asked, 1)
    total = -(-total // PAGE_TOKENS) * PAGE_TOKENS
    return Limits(
        context=min(context, max_total_tokens or total),
        total_tokens=total,
        chunk_tokens=chunk_size or default_chunk_size(model.config, model.device),
        running=running,
        waiting=waiting,
        cache_bytes=total * sum(token_bytes.values()),
        snapshot_bytes=devices.available_memory(model.device) // 8,
    )
