"""Continuous batching. Each step gives every answer one more token, and reads a chunk of the waiting prompts."""

from collections import deque
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import suppress

import torch
from transformers import PreTrainedModel

from ktransformers import machine
from ktransformers.engine.limits import Sizer, check_request
from ktransformers.engine.memory import measure_footprint
from ktransformers.engine.prefix_cache import PrefixCache, common_length, whole_blocks
from ktransformers.engine.requests import FinishReason, Request, SchedulerStats
from ktransformers.engine.sequence import Job
from ktransformers.engine.states import States
from ktransformers.errors import KTransformersError, format_bytes
from ktransformers.kernels.gpu.attention import BLOCK_SIZE
from ktransformers.runtime import rope
from ktransformers.runtime.kv_cache.manager import Feed
from ktransformers.runtime.ragged import ragged_model

_BUSY_SHARE = 4  # while answers are being written, a chunk is this many times smaller
_CONSTRAINT_SECONDS = 0.002  # a step waits this long for its constraints, and then leaves the slow ones out
_IDLE_SECONDS = 0.01  # with nothing else to do it waits this long, and then looks for new and cancelled requests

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
    ) -> None:
        check_request(model, max_context, max_total_tokens)
        self._restart_length = rope.restart_length(model.config)
        self._runner = ragged_model(model)
        self._states = States(model, self._runner)
        self.vocab_size = self._states.vocabulary
        footprint, asked = measure_footprint(model, self._runner, self._states), (max_context, max_total_tokens)
        sizer = Sizer(model, footprint, chunk_size, max_running, max_waiting)
        self.limits = sizer.checked_limits(*asked)
        try:
            self._stores = self._runner.open_pages(self.limits.total_tokens // BLOCK_SIZE)
        except MemoryError:
            size, advice = format_bytes(self.limits.cache_bytes), sizer.advice(*asked, self._granted_tokens())
            raise KTransformersError(f"the system refused {size} for the cache. {advice}") from None
        self._preemptions = 0
        self.reset()

    def reset(self) -> None:
        """Forgets all requests and all that is cached, whatever state they are in."""
        pages = self.limits.total_tokens // BLOCK_SIZE
        self._cache = PrefixCache(self._stores, pages, self._states, self.limits.snapshot_bytes)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []  # the oldest first
        self._is_full = False  # until a request ends

    def prepare(self, request: Request) -> Job:
        """Checks it. The result belongs at the end of `waiting`."""
        return Job(request, self.limits.context, self.vocab_size)

    def stats(self) -> SchedulerStats:
        return SchedulerStats(len(self.running), len(self.waiting), *self._cache.usage(), self._preemptions)

    @torch.inference_mode()
    def step(self) -> None:
        for job in [job for job in (*self.running, *self.waiting) if job.request.cancelled.is_set()]:
            self.end(job, "cancelled")
        self._admit()
        batch = self._next_batch()
        if self._states.exist and max(batch.values(), default=0) >= BLOCK_SIZE:
            machine.trim_heap()  # or what modules have freed would add up from chunk to chunk
        apart = [job for job in batch if not self._runner.is_batched or len(job.prefix.tokens) < job.alone_until]
        passes = [{job: batch.pop(job)} for job in apart]
        for each in filter(None, [batch, *passes]):
            self._run(each)
        self._take_late_tokens([*batch, *apart])

    def end(self, job: Job, reason: FinishReason, error: Exception | None = None) -> None:
        if job in self.running:
            if error:
                self._cache.drop(job.prefix)
            else:
                self._cache.keep(job.prefix, job.is_answering)
            self.running.remove(job)
        else:
            self.waiting.remove(job)
        self._is_full = False
        job.end(reason, error)

    def _granted_tokens(self) -> int:
        """Of a cache that leaves as much again of what the system grants, as under `ulimit -v`."""
        pages = self.limits.total_tokens // BLOCK_SIZE
        while pages := pages // 2:
            with suppress(MemoryError):
                self._runner.open_pages(pages)
                break
        self._runner.open_pages(0)
        return pages // 2 * BLOCK_SIZE

    def _admit(self) -> None:
        """In order, each with room for its whole prompt. Answers take their room as they grow."""
        for job in list(self.waiting):
            if len(self.running) >= self.limits.running or (self._is_full and self.running):
                return
            if self._should_wait(job):
                continue
            if self._is_chunked(job):
                job.prefix, seen = self._cache.open(job.owner, job.tokens)
            else:
                job.prefix, seen = self._cache.open_empty(job.owner), 0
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
                job.landmarks = [whole_blocks(seen), *job.owner.landmarks]
            self.waiting.remove(job)
            self.running.append(job)

    def _is_chunked(self, job: Job) -> bool:
        """If not, its prefill is one pass from the first token on."""
        return job.prefill_length <= self._states.longest_chunked

    def _should_wait(self, job: Job) -> bool:
        """For a running one that is about to read a start that the two share."""
        coming = max((_will_read_for(other, job) for other in self.running if self._is_chunked(other)), default=0)
        if not coming or job.prefill_length > self._states.longest_reused:
            return False
        # The other may be reading for lack of a snapshot where it parts from a sequence that this one continues.
        return not self._states.need_snapshots or self._cache.reusable(job.owner, job.tokens) < coming

    def _next_batch(self) -> Batch:
        """The single tokens come first."""
        for job in list(self.running):
            while job in self.running and not self._cache.make_room(job.prefix, len(job.tokens)):
                self._preempt(self.running[-1])
        batch = {job: 1 for job in self.running if job.unread == 1}
        reading = [job for job in self.running if job.unread > 1]
        if not reading:
            return batch
        if self._is_read_whole(reading[0]):
            return batch | {reading[0]: reading[0].prefill_length}
        readable = {job: self._readable(job) for job in reading if not self._is_read_whole(job)}

        # The shortest go first, so that a long prompt holds nobody up. But the oldest is sure of half.
        room = -(-self.limits.chunk_tokens // (_BUSY_SHARE if batch else 1))
        counts = {reading[0]: min(readable[reading[0]], room // 2)}
        for job in sorted(readable, key=readable.__getitem__):
            counts[job] = min(readable[job], room - sum(count for other, count in counts.items() if other is not job))
        return batch | {job: self._aligned(job, count) for job, count in counts.items() if count}

    def _is_read_whole(self, job: Job) -> bool:
        return not job.prefix.tokens and not self._is_chunked(job)

    def _readable(self, job: Job) -> int:
        """The most tokens of its next pass."""
        start = len(job.prefix.tokens)
        if start >= self._states.longest_chunked:  # an answer that was paused is read again as it was written
            return 1
        ends = [len(job.tokens), self._states.longest_chunked, start + self.limits.chunk_after(start), *job.landmarks]
        return int(min(end for end in ends if end > start)) - start

    def _aligned(self, job: Job, count: int) -> int:
        """A chunk ends with a block where it can, since snapshots are taken only there."""
        start = len(job.prefix.tokens)
        if self._states.need_snapshots and count < job.unread and whole_blocks(start + count) > start:
            return whole_blocks(start + count) - start
        return count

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
            if not job.unread:
                try:
                    job.receive(scores)
                except Exception as error:  # no memory, or no thread
                    self.end(job, "error", error)
                    continue
            if job.unread or not job.next_token:
                self._advance(job)

    def _take_late_tokens(self, stepped: list[Job]) -> None:
        """A job that waits for its constraint has no unread token, so it is in no batch meanwhile."""
        late = {job: job.next_token for job in self.running if job.next_token and not job.unread}
        if not late:
            return
        if stepped:
            wait([late[job] for job in stepped if job in late], _CONSTRAINT_SECONDS)
        else:
            wait(late.values(), _IDLE_SECONDS, FIRST_COMPLETED)
        for job, token in late.items():
            if token.done():
                self._advance(job)

    def _advance(self, job: Job) -> None:
        """After a pass. If that has read all its tokens, it gets the next."""
        try:
            reason = None if job.unread else job.take_token()
        except Exception as error:
            return self.end(job, "error", error)
        if reason:
            self.end(job, reason)
        elif len(job.tokens) == self._restart_length and job.prefill_length < len(job.tokens):
            self._restart(job)
        elif len(job.prefix.tokens) % BLOCK_SIZE == 0:
            self._cache.snapshot(job.prefix)

    def _restart(self, job: Job) -> None:
        """Its cache holds keys with the angles of a short sequence, and it has just become a long one."""
        self._cache.drop(job.prefix)
        job.prefix, job.prefill_length = self._cache.open_empty(job.owner), len(job.tokens)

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


def _will_read_for(running: Job, waiting: Job) -> int:
    """The whole blocks of their common start, if at least a block of that is still unread."""
    if running.unread < BLOCK_SIZE or running.owner.salt != waiting.owner.salt:
        return 0
    common = whole_blocks(common_length(running.tokens, waiting.tokens))
    return common if common >= len(running.prefix.tokens) + BLOCK_SIZE else 0
