"""Hands a layer's routed experts from a GPU's stream to the CPU and back, inside a graph too.

A kernel posts the inputs to a mailbox in pinned RAM, the stream signals a native thread, and later it waits for the
answer. csrc/runtime/handoff.h has the protocol.

A host callback holds up its stream until the driver has run it, so the one that signals goes on a branch, and the GPU's
own experts start meanwhile. The branch is joined before the callback that waits, since the driver may run unordered
callbacks one after the other, in any order. Flags stay on the one stream: a write does not wait for the host, and CUDA
cannot see the order that flags impose, so across streams it could schedule the wait first and deadlock.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any, Literal

import torch
import triton
import triton.language as tl

from ktransformers.errors import FatalGpuError, KTransformersError, warn
from ktransformers.kernels.cpu import as_array, native
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.gpu.pinning import PinError, mapped_zeros, pin_all
from ktransformers.kernels.self_check import attempt, require_close

Signalling = Literal["flags", "callbacks", "blocking"]
SIGNALLINGS: tuple[Signalling, ...] = ("callbacks", "flags", "blocking")  # a tie goes to the earlier

_BLOCK = 1024
_LAST_RESORT_TOKENS = 16  # of a mailbox in torch's pinned memory, which is never given back
_TRIALS = 9
_TIE = 1.1  # timings within this factor

# A stream may get to its last wait after the hand-off is gone, so these four bytes of each are never freed.
_done_flags: list[torch.Tensor] = []


@triton.jit(
    do_not_specialize=["layer", "deferred", "experts", "top_k"],
    do_not_specialize_on_alignment=["topk_ids", "topk_weights"],
)
def post_kernel(
    hidden: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    expert_map: tl.tensor,
    posted_hidden: tl.tensor,
    posted_ids: tl.tensor,
    posted_weights: tl.tensor,
    header: tl.tensor,
    done: tl.tensor,
    layer: tl.tensor,
    deferred: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    hidden_size: tl.tensor,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The grid is (tokens, blocks of columns)."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = token * hidden_size + columns
    tl.store(posted_hidden + values, tl.load(hidden + values, columns < hidden_size), columns < hidden_size)
    if tl.program_id(1) == 0:
        choices = token * top_k + tl.arange(0, CHOICES)
        is_choice = tl.arange(0, CHOICES) < top_k
        chosen = tl.load(topk_ids + choices, is_choice, other=-1)
        if expert_map is not None:  # an id that is out of range is passed on, for the CPU to report
            index_on_gpu = tl.load(expert_map + chosen, (chosen >= 0) & (chosen < experts), other=-1)
            chosen = tl.where(index_on_gpu >= 0, experts, chosen)
        tl.store(posted_ids + choices, chosen, is_choice)
        tl.store(posted_weights + choices, tl.load(topk_weights + choices, is_choice), is_choice)
        if token == 0:
            tl.store(header, layer)
            tl.store(header + 1, tl.num_programs(0))
            tl.store(header + 2, deferred)
            tl.store(done, 0)


class Handoff:
    """One for each GPU of a model. It keeps all the experts that it has been given.

    Its mailbox holds `max_tokens`, or fewer if the driver will not pin so much. A larger job takes several rounds.
    """

    def __init__(
        self, gpu: Gpu, cpu: native.Cpu, hidden_size: int, top_k: int, max_tokens: int, signalling: Signalling
    ) -> None:
        self.gpu, self.signalling = gpu, signalling
        self.hidden_size, self.top_k = hidden_size, top_k
        self.is_capturable = signalling != "blocking"

        self._header, self._hidden, self._ids, self._weights, self._result = self._pin_mailbox(max_tokens)
        self.max_tokens = len(self._hidden)
        self._done = gpu.host_zeros((1,), torch.int32)
        buffers = self._header, self._hidden.view(torch.uint16), self._ids, self._weights, self._result
        self._mailbox = native.Mailbox(cpu, *(buffer.numpy() for buffer in buffers))
        self._worker = self._start_worker() if self.is_capturable else None
        self._branch = gpu.new_stream() if signalling == "callbacks" else None
        self._branch_end: Any = None  # a mark, until the branch is joined

        self._layers: dict[native.Experts, int] = {}
        self._lock = threading.Lock()
        self._session_thread: int | None = None
        self._captured_jobs: int | None = None  # a count during a capture
        self._submitted_tokens = 0  # of the round that has not been waited for
        self._sums: torch.Tensor | None = None  # of its whole job, if that has several rounds

    def submit(
        self,
        experts: native.Experts,
        hidden: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        expert_map: torch.Tensor | None = None,
        deferred: int = 0,
    ) -> None:
        """Starts the CPU on bf16 `hidden` [tokens, hidden size], int32 `topk_ids` and fp32 `topk_weights`.

        It skips the id `experts.count`, and the GPU experts: those whose int32 `expert_map` entry is not negative. Each
        token's `deferred` experts of least weight are computed after this job's result, and added to the next job's.
        A job of several rounds defers nothing, as the next round is not the next layer.
        """
        self._check_order()
        if not (tokens := len(hidden)):
            raise ValueError("no tokens are submitted")
        if not 0 <= deferred < self.top_k:
            raise ValueError(f"{deferred} of a token's {self.top_k} experts cannot be deferred")
        _require("hidden", hidden, torch.bfloat16, tokens, self.hidden_size)
        _require("topk_ids", topk_ids, torch.int32, tokens, self.top_k)
        _require("topk_weights", topk_weights, torch.float32, tokens, self.top_k)
        _require("expert_map", expert_map, torch.int32, experts.count)

        if experts not in self._layers:
            self._layers[experts] = self._mailbox.add_layer(experts)
        post = partial(self._post, experts, expert_map)
        if tokens <= self.max_tokens:
            self._sums = None
            return post(hidden, topk_ids, topk_weights, deferred)
        # Only the last round is left running, so the caller may overwrite the inputs as after any other job.
        self._sums = hidden.new_empty(hidden.shape, dtype=torch.float32)
        for start in range(0, tokens, self.max_tokens):
            if start:
                self._sums[start - self.max_tokens : start].copy_(self._collect(), non_blocking=True)
            rows = slice(start, start + self.max_tokens)
            post(hidden[rows], topk_ids[rows], topk_weights[rows], 0)

    def wait(self) -> torch.Tensor:
        """The fp32 sums [tokens, hidden size], for Triton kernels that are launched before the next `submit`.

        They are in the mailbox or, after several rounds, on the GPU.
        """
        last_round, sums, self._sums = self._collect(), self._sums, None
        if sums is None:
            return last_round
        sums[-len(last_round) :].copy_(last_round, non_blocking=True)
        return sums

    @contextmanager
    def session(self) -> Iterator[None]:
        """Around a forward pass or a replay. Leaving it sleeps until the CPU is done, and raises what failed there."""
        if self._session_thread == threading.get_ident():
            yield
            return
        with self._lock:
            try:
                self._finish(abandon=True)  # what an interrupted session has left
                self._session_thread = threading.get_ident()
                yield
            except BaseException:
                self._finish(abandon=True)
                raise
            else:
                self._finish(abandon=False)
            finally:
                self._session_thread, self._submitted_tokens, self._sums = None, 0, None

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Like `Gpu.capture`, for work that submits. The result must be called inside a session."""
        if not self.is_capturable:
            raise RuntimeError("a blocking hand-off cannot be captured")

        def joined_work() -> None:
            try:
                work()
            finally:
                self._join()  # CUDA cannot end a capture with an open branch, even to report another error

        with self.session():
            self._check_order()
            try:
                self._captured_jobs = 0
                replay_graph = self.gpu.capture(joined_work)
                jobs = self._captured_jobs
                if self._submitted_tokens:
                    raise RuntimeError("a graph must wait for all that it submits")
            finally:
                self._captured_jobs, self._submitted_tokens = None, 0

        def replay() -> None:
            self._check_order()
            self._expect(jobs)
            replay_graph()

        return replay

    def _pin_mailbox(self, most_tokens: int) -> list[torch.Tensor]:
        def allocate(tokens: int, zeros: Callable[..., torch.Tensor]) -> list[torch.Tensor]:
            values, choices = (tokens, self.hidden_size), (tokens, self.top_k)
            inputs = (values, torch.bfloat16), (choices, torch.int32), (choices, torch.float32)
            return [zeros(*each) for each in (((3,), torch.int32), *inputs, (values, torch.float32))]

        for halvings in range(most_tokens.bit_length()):
            buffers = allocate(most_tokens >> halvings, mapped_zeros)
            if pin_all([(self.gpu, buffer) for buffer in buffers]):
                return buffers
        try:  # a driver that cannot pin memory in place may still allocate some
            return allocate(min(most_tokens, _LAST_RESORT_TOKENS), self.gpu.host_zeros)
        except torch.AcceleratorError as error:
            raise PinError(
                f"the driver will not pin even the little RAM through which {self.gpu.name} reaches the CPU experts. "
                'Free the pinned memory of other models and programs, or use device="cpu".'
            ) from error

    def _post(
        self,
        experts: native.Experts,
        expert_map: torch.Tensor | None,
        hidden: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        deferred: int,
    ) -> None:
        gpu = self.gpu
        gpu.launch(
            post_kernel,
            (len(hidden), triton.cdiv(self.hidden_size, _BLOCK)),
            *(hidden.contiguous(), topk_ids.contiguous(), topk_weights.contiguous(), expert_map),
            *(self._hidden, self._ids, self._weights, self._header, self._done),
            *(self._layers[experts], deferred, experts.count, self.top_k, self.hidden_size),
            CHOICES=max(32, triton.next_power_of_2(self.top_k)),
            BLOCK=_BLOCK,
        )
        self._submitted_tokens = len(hidden)
        if not self._worker:
            return
        self._expect(1)
        with gpu.current():
            if self._branch is None:
                return self._worker.enqueue_request(gpu.stream_handle())
            posted = gpu.mark()
            with gpu.on_stream(self._branch):
                gpu.wait_for(posted)
                try:
                    self._worker.enqueue_request(gpu.stream_handle())
                finally:
                    self._branch_end = gpu.mark()

    def _collect(self) -> torch.Tensor:
        tokens, self._submitted_tokens = self._submitted_tokens, 0
        if not tokens:
            raise RuntimeError("nothing has been submitted")
        if self._worker:
            self._join()
            with self.gpu.current():
                self._worker.enqueue_wait(self.gpu.stream_handle())
        else:
            self.gpu.synchronize()
            self._mailbox.answer()
        return self._result[:tokens]

    def _join(self) -> None:
        end, self._branch_end = self._branch_end, None
        if end is not None:
            self.gpu.wait_for(end)

    def _start_worker(self) -> native.Handoff:
        request = self.gpu.host_zeros((1,), torch.int32)
        _done_flags.append(self._done)
        with self.gpu.current():
            self.gpu.synchronize()  # gives this thread the context, which the driver's calls need
            flags = request.numpy(), self._done.numpy()
            try:
                return native.Handoff(self._mailbox, *flags, self.signalling, self.gpu.driver_library)
            except RuntimeError as error:
                raise KTransformersError(f"the GPU cannot signal the CPU with {self.signalling}: {error}") from error

    def _expect(self, jobs: int) -> None:
        if self._captured_jobs is not None:
            self._captured_jobs += jobs
        elif self._worker:
            self._worker.expect(jobs, self.gpu.stream_handle())

    def _finish(self, abandon: bool) -> None:
        if not self._worker:
            self._mailbox.forget_deferred()
            return
        if abandon:
            self._worker.abandon()
        self._join()  # the worker takes an idle stream to mean that no request is on its way
        with self.gpu.current():
            self._worker.finish()

    def _check_order(self) -> None:
        """Each of these mistakes would leave the stream waiting forever."""
        if self._session_thread != threading.get_ident():
            raise RuntimeError("the CPU experts can be used only inside a session")
        if self._submitted_tokens:
            raise RuntimeError("the last job has not been waited for")
        if self._captured_jobs is None and self.gpu.is_capturing():
            raise RuntimeError("work that submits must be captured by Handoff.capture")


def _require(name: str, tensor: torch.Tensor | None, dtype: torch.dtype, *shape: int) -> None:
    if tensor is not None and (tensor.dtype, tensor.shape) != (dtype, shape):
        raise ValueError(f"{name} is {tensor.dtype} {tuple(tensor.shape)}, expected {dtype} {shape}")


def choose_signalling(
    gpu: Gpu, cpu: native.Cpu, requested: str, broken: Mapping[str, str]
) -> tuple[Signalling, dict[Signalling, float]]:
    """The one that is requested or, for "auto", the fastest that works; and the timings that the choice rests on.

    The `broken` ones are never run. They have been reported already, each with its reason.
    """
    candidates = SIGNALLINGS[:-1] if requested == "auto" else [way for way in SIGNALLINGS if way == requested]
    fatal = FatalGpuError, PinError, torch.OutOfMemoryError
    problems = {
        way: f"{gpu.name} cannot hand work to the CPU experts with {way}: {reason.rstrip('.')}"
        for way in candidates
        if (reason := broken.get(way) or attempt(partial(check_signalling, gpu, cpu, way), fatal)[1])
    }
    if working := [way for way in candidates if way not in problems]:
        seconds = time_signallings(gpu, cpu, working)
        return fastest(seconds), seconds
    if requested != "auto":
        raise KTransformersError(f'{problems[candidates[0]]}. handoff="auto" chooses a way that works.')
    if unreported := [problem for way, problem in problems.items() if way not in broken]:
        warn(f"{'; '.join(unreported)}. Using the blocking hand-off instead, so decoding may be slower.")
    return "blocking", {}


def fastest(seconds: Mapping[Signalling, float]) -> Signalling:
    return next(way for way in SIGNALLINGS if way in seconds and seconds[way] <= _TIE * min(seconds.values()))


def time_signallings(
    gpu: Gpu, cpu: native.Cpu, ways: Sequence[Signalling], hidden_size: int = 2048, layers: int = 16
) -> dict[Signalling, float]:
    """The seconds that each adds to a decoded layer: posting, both signals, and a kernel that reads the result.

    The ways take turns, and each gets its median, so neither a stall nor a busy spell can decide between them.
    """
    trials = {way: _trials(gpu, cpu, way, hidden_size, layers) for way in ways}
    rounds = [{way: next(trials[way]) for way in ways} for _ in range(_TRIALS)]
    return {way: median(each[way] for each in rounds) / layers for way in ways}


def _trials(gpu: Gpu, cpu: native.Cpu, signalling: Signalling, hidden_size: int, layers: int) -> Iterator[float]:
    """The seconds of one step after another. Their token chooses no expert, so the CPU answers at once."""
    experts = random_experts(cpu, 1, hidden_size, 32, torch.Generator())
    handoff = Handoff(gpu, cpu, hidden_size, 1, 1, signalling)
    hidden = torch.zeros(1, hidden_size, dtype=torch.bfloat16, device=gpu.device)
    ids = torch.full((1, 1), experts.count, dtype=torch.int32, device=gpu.device)
    weights, result = (torch.zeros(1, size, dtype=torch.float32, device=gpu.device) for size in (1, hidden_size))

    def work() -> None:
        for _ in range(layers):
            handoff.submit(experts, hidden, ids, weights)
            grid = (triton.cdiv(hidden_size, _BLOCK),)
            gpu.launch(fetch_kernel, grid, handoff.wait(), result, hidden_size, BLOCK=_BLOCK)

    with handoff.session():
        work()  # compiles the kernels
    run = handoff.capture(work) if handoff.is_capturable else work
    while True:
        with handoff.session():
            start = gpu.mark(timed=True)
            run()
            end = gpu.mark(timed=True)
        yield gpu.seconds_between(start, end)


def check_signalling(gpu: Gpu, cpu: native.Cpu, signalling: Signalling) -> None:
    """Raises unless small jobs come back right, eagerly and from a graph. New inputs expose stale answers."""
    layers, size, count, top_k = 2, 64, 4, 2
    random = torch.Generator().manual_seed(0)
    experts = random_experts(cpu, count, size, size, random)
    handoff = Handoff(gpu, cpu, size, top_k, 1, signalling)

    def new_inputs() -> list[torch.Tensor]:
        return [
            torch.randn(layers, 1, size, generator=random, dtype=torch.bfloat16, device="cpu"),
            torch.randint(count, (layers, 1, top_k), generator=random, dtype=torch.int32, device="cpu"),
            torch.rand(layers, 1, top_k, generator=random, dtype=torch.float32, device="cpu"),
        ]

    inputs = [tensor.to(gpu.device) for tensor in new_inputs()]
    results = torch.zeros(layers, 1, size, dtype=torch.float32, device=gpu.device)

    def work() -> None:
        for layer in range(layers):
            handoff.submit(experts, inputs[0][layer], inputs[1][layer], inputs[2][layer])
            gpu.launch(fetch_kernel, (1,), handoff.wait(), results[layer], size, BLOCK=_BLOCK)

    def compare(run: Callable[[], None]) -> None:
        values = new_inputs()
        for tensor, new in zip(inputs, values, strict=True):
            tensor.copy_(new)
        with handoff.session():
            run()
        hidden, topk_ids, topk_weights = (tensor[:, 0] for tensor in values)
        expected = cpu.experts(experts, as_array(hidden), as_array(topk_ids, torch.int64), as_array(topk_weights))
        require_close("what comes back", results[:, 0], torch.from_numpy(expected), tolerance=0)

    compare(work)
    if handoff.is_capturable:
        replay = handoff.capture(work)
        for _ in range(2):
            compare(replay)


@triton.jit(do_not_specialize=["count"])
def fetch_kernel(source: tl.tensor, target: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Reads a result as the model's kernels do. A copy would take another path, past the GPU's caches."""
    values = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + values, tl.load(source + values, values < count), values < count)


def random_experts(
    cpu: native.Cpu, count: int, hidden_size: int, width: int, random: torch.Generator | None = None
) -> native.Experts:
    def matrix(rows: int, columns: int) -> native.Matrix:
        packed = native.Matrix("F32", count, rows, columns)
        for index in range(count):
            values = torch.randn(rows, columns, generator=random, dtype=torch.float32, device="cpu") / columns**0.5
            cpu.pack(packed, index, 0, values.view(torch.uint8).numpy())
        return packed

    projections = matrix(width, hidden_size), matrix(width, hidden_size), matrix(hidden_size, width)
    return native.Experts([projections], native.Gating())
