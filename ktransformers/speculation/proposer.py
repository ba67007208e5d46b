"""What a proposer is asked and what it answers, and the way in which a loaded model carries one."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import nn

from ktransformers.runtime.kv_cache.manager import SequenceCache
from ktransformers.runtime.kv_cache.spec import CacheId, CacheSpec


@dataclass(frozen=True, slots=True)
class DraftRequest:
    """One sequence's part in a call. Row i of the proposer's cache belongs to the sequence's token i."""

    cache: SequenceCache  # with the proposer's caches, and blocks for `num_cached + len(tokens) + count` rows
    num_cached: int  # rows that are valid. Any after them are left from a draft, and are to be overwritten.
    tokens: list[int]  # that follow those rows; at least one, and perhaps a whole prompt
    # [tokens, width], if the proposer needs them: the model's state of the token *before* each (see families/mtp.py).
    # It is zero where there is none: before the first token, and for tokens that came from a cache.
    hidden_states: torch.Tensor | None
    count: int  # of the tokens to draft after the last one; 0 if only the rows are wanted
    vocab_size: int = sys.maxsize  # ids from here on are so rare in this sequence that they need no logits
    # The unfinished entries of the proposer's indexer, which it moves on from `num_cached` over `tokens`. They are lost
    # in the prefix cache, which only blurs one entry for the drafts.
    tails: dict[CacheId, torch.Tensor] = field(default_factory=dict)


class Proposer(Protocol):
    """An MTP head or a draft model. It keeps nothing of a sequence but what a request holds.

    In the engine those rows lie in the sequence's own blocks, so the prefix cache shares and frees them with the rest.
    """

    @property
    def name(self) -> str:
        """For messages, such as "the MTP head"."""

    @property
    def needs_hidden_states(self) -> bool: ...

    @property
    def cache_specs(self) -> Mapping[int, CacheSpec]:
        """By its own layer numbers, which may be the model's too. They have paged caches in RAM, and no states."""

    def propose(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        """Writes the rows of each request's tokens, and returns its draft: at most `count` ids, and fewer if in doubt.

        Unless it needs hidden states, it also leaves the rows of all of a draft's tokens but the last.
        """


@dataclass(frozen=True)
class Speculation:
    """How a model speculates. Loading leaves this in `model.speculation`."""

    ngram: bool = False
    proposer: Proposer | None = None
    why_off: str = ""  # for the user, if they have not turned it off themselves

    @property
    def is_on(self) -> bool:
        return self.ngram or self.proposer is not None


def speculation_of(model: nn.Module) -> Speculation:
    """A model that we have not loaded does not speculate."""
    return vars(model).get("speculation") or Speculation()
