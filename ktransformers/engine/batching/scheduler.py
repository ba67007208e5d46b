"""Continuous batching. Each step gives every answer one more token, and reads a chunk of the waiting prompts."""

from collections import deque
from typing import Literal

import torch
from transformers import PreTrainedModel

from ktransformers.engine.batching.job import Job
from ktransformers.engine.batching.limits import choose_limits
from ktransformers.engine.batching.prefix_cache import PrefixCache, common_length
from ktransformers.engine.batching.requests import Load, Request
from ktransformers.engine.batching.states import States
from ktransformers.errors import KTransformersError, format_bytes
from ktransformers.kernels.gpu.attention import PAGE_TOKENS
from ktransformers.operators._stack.pages import Feed
from ktransformers.operators._stack.ragged import ragged_model

_BUSY_SHARE = 4  # while answers are being written, a chunk is this many times smaller
_PROMPT_TAIL = 8  # tokens after the last snapshot of a prompt. Templates rewrite its end once the turn is over.

Batch = dict[Job, int]  # how many tokens of each


class Scheduler:
    """For one thread, but for `prepare`."""

    @torch.inference_mode()
    def __init__(
        self,
        model: PreTrainedModel,
        *,
        max_context: int | None = None,
        max_total_tokens: int | None = None,
        chunk_size: int | None = None,
        max_running: int = 16,
        max_waiting: int = 256,
        commits_memory: bool = False,
    ) -> None:
        self._runner = ragged_model(model)
        self._states = States(model, self._runner)
        self.vocabulary = self._states.vocabulary
        asked = max_context, max_total_tokens, chunk_size, max_running, max_waiting
        self.limits = choose_limits(model, self._runner, self._states.token_bytes, *asked)
        try:
            self._stores = self._runner.open_pages(self.limits.total_tokens // PAGE_TOKENS, commits_memory)
        except MemoryError:
            size = format_bytes(self.limits.cache_bytes)
            raise KTransformersError(f"the system refused {size} for the cache. Try a smaller max_context.") from None
        self._preemptions = 0
        self.reset()

    def reset(self) -> None:
        """Forgets all requests and all that is cached, whatever state they are in."""
        pages = self.limits.total_tokens // PAGE_TOKENS
        self._cache = PrefixCache(self._stores, pages, self._states, self.limits.snapshot_bytes)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []  # the oldest first
        self._is_full = False  # until a request ends

    def prepare(self, request: Request) -> Job:
        """Checks it. The result belongs at the end of `waiting`."""
        return Job(request, self.limits.context, self.vocabulary)

    def load(self) -> Load:
        return Load(len(self.running), len(self.waiting), *self._cache.usage(), self._preemptions)

    @torch.inference_mode()
    def step(self) -> None:
        for job in [job for job in (*self.running, *self.waiting) if job.request.cancelled.is_set()]:
            self.end(job, "cancelled")
        self._admit()
        batch = self._next_batch()
        apart = [job for job in batch if not self._runner.is_batched or len(job.prefix.tokens) < job.alone_until]
        passes = [{job: batch.pop(job)} for job in apart]
        for each in filter(None, [batch, *passes]):
            self._run(each)

    def end(
        self, job: Job, reason: Literal["stop", "length", "cancelled", "error"], error: Exception | None = None
    ) -> None:
        if job in self.running:
            (self._cache.drop if error else self._cache.keep)(job.prefix)
            self.running.remove(job)
        else:
            self.waiting.remove(job)
        self._is_full = False
        job.end(reason, error)

    def _admit(self) -> None:
        """In order, each with room for its whole prompt. Answers take their room as they grow."""
        for job in list(self.waiting):
            if len(self.running) >= self.limits.running or (self._is_full and self.running):
                return
            if self._should_wait(job):
                continue
            job.prefix, seen = self._cache.open(job.tokens)
            if not (
                self._cache.would_fit(job.prefix, len(job.tokens))
                and self._cache.make_room(job.prefix, len(job.tokens))
            ):
                self._cache.drop(job.prefix)
                del job.prefix
                self._is_full = True
                return
            if job.cached_tokens is None:
                job.cached_tokens = len(job.prefix.tokens)
            if self._states.need_snapshots:  # where two prompts have parted, others may
                parting = [seen] if seen - len(job.prefix.tokens) >= PAGE_TOKENS else []
                job.landmarks = [*parting, len(job.tokens) - _PROMPT_TAIL]
            self.waiting.remove(job)
            self.running.append(job)

    def _should_wait(self, job: Job) -> bool:
        """For a running one that is about to read a start that the two share."""
        coming = max((_will_read_for(other, job) for other in self.running), default=0)
        if not coming or not self._states.can_resume:
            return False
        # The other may be reading for lack of a snapshot where it parts from a sequence that this one continues.
        return not self._states.need_snapshots or self._cache.reusable(job.tokens) < coming

    def _next_batch(self) -> Batch:
        """The single tokens come first."""
        for job in list(self.running):
            while job in self.running and not self._cache.make_room(job.prefix, len(job.tokens)):
                self._preempt(self.running[-1])
        batch = {job: 1 for job in self.running if job.unread == 1}
        reading = [job for job in self.running if job not in batch]
        if not reading or not self._states.can_resume:
            return batch | {job: job.unread for job in reading[:1]}

        # The shortest go first, so that a long prompt holds nobody up. But the oldest is sure of half.
        room = -(-self.limits.chunk_tokens // (_BUSY_SHARE if batch else 1))
        counts = {reading[0]: min(_readable(reading[0]), room // 2)}
        for job in sorted(reading, key=_readable):
            counts[job] = min(_readable(job), room - sum(count for other, count in counts.items() if other is not job))
        return batch | {job: count for job, count in counts.items() if count}

    def _preempt(self, job: Job) -> None:
        """It goes on later, from whatever is still cached then."""
        self._cache.keep(job.prefix)
        del job.prefix
        self.running.remove(job)
        self.waiting.appendleft(job)
        self._preemptions += 1
        self._is_full = True

    def _run(self, batch: Batch) -> None:
        feeds = [_feed(job, count) for job, count in batch.items()]
        try:
            logits, caches = self._runner.forward(feeds)
            logits = logits.cpu()
        except Exception as error:  # users' operators and GPUs raise all kinds
            return self._recover(batch, error)
        for job, feed, cache, scores in zip(batch, feeds, caches, logits, strict=True):
            job.prefix.tokens.extend(feed.tokens)
            job.prefix.cache = cache
            try:
                reason = None if job.unread else job.take_token(scores)
            except Exception as error:
                self.end(job, "error", error)
                continue
            if reason:
                self.end(job, reason)
            elif len(job.prefix.tokens) < len(job.request.prompt):
                self._cache.snapshot(job.prefix)

    def _recover(self, batch: Batch, error: Exception) -> None:
        """To see whose failure it is, each tries again alone."""
        if len(batch) == 1:
            return self.end(next(iter(batch)), "error", error)
        for job, count in batch.items():
            job.alone_until = len(job.prefix.tokens) + count
            job.prefix = self._cache.rewind(job.prefix)


def _feed(job: Job, count: int) -> Feed:
    start = len(job.prefix.tokens)
    return Feed(job.tokens[start : start + count], start, job.prefix.pages, job.prefix.cache)


def _readable(job: Job) -> int:
    start = len(job.prefix.tokens)
    return min([job.unread, *(place - start for place in job.landmarks if place > start)])


def _will_read_for(running: Job, waiting: Job) -> int:
    """The length of their common start, if at least a page of it is still unread."""
    common = common_length(running.tokens, waiting.tokens) if running.unread >= PAGE_TOKENS else 0
    return common if common >= len(running.prefix.tokens) + PAGE_TOKENS else 0
