"""Runs chat templates and grammars in worker processes, where a hang, a crash or a memory blowup harms nothing else.

The model's process is never forked. A fresh interpreter, the fork server, does the slow imports once, and from then on
forks a worker in milliseconds. `sandbox_worker.py` has the code of those processes.
"""

import os
import pickle
import queue
import socket
import subprocess
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

import psutil

from ktransformers.child_process import python_command
from ktransformers.engine.cancellation import check_cancelled, permit
from ktransformers.errors import KTransformersError

MAX_MEMORY = 512 * 2**20  # bytes that a worker may allocate

_MAX_KEPT_MEMORY = 128 * 2**20  # a worker that has grown by more is not used again
_MAX_IDLE = 4
_TICK = 0.05  # seconds between two checks of a worker's limits and of cancellation
_QUEUE_TICK = 0.25  # the same for a request that waits for a worker, as hundreds may be waiting
_SHORT_WAIT = 0.005  # seconds that such a request waits before it releases its permit
_QUICK_SECONDS = 0.2  # of CPU time. A call that needs more is slow.
_MAX_SLOW = 4
_SLOW_NICENESS = 10  # gives it a tenth of a core that the model is using, which is within _MAX_SLOWDOWN
_MAX_SLOWDOWN = 20  # a limit is on CPU time, but a stalled worker is killed after this many times as long
# The fork server gets its own process group, so that Ctrl-C does not reach it. It gets no session of its own, because
# Linux would then give it a separate share of the cores, whatever its niceness.
_MAIN = "import os; os.setpgid(0, 0); from ktransformers.chat.sandbox_worker import main; main()"
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1", "RUST_BACKTRACE": "0"}

_Result = TypeVar("_Result")
_OnQuestion = Callable[[Any], Any]  # answers a worker's calls of `ask_parent`
_when_slow: ContextVar[Callable[["Worker"], None] | None] = ContextVar("when_slow", default=None)


class LimitExceeded(KTransformersError):
    """The work took too much time or memory."""


class TimeLimit:
    """A budget of CPU time, which several calls may share."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.spent = 0.0

    def check(self, running: float = 0) -> None:
        if self.spent + running > self.seconds:
            self.spent += running
            raise LimitExceeded(f"it takes more than the limit of {self.seconds:.3g} seconds.")


class Worker:
    """A process with a copy of its fork server's state. It exits when this object is freed. Not thread-safe."""

    def __init__(self, connection: Connection, on_question: _OnQuestion) -> None:
        self._connection, self._on_question = connection, on_question
        self._process = psutil.Process(connection.recv())
        self._first_memory = self._process.memory_info().rss
        self._cpu_seconds = 0.0  # used up to the end of its last call

    def call(self, function: Callable[..., _Result], *arguments: Any, limit: TimeLimit) -> _Result:
        """Runs `function(state, *arguments)` in the worker.

        An exception in the function becomes a KTransformersError with the same first line. `LimitExceeded` and
        `Cancelled` also kill the worker.
        """
        check_cancelled()
        limit.check()
        try:
            request = pickle.dumps((function, arguments))
        except RecursionError:
            raise KTransformersError("its input is nested too deeply.") from None
        try:
            kind, value = self._exchange(request, limit)
            while kind == "question":
                kind, value = self._exchange(pickle.dumps(self._on_question(value)), limit)
        except BaseException:
            self.kill()
            raise
        if kind == "error":
            raise KTransformersError(value)
        return value

    def is_alive(self) -> bool:
        """An idle worker's connection is readable only once the worker has died."""
        return not self._connection.closed and not self._connection.poll()

    def is_bloated(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            return self._process.memory_info().rss - self._first_memory > _MAX_KEPT_MEMORY
        return False

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.kill()
        self._connection.close()

    def lower_priority(self) -> None:
        """Lowers it for the rest of this call. Niceness belongs to a thread, which the worker then replaces."""
        niceness = self._process.nice() + _SLOW_NICENESS
        for thread in self._process.threads():
            if thread.id != self._process.pid:
                with suppress(OSError):  # the call has just ended
                    os.setpriority(os.PRIO_PROCESS, thread.id, niceness)

    def _exchange(self, request: bytes, limit: TimeLimit) -> tuple[str, Any]:
        start = time.monotonic()
        try:
            self._connection.send_bytes(request)
            while not self._connection.poll(_TICK):
                check_cancelled()
                permit.get().release()
                times = self._process.cpu_times()
                running = times.user + times.system - self._cpu_seconds
                limit.check(max(running, (time.monotonic() - start) / _MAX_SLOWDOWN))
                if limit.spent + running > _QUICK_SECONDS and (when_slow := _when_slow.get()):
                    when_slow(self)
            kind, value, cpu_seconds = self._connection.recv()
        except (EOFError, OSError, psutil.NoSuchProcess):  # native code dies when it runs out of heap or of stack
            raise LimitExceeded(
                f"it needs more than the limit of {MAX_MEMORY >> 20} MiB of memory, or is nested too deeply."
            ) from None
        limit.spent += cpu_seconds - self._cpu_seconds
        self._cpu_seconds = cpu_seconds
        return kind, value


class ForkServer:
    """Forks workers that start with the result of `setup`, which must not need torch. Safe to share between threads.

    Its process exits when our end of its socket closes, however this process ends, and the workers die with it.
    """

    def __init__(self, setup: Callable[[], object], on_question: _OnQuestion = lambda _: None) -> None:
        self._setup, self._on_question = pickle.dumps(setup), on_question
        self._running: _ServerProcess | None = None
        self._lock = threading.Lock()

    def start(self) -> "_ServerProcess":
        """Starts the process unless it is running, without waiting for `setup`."""
        with self._lock:
            if self._running is None or self._running.process.poll() is not None:
                self._running = _ServerProcess(self._setup)
            return self._running

    def fork(self) -> Worker:
        server = self.start()
        ours, theirs = Pipe()
        try:
            with theirs:
                socket.send_fds(server.socket, [b"."], [theirs.fileno()])
            while not ours.poll(_TICK):
                check_cancelled()
                permit.get().release()
            return Worker(ours, self._on_question)
        except (EOFError, OSError) as error:
            raise RuntimeError(f"cannot start a worker process: {server.last_error() or error!r}") from error


class Sandbox:
    """A pool of workers for the functions of one module. Safe to share between threads."""

    def __init__(self, module: str, workers: int) -> None:
        self._module, self._workers = module, workers
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # two processes must not talk to one worker

    def start(self) -> None:
        """Starts the fork server early, so that it imports the module while the caller does something else."""
        self._server.start()

    def call(self, function: Callable[..., _Result], *arguments: Any, limit: TimeLimit) -> _Result:
        """Runs `function(*arguments)` in a worker. It raises the same errors as `Worker.call`."""
        return self._limiter.run(lambda: self._attempt(partial(function, *arguments), limit))

    def _attempt(self, function: Callable[[], _Result], limit: TimeLimit) -> _Result:
        worker = self._take_worker()
        try:
            return worker.call(_apply, function, limit=limit)
        finally:
            if self._idle.qsize() < _MAX_IDLE and not worker.is_bloated():
                self._idle.put(worker)

    def _take_worker(self) -> Worker:
        with suppress(queue.Empty):  # prefer a used worker: its caches are warm, and most calls are short
            while True:
                if (worker := self._idle.get(timeout=_TICK)).is_alive():
                    return worker
        return self._server.fork()

    def _reset(self) -> None:
        self._server = ForkServer(partial(import_module, self._module))
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        self._limiter = WorkerLimiter(self._workers)


class WorkerLimiter:
    """Bounds the number of busy workers, and so their memory, without making quick work wait for slow work.

    All work starts in the quick lane. Once it proves slow, it goes on in the slow lane, at a lower priority. If that
    lane is full, its worker is killed, and it starts again when there is room.
    """

    def __init__(self, quick: int) -> None:
        self._quick, self._slow = LifoSemaphore(quick), LifoSemaphore(_MAX_SLOW)

    def run(self, work: Callable[[], _Result]) -> _Result:
        """Runs `work`, which calls a worker. It is run again if the slow lane was full."""
        try:
            with suppress(_SlowLaneFull):
                return copy_context().run(self._attempt, work, self._quick)
            return copy_context().run(self._attempt, work, self._slow)
        finally:
            permit.get().reacquire()  # only after leaving the lane, which other requests are waiting for

    def _attempt(self, work: Callable[[], _Result], lane: "LifoSemaphore") -> _Result:
        def slow_down(worker: Worker) -> None:
            nonlocal lane
            if lane is self._quick:
                if not self._slow.try_acquire():
                    raise _SlowLaneFull
                lane = self._slow
                self._quick.release()
            worker.lower_priority()

        _when_slow.set(slow_down)
        lane.acquire()
        try:
            return work()
        finally:
            lane.release()


class _SlowLaneFull(Exception):
    pass


class LifoSemaphore:
    """A last-in, first-out semaphore. A cancelled request stops waiting for it.

    A queue forms only behind slow work, and a new request should not have to wait for all of that.
    """

    def __init__(self, count: int) -> None:
        self._free = count
        self._waiting: list[threading.Event] = []
        self._lock = threading.RLock()

    def try_acquire(self) -> bool:
        with self._lock:
            is_free = self._free > 0
            self._free -= is_free
            return is_free

    def acquire(self) -> None:
        with self._lock:
            if self.try_acquire():
                return
            self._waiting.append(granted := threading.Event())
        try:
            granted.wait(_SHORT_WAIT)
            while not granted.is_set():
                check_cancelled()
                permit.get().release()
                granted.wait(_QUEUE_TICK)
        except BaseException:
            with self._lock:
                if granted.is_set():
                    self.release()
                else:
                    self._waiting.remove(granted)
            raise

    def release(self) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.pop().set()
            else:
                self._free += 1


class _ServerProcess:
    def __init__(self, setup: bytes) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                python_command(_MAIN),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                cwd="/",
                env=os.environ | _ENVIRONMENT,
            )
        weakref.finalize(self, _stop, self.process, self.socket)
        with suppress(ConnectionError), Connection(os.dup(self.socket.fileno())) as connection:  # `fork` reports it
            connection.send_bytes(setup)

    def last_error(self) -> str:
        """The last line of the process's stderr, which stays open only until its setup is done."""
        assert self.process.stderr
        return self.process.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]


def _stop(process: subprocess.Popen[bytes], ours: socket.socket) -> None:
    with process, ours:
        process.kill()


def _apply(_: object, function: Callable[[], _Result]) -> _Result:
    return function()
