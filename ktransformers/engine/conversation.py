"""A chat whose cache carries over from turn to turn."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase
from transformers.cache_utils import DynamicLayer

from ktransformers.compat import CACHE_KEYWORD
from ktransformers.engine.channels import detokenizer_for
from ktransformers.errors import KTransformersError, first_line

_THINK = "<think>"

# Recurrent models that can take several tokens into a warm cache. Stock Mamba layers silently forget their state.
_RESUMABLE_RECURRENT = {"qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"}


@dataclass(frozen=True)
class Reply:
    text: str
    ended_by: Literal["model", "length", "user"]
    cached_tokens: int
    prompt_tokens: int  # those that had to be computed
    prompt_seconds: float
    new_tokens: int
    decode_seconds: float  # for all new tokens but the first, which the prompt's pass gives


class Conversation:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        max_new_tokens: int,
        chunk_size: int,
        force_think: bool = False,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.max_new_tokens = max_new_tokens
        self.chunk_size = chunk_size
        self.force_think = force_think
        self.messages: list[dict[str, str]] = []
        self.is_answering = False  # the prompt has been read, so `stop` takes effect within a token
        self.stop_requested = threading.Event()
        self._cache: Any = None
        self._cached_ids: list[int] = []

    def clear(self) -> None:
        self.messages, self._cache, self._cached_ids = [], None, []

    def stop(self) -> None:
        """Ends the answer after the next token. What was said so far stays in the history."""
        self.stop_requested.set()

    def reply(self, message: str, on_text: Callable[[str], None]) -> Reply:
        """Streams the answer to `on_text`. If this raises, the history is as it was."""
        messages = [*self.messages, {"role": "user", "content": message}]
        prompt = self._render(messages)
        ids = self.tokenizer(prompt, add_special_tokens=False, verbose=False).input_ids  # the template adds any BOS
        budget = self._budget(len(ids))
        self.stop_requested.clear()
        watcher = _Watcher(self, on_text)
        if prompt.rstrip().endswith(_THINK):  # the prompt has opened the reasoning, and the answer will close it
            watcher.emit(f"{_THINK}\n")

        cache, cached = self._take_cache(ids)
        started = time.perf_counter()
        try:
            output = self._generate(torch.tensor([ids], device=self.model.device), cache, cached, budget, watcher)
        finally:
            self.is_answering = False
        self._cache, self._cached_ids = cache, output[:-1]  # the last token has not been fed

        watcher.emit(watcher.detokenizer.finish())
        text = "".join(watcher.pieces)
        self.messages = [*messages, {"role": "assistant", "content": watcher.detokenizer.for_history(text)}]
        stops = self.model.generation_config.eos_token_id
        at_limit = len(output) - len(ids) == budget and output[-1] not in (
            stops if isinstance(stops, list) else [stops]
        )
        return Reply(
            text=text,
            ended_by="user" if self.stop_requested.is_set() else "length" if at_limit else "model",
            cached_tokens=cached,
            prompt_tokens=len(ids) - cached,
            prompt_seconds=watcher.times[0] - started,
            new_tokens=len(output) - len(ids),
            decode_seconds=watcher.times[-1] - watcher.times[0],
        )

    def _render(self, messages: list[dict[str, str]]) -> str:
        prompt = render(self.tokenizer, messages)
        return f"{prompt}{_THINK}\n" if self.force_think and not prompt.rstrip().endswith(_THINK) else prompt

    def _budget(self, prompt_tokens: int) -> int:
        context = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        if context is None:
            return self.max_new_tokens
        if prompt_tokens >= context:
            raise KTransformersError(
                f"the conversation would have {prompt_tokens:,} tokens, and the model's context holds {context:,}."
            )
        return min(self.max_new_tokens, context - prompt_tokens)

    def _take_cache(self, ids: list[int]) -> tuple[Any, int]:
        """The cache, cut back to what it shares with `ids`. We let go of it: a failed pass leaves its layers uneven."""
        cache, cached_ids = self._cache, self._cached_ids
        self._cache, self._cached_ids = None, []
        if not _can_resume(self.model):
            return None, 0
        pairs = list(zip(cached_ids, ids[:-1], strict=False))  # at least one token must be fed
        shared = next((index for index, (old, new) in enumerate(pairs) if old != new), len(pairs))
        if shared and shared == len(cached_ids):
            return cache, shared
        # Sliding windows and recurrent states cannot go back.
        if shared and all(type(layer) is DynamicLayer for layer in cache.layers):
            cache.crop(shared - len(cached_ids))
            return cache, shared
        return DynamicCache(config=self.model.config), 0

    @torch.inference_mode()
    def _generate(self, ids: torch.Tensor, cache: Any, cached: int, budget: int, watcher: "_Watcher") -> list[int]:
        options = {}
        if cache is not None:
            options = {CACHE_KEYWORD: cache, "cache_implementation": None}
            # Not generate's own prefill_chunk_size, which feeds a warm cache twice before transformers 5.23.
            for start in range(cached, ids.shape[1] - self.chunk_size, self.chunk_size):
                self.model.base_model(ids[:, start : start + self.chunk_size], use_cache=True, **{CACHE_KEYWORD: cache})
        output = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=budget,
            max_length=None,
            num_beams=1,
            use_cache=True,
            tokenizer=self.tokenizer,  # for stop_strings
            return_dict_in_generate=False,
            stopping_criteria=[watcher],
            **options,
        )
        return output[0].tolist()


def render(tokenizer: PreTrainedTokenizerBase, messages: list[dict[str, str]]) -> str:
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template is a program, and can raise anything
        raise KTransformersError(
            f"the model's chat template fails on this conversation: {first_line(error)}"
        ) from error


def _can_resume(model: PreTrainedModel) -> bool:
    """Whether the model takes a prompt in pieces. If not, each turn is read whole, into a cache of the model's own."""
    if not model._supports_default_dynamic_cache():
        return False
    is_recurrent = any(hasattr(layer, "recurrent_states") for layer in DynamicCache(config=model.config).layers)
    return not is_recurrent or model.config.model_type in _RESUMABLE_RECURRENT


class _Watcher:
    """A stopping criterion for `generate` that also times the tokens and passes on their text."""

    def __init__(self, conversation: Conversation, on_text: Callable[[str], None]) -> None:
        self.conversation = conversation
        self.on_text = on_text
        self.detokenizer = detokenizer_for(conversation.tokenizer)
        self.pieces: list[str] = []
        self.times: list[float] = []

    def __call__(self, ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        self.times.append(time.perf_counter())
        self.conversation.is_answering = True
        self.emit(self.detokenizer.feed(int(ids[0, -1])))
        return torch.tensor([self.conversation.stop_requested.is_set()], device=ids.device)

    def emit(self, text: str) -> None:
        self.pieces.append(text)
        self.on_text(text)
