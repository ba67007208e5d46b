"""Times prefill and decode through plain `model.generate`, with some tokens in the cache already."""

import copy
import time
from typing import Any

import torch
from transformers import DynamicCache, GenerationConfig, PreTrainedModel

from ktransformers.compat import CACHE_KEYWORD
from ktransformers.engine import caches, lengths
from ktransformers.errors import KTransformersError
from ktransformers.kernels.devices import CPU
from ktransformers.kernels.gpu.device import gpu_at

_FILL_CHUNK = 2048


def context_needed(depth: int, prompt_tokens: int, new_tokens: int) -> int:
    return depth + max(prompt_tokens, new_tokens + 1) + 1


def check_fits(model: PreTrainedModel, depth: int, prompt_tokens: int, new_tokens: int) -> None:
    needed, context = context_needed(depth, prompt_tokens, new_tokens), lengths.context_length(model)
    if context is not None and needed > context:
        raise KTransformersError(
            f"measuring {prompt_tokens:,} prompt tokens and {new_tokens:,} new ones at a depth of {depth:,} takes a "
            f"context of {needed:,}, and the model's holds {context:,}."
        )


class Trial:
    """A model whose cache is filled to `depth`, once. Every measurement starts from there.

    Tokens are random, the generated ones too: a model that repeats itself would use the same experts again and again.
    The model loses its generation defaults, whose stop tokens and penalties would differ from model to model.
    """

    @torch.inference_mode()
    def __init__(self, model: PreTrainedModel, depth: int) -> None:
        model.generation_config = GenerationConfig()
        self._model = model
        self._depth = depth
        self._generator = torch.Generator().manual_seed(0)
        self._history = self._random_tokens(depth)
        self._cache = None
        if depth and caches.can_resume(model):
            self._cache = DynamicCache(config=model.config)
            for chunk in self._history.split(_FILL_CHUNK, dim=1):
                caches.feed(model, self._cache, chunk)

    def prefill(self, tokens: int) -> float | None:
        """Tokens a second, up to the first new one. None if the model cannot add a prompt to a cache."""
        if self._depth and self._cache is None:
            return None
        (start, first), _ = self._generate(tokens, 1)
        return tokens / (first - start)

    def decode(self, tokens: int) -> float:
        """Tokens a second."""
        (_, first, *_, last), _ = self._generate(1, tokens + 1)
        return tokens / (last - first)

    def cache_after(self, tokens: int) -> Any:
        """As decoding leaves it. It is valid until the next measurement."""
        return self._generate(1, tokens + 1)[1]

    @torch.inference_mode()
    def _generate(self, prompt_tokens: int, new_tokens: int) -> tuple[list[float], Any]:
        """The times of the start and of each new token, and the cache."""
        ids = torch.cat([self._history, self._random_tokens(prompt_tokens)], dim=1)
        options = {"attention_mask": torch.ones_like(ids)} | self._cache_at_depth()
        chooser = _Chooser(self._random_tokens(new_tokens)[0].tolist(), ids.device)
        output = self._model.generate(
            ids, max_new_tokens=new_tokens, logits_processor=[chooser], return_dict_in_generate=True, **options
        )
        return chooser.times, output.get(CACHE_KEYWORD)

    def _cache_at_depth(self) -> dict[str, Any]:
        if self._cache is None:
            return {}
        if not caches.can_crop(self._cache):
            return {CACHE_KEYWORD: copy.deepcopy(self._cache)}
        if surplus := self._cache.get_seq_length() - self._depth:
            self._cache.crop(-surplus)
        return {CACHE_KEYWORD: self._cache}

    def _random_tokens(self, count: int) -> torch.Tensor:
        vocabulary = self._model.config.get_text_config().vocab_size
        return torch.randint(vocabulary, (1, count), generator=self._generator).to(self._model.device)


class _Chooser:
    """Forces the next token, and notes the time. Not a function, whose signature transformers is slow to read."""

    def __init__(self, tokens: list[int], device: torch.device) -> None:
        self._tokens = iter(tokens)
        self.times = [_time_when_idle(device)]

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores[0, next(self._tokens)] = torch.inf
        self.times.append(_time_when_idle(scores.device))
        return scores


def _time_when_idle(device: torch.device) -> float:
    """The host runs ahead of a GPU."""
    if device != CPU:
        gpu_at(device).synchronize()
    return time.perf_counter()
