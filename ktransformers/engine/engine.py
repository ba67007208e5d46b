"""The scheduler on a thread of its own, for callers on any other."""

import threading
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel

from ktransformers.engine.requests import EngineClosed, FinishReason, QueueFull, Request, SchedulerStats
from ktransformers.engine.scheduler import Scheduler
from ktransformers.engine.sequence import Sequence
from ktransformers.errors import FatalGpuError, KTransformersError
from ktransformers.kernels.cpu import dismiss_threads, start_threads
from ktransformers.kernels.gpu_faults import check_gpus, watched_gpus

_WATCH_SECONDS = 1  # an idle engine looks at its GPUs this often, since hardware can fail at any time


class Engine:
    def __init__(self, model: PreTrainedModel, **limits: Any) -> None:
        """Takes the limits that `Scheduler` does."""
        self._scheduler = Scheduler(model, **limits)
        self.limits, self.vocab_size = self._scheduler.limits, self._scheduler.vocab_size
        self.failure: Future[KTransformersError] = Future()  # done if it stops without being closed, and says why
        self._changed = threading.Condition()  # guards the next three
        self._arrived: list[Sequence] = []
        self._stats = self._scheduler.stats()  # as of the last step
        self._is_closed = False
        self._has_threads = threading.Event()
        self._thread = threading.Thread(target=self._work, args=[torch.get_num_threads()], name="engine", daemon=True)
        dismiss_threads()
        self._thread.start()
        self._has_threads.wait()

    def submit(self, requests: Iterable[Request]) -> None:
        """All of them or, if this raises, none."""
        sequences = [self._scheduler.prepare(request) for request in requests]
        with self._changed:
            if self._is_closed:
                raise EngineClosed("the engine is shutting down.")
            unfinished = self._stats.running + self._stats.waiting + len(self._arrived)
            if unfinished + len(sequences) > (most := self.limits.running + self.limits.waiting):
                raise QueueFull(
                    f"{unfinished} requests are running or waiting, and the limit is {most}. Try again later."
                )
            self._arrived += sequences
            self._changed.notify()

    def stats(self) -> SchedulerStats:
        with self._changed:
            return replace(self._stats, waiting=self._stats.waiting + len(self._arrived))

    def close(self) -> None:
        """Cancels all requests, and waits for the step that is under way."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self, threads: int) -> None:
        try:
            start_threads(threads)
        finally:
            self._has_threads.set()
        try:
            while self._wait_for_work():
                self._step()
        except FatalGpuError as error:
            self._fail(error)
        except BaseException as error:  # such as a panic in a Rust library
            self._fail(KTransformersError(f"the engine has stopped after an internal error ({type(error).__name__})."))
            raise
        else:
            self._end_all("cancelled")
            self._scheduler.reset()

    def _fail(self, error: KTransformersError) -> None:
        """Frees nothing, because torch may abort the process if it has to call a dead context for that."""
        self.failure.set_result(error)
        self._end_all("error", error)

    def _end_all(self, reason: FinishReason, error: Exception | None = None) -> None:
        with self._changed:
            self._is_closed = True
        for sequence in (*self._scheduler.running, *self._scheduler.waiting, *self._arrived):
            sequence.end(reason, error)

    def _step(self) -> None:
        scheduler = self._scheduler
        if not (scheduler.running or scheduler.waiting):
            check_gpus()
            return
        try:
            scheduler.step()
        except FatalGpuError:
            raise
        except Exception as error:  # outside any one request, as when memory runs out, so no state can be trusted
            running, waiting = scheduler.running, scheduler.waiting
            scheduler.reset()
            if running:
                scheduler.waiting = waiting
            for sequence in running or waiting:
                sequence.end("error", error)

    def _wait_for_work(self) -> bool:
        """False once it is closed. With a GPU, it also returns now and then without any."""
        scheduler = self._scheduler
        with self._changed:
            self._stats = scheduler.stats()
            self._changed.wait_for(
                lambda: self._is_closed or self._arrived or scheduler.running or scheduler.waiting,
                _WATCH_SECONDS if watched_gpus else None,
            )
            if self._arrived:
                scheduler.waiting += self._arrived
                self._stats = replace(self._stats, waiting=len(scheduler.waiting))
                self._arrived.clear()
            return not self._is_closed
