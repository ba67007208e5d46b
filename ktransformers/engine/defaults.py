"""The model's own generation settings, as the engine takes them."""

import math
from dataclasses import replace
from typing import Any

from transformers import GenerationConfig

from ktransformers.engine.sampler import Sampling
from ktransformers.errors import warn
from ktransformers.optimize.generation_defaults import as_list

_FILTERS = ("top_k", "top_p", "min_p")
_UNSUPPORTED = (
    *("typical_p", "top_h", "epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size", "bad_words_ids", "sequence_bias"),
    *("begin_suppress_tokens", "min_new_tokens", "num_beams", "penalty_alpha", "watermarking_config"),
)


class Defaults:
    """Lengths are not among them: a checkpoint's `max_new_tokens` would be a hidden cap."""

    def __init__(
        self, config: GenerationConfig, *, max_tokens: int | None = None, force_think: bool = False, **sampling: Any
    ) -> None:
        """The keywords are what a server's owner has chosen. Fields of `Sampling` replace the model's."""
        self.force_think, self._max_tokens = force_think, max_tokens
        self.stop_tokens = frozenset[int](as_list(config.eos_token_id))
        self.stop_strings: list[str] = as_list(config.stop_strings)
        self._is_greedy = not config.do_sample and sampling.keys().isdisjoint(("temperature", *_FILTERS))
        names = ("temperature", "repetition_penalty", *_FILTERS)
        values = {name: value for name in names if (value := getattr(config, name, None)) is not None}
        neutral = config._get_default_generation_params()
        values.setdefault("top_k", neutral["top_k"] if config.do_sample else 0)  # as `generate` does
        values["top_p"] = min(values.get("top_p", 1), 1)  # transformers ignores a larger one
        self._sampling = Sampling(
            logit_bias=dict.fromkeys(as_list(config.suppress_tokens), -math.inf), **values | sampling
        )

        if ignored := [
            name for name in _UNSUPPORTED if getattr(config, name, None) not in (None, 0, neutral.get(name))
        ]:
            warn(f"of the model's generation settings, only `generate` applies {', '.join(ignored)}.")

    def capped(self, max_tokens: int | None) -> int | None:
        return min((limit for limit in (max_tokens, self._max_tokens) if limit is not None), default=None)

    def sampling(self, **settings: Any) -> Sampling:
        """Fields of `Sampling` replace the model's, unless they are None. Giving a filter asks for sampling."""
        given = {name: value for name, value in settings.items() if value is not None}
        if self._is_greedy and given.keys().isdisjoint(_FILTERS):
            given.setdefault("temperature", 0)
        given["logit_bias"] = {**given.get("logit_bias", {}), **self._sampling.logit_bias}
        return replace(self._sampling, **given)
