"""KTransformers' `prefill_and_generate`, on plain `model.generate`."""

import enum
import time
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from ktransformers.cli import terminal
from ktransformers.engine.limits import context_length
from ktransformers.engine.requests import ContextExceeded
from ktransformers.errors import KTransformersError
from ktransformers.loading.generation_defaults import as_list

_END_OF_TURN = "<|im_end|>"  # some Qwen tokenizers name another token as their last


class InferenceState(enum.Enum):
    """For operators that keep such a state. Nothing here changes it: weights are loaded once, and stay."""

    UNLOAD = 0
    PREFILL = 1
    GENERATE = 2
    RESTORE = 3


def prefill_and_generate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    inputs: Any,
    max_new_tokens: int = 10000,
    use_cuda_graph: bool = True,
    mode: str = "normal",
    force_think: bool = False,
    chunk_size: int = 16384,
    use_flashinfer_mla: bool = False,
    num_heads: int | None = None,
    head_dim_ckv: int | None = None,
    head_dim_kpe: int | None = None,
    q_head_dim: int | None = None,
) -> list[int]:
    """Prints the answer as it comes, and then the timings. Returns the new tokens, with the one that stopped them.

    It samples, unless `model.generation_config.do_sample` is False. `force_think` only prints the tag, which the
    caller has put at the end of `inputs`. Graphs and the attention backend were chosen when the model was loaded, so
    `use_cuda_graph` and the last five arguments have no effect.
    """
    if mode != "normal":
        raise KTransformersError(f'mode={mode!r} is not supported. Use "normal", which attends to every token.')
    for name, count in (("max_new_tokens", max_new_tokens), ("chunk_size", chunk_size)):
        if not isinstance(count, int) or count < 1:
            raise KTransformersError(f"{name} must be a whole number of at least 1, not {count!r}.")
    prompt = _prompt(inputs).to(model.device, torch.long)
    length, context = prompt.shape[1], context_length(model)
    if context is not None and length >= context:
        raise ContextExceeded(length, context)

    if force_think:
        print("<think>")
    printer = _Printer(tokenizer, _stop_tokens(model, tokenizer))
    with torch.inference_mode():
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=min(max_new_tokens, context - length) if context else max_new_tokens,
            do_sample=model.generation_config.do_sample is not False,
            eos_token_id=printer.stop_tokens or None,
            prefill_chunk_size=chunk_size if length > chunk_size else None,
            streamer=printer,
        )
    start, first, last = *printer.times[:2], printer.times[-1]
    print()
    _print_timing("prompt eval", length, length, first - start)
    _print_timing("eval", len(printer.tokens), len(printer.tokens) - 1, last - first)  # prefill gave the first
    return printer.tokens


def _prompt(inputs: Any) -> torch.Tensor:
    ids = getattr(inputs, "input_ids", inputs)  # `apply_chat_template` gave a bare tensor before transformers 5
    is_integers = isinstance(ids, torch.Tensor) and not ids.is_floating_point()
    if not (is_integers and ids.ndim == 2 and len(ids) == 1 and ids.numel()):
        found = f"{ids.dtype} of the shape {list(ids.shape)}" if torch.is_tensor(ids) else f"a {type(ids).__name__}"
        raise KTransformersError(f"inputs must be one prompt's token ids, as a tensor of [1, tokens], not {found}.")
    return ids


def _stop_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    own = as_list(model.generation_config.eos_token_id)
    others = tokenizer.eos_token_id, tokenizer.get_added_vocab().get(_END_OF_TURN)
    return [token for token in (*own, *others) if token is not None]


def _print_timing(phase: str, tokens: int, timed_tokens: int, seconds: float) -> None:
    """Scripts parse these lines."""
    print(f"{phase + ' count:':22}{tokens} token(s)")
    print(f"{phase + ' duration:':22}{seconds:.3f}s")
    print(f"{phase + ' rate:':22}{timed_tokens / seconds if seconds else 0:.2f} tokens/s")


class _Printer(TextStreamer):  # type: ignore[misc]
    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_tokens: list[int]) -> None:
        super().__init__(tokenizer)
        self.stop_tokens = stop_tokens
        self.tokens: list[int] = []
        self.times: list[float] = []  # of the start, and of each token

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) > 1:  # the prompt comes first
            self.tokens.append(int(value))
            if self.tokens[-1] not in self.stop_tokens:
                super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        terminal.write(text)
