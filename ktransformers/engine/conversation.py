"""A chat whose cache carries over from turn to turn."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from ktransformers.compat import CACHE_KEYWORD
from ktransformers.engine import caches
from ktransformers.engine.channels import detokenizer_for
from ktransformers.engine.generate_sampling import sampling_options
from ktransformers.errors import KTransformersError, first_line

_THINK = "<think>"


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
        chunk_size: int | None = None,
        force_think: bool = False,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.max_new_tokens = max_new_tokens
        self.chunk_size = chunk_size or caches.default_chunk_size(model.device)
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
        context = caches.context_length(self.model)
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
        if not caches.can_resume(self.model):
            return None, 0
        pairs = list(zip(cached_ids, ids[:-1], strict=False))  # at least one token must be fed
        shared = next((index for index, (old, new) in enumerate(pairs) if old != new), len(pairs))
        if shared and shared == len(cached_ids):
            return cache, shared
        if shared and caches.can_crop(cache):
            cache.crop(shared - len(cached_ids))
            return cache, shared
        return DynamicCache(config=self.model.config), 0

    @torch.inference_mode()
    def _generate(self, ids: torch.Tensor, cache: Any, cached: int, budget: int, watcher: "_Watcher") -> list[int]:
        options = sampling_options(self.model.generation_config)
        if cache is not None:
            options |= {CACHE_KEYWORD: cache, "cache_implementation": None}
            # Not generate's own prefill_chunk_size, which feeds a warm cache twice before transformers 5.23.
            for start in range(cached, ids.shape[1] - self.chunk_size, self.chunk_size):
                caches.feed(self.model, cache, ids[:, start : start + self.chunk_size])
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


class _Watcher:
    """A stopping criterion for `generate` that also times the tokens and passes on their text."""

    def __init__(self, conversation: Conversation, on_text: Callable[[str], None]) -> None:
        self.conversation = conversation
        self.on_text = on_text
        self.detokenizer = detokenizer_for(conversation.tokenizer)
        self.pieces: list[str] = []
        self.times: list[float] = []

    def __call__(self, ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        token = int(ids[0, -1])  # waits for a GPU, so it comes before the clock
        self.times.append(time.perf_counter())
        self.conversation.is_answering = True
        self.emit(self.detokenizer.feed(token))
        return torch.tensor([self.conversation.stop_requested.is_set()], device=ids.device)

    def emit(self, text: str) -> None:
        self.pieces.append(text)
        self.on_text(text)
