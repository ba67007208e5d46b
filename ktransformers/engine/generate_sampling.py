"""Our sampler inside stock `generate`, which would sort and draw from the whole vocabulary for every token."""

from typing import Any

import torch
from transformers import GenerationConfig

from ktransformers.engine.sampler import Sampler, Sampling

_OURS = ("temperature", "top_k", "top_p", "min_p")
# These would act after a logits processor, or make another search of a greedy `generate`.
_STOCK_ONLY = (
    *("top_h", "typical_p", "epsilon_cutoff", "eta_cutoff", "watermarking_config"),
    *("penalty_alpha", "dola_layers", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp"),
)


def sampling_options(config: GenerationConfig) -> dict[str, Any]:
    """Arguments for `generate` on one sequence, which leave the distribution as `config` has it.

    Our sampler comes after the stock processors, such as penalties and bans, and leaves a greedy search one choice.
    """
    defaults = config._get_default_generation_params()
    values = defaults | {name: value for name, value in vars(config).items() if value is not None}
    if not values["do_sample"] or any(values.get(name) != defaults.get(name) for name in _STOCK_ONLY):
        return {}
    values["top_p"] = min(values["top_p"], 1)  # transformers ignores a larger one
    seed = int(torch.randint(2**62, ()))  # so that torch.manual_seed holds
    sampler = Sampler(Sampling(**{name: values[name] for name in _OURS if name in values}), seed=seed)
    return {"do_sample": False, "logits_processor": [_Choice(sampler)]} | {name: defaults.get(name) for name in _OURS}


class _Choice:
    """Not a function, whose signature transformers is slow to read for each token."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        only_choice = torch.full_like(scores, -torch.inf)
        only_choice[0, self._sampler.sample(scores[0])] = 0
        return only_choice
