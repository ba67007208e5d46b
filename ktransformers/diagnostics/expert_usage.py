"""Counts how often the routers choose each expert."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ktransformers.errors import KTransformersError
from ktransformers.operators.experts import count_experts
from ktransformers.optimize.progress import progress_bar


def routed_experts(model: PreTrainedModel) -> dict[str, int]:
    if not (experts := count_experts(model)):
        raise KTransformersError(f"{type(model).__name__} has no routed experts that could be kept on a GPU.")
    return experts


def split_text(tokenizer: PreTrainedTokenizerBase, text: str, size: int) -> list[list[int]]:
    """Sequences of at most `size` tokens. If the text gets a BOS, so does each of them, as models rely on it."""
    ids = tokenizer(text, verbose=False).input_ids
    start = ids[:1] if size > 1 and ids[:1] == [tokenizer.bos_token_id] else []
    step = size - len(start)
    return [start + ids[first : first + step] for first in range(len(start), len(ids), step)]


@torch.no_grad()
def count_choices(
    model: PreTrainedModel, experts: Mapping[str, int], sequences: Sequence[list[int]]
) -> dict[str, list[int]]:
    """Each sequence is prefilled by itself, so memory does not grow with their number."""
    counts = {key: torch.zeros(count, dtype=torch.int64, device="cpu") for key, count in experts.items()}
    with ExitStack() as hooks, progress_bar("Profiling", sum(map(len, sequences))) as advance:
        for key, tally in counts.items():
            module = model.get_submodule(key)
            hooks.enter_context(module.register_forward_pre_hook(partial(_add_choices, tally), with_kwargs=True))
        for ids in sequences:
            # One row of logits is enough for broken weights to be noticed.
            model(torch.tensor([ids], device=model.device), use_cache=False, logits_to_keep=1)
            advance(len(ids))
    if unseen := [key for key, tally in counts.items() if not tally.any()]:
        raise KTransformersError(
            f"no token reached {unseen[0]}. Use more text, and rules whose operators call that module."
        )
    return {key: tally.tolist() for key, tally in counts.items()}


def _add_choices(tally: torch.Tensor, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    # Models differ in their name for `topk_ids`, which are the only integers. Those past the last expert mean none.
    for ids in (*args, *kwargs.values()):
        if isinstance(ids, torch.Tensor) and not ids.is_floating_point():
            tally += ids.cpu().flatten().bincount(minlength=len(tally))[: len(tally)]
