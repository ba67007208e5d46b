"""What goes into the engine, and what comes out."""

import threading
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from ktransformers.engine.sampler import Floats, SamplingParams
from ktransformers.errors import KTransformersError

FinishReason = Literal["stop", "length", "cancelled", "error"]


class ContextExceeded(KTransformersError):
    """The prompt leaves no room for an answer."""

    def __init__(self, tokens: int, context: int, is_estimate: bool = False) -> None:
        count = f"about {tokens:,}" if is_estimate else f"{tokens:,}"
        super().__init__(f"the prompt has {count} tokens, and the context holds {context:,} with the answer.")
        self.tokens, self.context = tokens, context


class QueueFull(KTransformersError):
    """Too many requests are waiting."""


class EngineClosed(KTransformersError):
    """The engine is shutting down."""


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float | None = None  # the model's own, before any sampling setting or constraint
    top_logprobs: Sequence[tuple[int, float]] = ()  # ids and log-probabilities, the greatest first


@dataclass(frozen=True)
class RequestResult:
    finish_reason: FinishReason
    cached_tokens: int  # of the prompt
    output_tokens: int  # with the stop token
    error: Exception | None = None


class Listener(Protocol):
    """Called between two steps, which wait for it."""

    def on_token(self, token: Token) -> bool:
        """For each token but a stop token. True ends the request with "stop"; an exception fails it."""

    def on_finish(self, result: RequestResult) -> None:
        """Exactly once, and last."""


class Constraint(Protocol):
    """One request's place in a grammar. An exception fails the request. Its methods are never called at once."""

    @property
    def is_ready(self) -> bool:
        """Whether `restrict` would be quick. If not, it is called off the scheduler's thread."""

    def prepare(self) -> None:
        """Does ahead of `restrict`, during the forward pass, whatever needs no scores. It may be slow."""

    def restrict(self, scores: Floats) -> None:
        """Sets the scores of the tokens that cannot come next to -inf."""

    def advance(self, token: int) -> None:
        """For each token but a stop token. It must be quick."""


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Sequence[int]
    listener: Listener
    sampling: SamplingParams = field(default_factory=SamplingParams)
    seed: int | None = None
    max_tokens: int | None = None  # None goes on until the context is full
    stop_token_ids: Collection[int] = ()
    logprobs: int | None = None  # how many of the likeliest tokens to report; None for no log-probabilities
    constraint: Constraint | None = None
    cache_salt: Hashable = None  # only requests with equal salts share cached prefixes
    cancelled: threading.Event = field(default_factory=threading.Event)  # set it from any thread


@dataclass(frozen=True)
class SchedulerStats:
    running: int
    waiting: int
    tokens_in_use: int  # of the cache, by running requests
    tokens_cached: int  # for later ones
    preemptions: int  # since the start
