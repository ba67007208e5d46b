"""The part of `torch.cuda` that we use, on the simulated cards. `is_available` still says no.

Where torch 2.11 to 2.14 differ, this does what is worse for us. A test binds each signature to the real one.
"""

import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch

from tests.gpu.support.card import CARDS, DRIVER, ILLEGAL_ACCESS, INVALIDATED, GeneratorState, cuda_error
from tests.gpu.support.memory import Pool
from tests.gpu.support.streams import STEP_SECONDS, Capture, Node, Queue, spoil


class _Thread(threading.local):
    card = CARDS[0]


_thread = _Thread()
_pools = {}  # by (card, handle)
_last_replays = {}  # by pool: (stream, its length then, the tensors that the graph has left in the pool)


def current_card():
    return _thread.card


def _card(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return _thread.card if index is None else CARDS[index]


def init():
    DRIVER.start()


def is_initialized():
    return DRIVER.is_started


def device_count():
    """NVML answers, whatever the driver's version."""
    return len(CARDS)


def current_device():
    DRIVER.start()
    return _thread.card.index


def get_device_properties(device=None):
    DRIVER.start()
    card = _card(device)
    return SimpleNamespace(
        name="Simulated GPU",
        uuid=f"00000000-0000-0000-0000-{card.index:012}",
        major=8,
        minor=9,
        multi_processor_count=4,  # few, since grids that are sized by it are interpreted
        total_memory=card.memory.total,
        memory_bus_width=384,  # an RTX 4090's
    )


@contextmanager
def device(device):
    outer, card = _thread.card, _card(device)
    card.require_context()
    _thread.card = card
    try:
        yield
    finally:
        _thread.card = outer


def synchronize(device=None):
    card = _card(device)
    for each in card.streams:
        card.sync_host("synchronize", stream=each)


def mem_get_info(device=None):
    card = _card(device)
    card.check()
    return card.memory.free, card.memory.total


def memory_allocated(device=None):
    return _card(device).memory.allocated


def memory_reserved(device=None):
    return _card(device).memory.reserved


def max_memory_allocated(device=None):
    return _card(device).memory.peak


def max_memory_reserved(device=None):
    return _card(device).memory.peak_reserved


def reset_peak_memory_stats(device=None):
    memory = _card(device).memory
    memory.peak, memory.peak_reserved = memory.allocated, memory.reserved


def empty_cache():
    for card in CARDS:
        if card.has_context:
            card.check()
        if not card.captures:
            card.drain()  # cudaFree waits for the whole card
        card.memory.empty_cache()


class Stream:
    def __init__(self, device=None):
        card = _card(device)
        card.check()
        self._stream = card.next_stream()

    def __eq__(self, other):
        return isinstance(other, Stream) and self._stream is other._stream

    def __hash__(self):
        return self._stream.handle

    @property
    def device(self):
        return self._stream.card.device

    @property
    def cuda_stream(self):
        return self._stream.handle

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        stream, card, capture = self._stream, self._stream.card, event._capture
        card.check()
        if capture and capture not in card.captures:
            raise cuda_error("invalid argument: the event was recorded in a capture that has ended")
        if stream.capture and stream.capture is not capture:
            stream.capture.is_invalidated = True
            raise cuda_error("dependency created on uncaptured work in another stream")
        if capture:
            stream.capture = capture
            capture.queues.setdefault(stream, Queue()).wait_for(event._point)
        elif event._point:
            stream.wait_for(event._point)
            stream.seconds = max(stream.seconds, event._seconds)
            if stream is card.default_stream and not card.is_lagging:
                card.run_to(event._point)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        self._stream.card.sync_host("synchronize", stream=self._stream)


def _wrapped(card_stream):
    wrapper = object.__new__(Stream)
    wrapper._stream = card_stream
    return wrapper


def current_stream(device=None):
    DRIVER.start()
    return _wrapped(_card(device).stream)


def default_stream(device=None):
    DRIVER.start()
    return _wrapped(_card(device).default_stream)


@contextmanager
def stream(stream):
    card, outer_card = stream._stream.card, _thread.card
    outer, card.thread.stream, _thread.card = card.stream, stream._stream, card
    try:
        yield
    finally:
        card.thread.stream, _thread.card = outer, outer_card
        outer_card.require_context()  # torch sets the outer device, which gives it a context


def is_current_stream_capturing():
    return _thread.card.stream.capture is not None


class Event:
    def __init__(self, enable_timing=False):
        self._is_timed = enable_timing
        self._card = self._capture = self._point = None

    def record(self, stream=None):
        stream = (stream or current_stream())._stream
        stream.card.check()
        self._card, self._capture, self._seconds = stream.card, stream.capture, stream.seconds
        self._point = (stream.capture.queues[stream] if stream.capture else stream).end

    def synchronize(self):
        if self._capture:
            self._capture.is_invalidated = True
            raise cuda_error("operation not permitted on an event last recorded in a capturing stream")
        if self._card:
            self._card.sync_host("waiting for an event", self._point, self._card.default_stream)

    def elapsed_time(self, end_event):
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if any(queue.done < count for queue, count in (self._point | end_event._point).items()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end_event._seconds - self._seconds)


class Generator:
    """Only whether it is in a capture, when drawing from it outside that capture raises."""

    def __init__(self, holder):
        self._holder = holder

    def clone_state(self):
        return Generator(SimpleNamespace(generator_state=GeneratorState()))

    def graphsafe_get_state(self):
        return Generator(SimpleNamespace(generator_state=self._holder.generator_state))

    def graphsafe_set_state(self, _new_state):
        self._holder.generator_state = _new_state._holder.generator_state


default_generators = tuple(Generator(card) for card in CARDS)


def graph_pool_handle():
    return 0, object()


class CUDAGraph:
    last_nodes = ()  # of the last graph that was captured
    _orders = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert capture_error_mode == "thread_local", "other threads' calls would spoil the capture"
        card = _thread.card
        card.check()
        self._generator_state = card.generator_state
        self._generator_state.is_capturing = True
        self._stream = origin = card.stream
        if origin is card.default_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if (key := (card, pool or graph_pool_handle())) not in _pools:
            card.memory.pools.append(_pools.setdefault(key, Pool()))
        elif not _pools[key].graphs:
            raise RuntimeError("it->second->use_count > 0 INTERNAL ASSERT FAILED")
        self._pool = _pools[key]
        if self._pool.is_recording or self._pool.is_recording_on_host:
            raise RuntimeError("beginAllocateToPool: already recording to mempool_id")
        self._pool.graphs += 1
        self._pool.is_recording = self._pool.is_recording_on_host = True
        if origin.capture:
            raise cuda_error("the operation cannot be performed in the present state")
        origin.capture = Capture(origin, self._pool, threading.get_ident())
        card.captures.append(origin.capture)

    def capture_end(self):
        """A failure leaves the pool recording and the generator capturing, as in torch 2.11."""
        card, capture = self._stream.card, self._stream.capture
        if card.stream is not self._stream:
            raise RuntimeError("Capture must end on the same stream it began on.")
        card.captures.remove(capture)
        for each in capture.queues:
            each.capture = None
        card.check()
        if capture.is_invalidated:
            raise cuda_error(INVALIDATED)
        if not capture.is_joined:
            raise cuda_error("capturing stream has unjoined work")
        self._pool.is_recording = self._pool.is_recording_on_host = self._generator_state.is_capturing = False

        blocks = {getattr(tensor.untyped_storage(), "block", None): tensor for tensor in capture.tensors}
        blocks.pop(None, None)
        self._blocks = capture.blocks | set(blocks)
        self._inputs = {block: tensor for block, tensor in blocks.items() if block.pool is card.memory.default_pool}
        self._outputs = [tensor for block, tensor in blocks.items() if block.pool is self._pool and not block.is_freed]
        self._orders, CUDAGraph.last_nodes = capture.orders(), [replace(node, run=None) for node in capture.nodes]

    def replay(self):
        if self._orders is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        card, pool = self._stream.card, self._pool
        card.check()
        last_stream, count, outputs = _last_replays.get(pool, (card.stream, 0, ()))
        if not card.comes_after(card.stream, last_stream, count):
            raise RuntimeError("two graphs that share a pool may run at the same time")
        if any(block.is_unmapped for block in self._blocks):
            card.kill(f"{ILLEGAL_ACCESS}: a graph uses memory that has been freed")
        # What another graph has left in the pool may lie where this one has its temporaries.
        garbage = [*outputs] if outputs is not self._outputs else []
        garbage += [tensor for block, tensor in self._inputs.items() if block.is_freed]  # now another tensor's
        steps = [partial(spoil, tensor) for tensor in garbage] + self._orders[0]
        self._orders.reverse()
        card.enqueue(Node("driver", "cudaGraphLaunch", partial(card.run, steps)), seconds=STEP_SECONDS * len(steps))
        _last_replays[pool] = card.stream, card.stream.length, self._outputs

    def __del__(self):
        """As in torch 2.12 and later, every graph of the stream loses its cuBLAS workspace."""
        if self._orders is not None:
            workspaces = self._stream.card.workspaces
            for key in [key for key in list(workspaces) if key[1] is self._stream]:
                del workspaces[key]
            self._pool.graphs -= 1


def _cuda_hasPrimaryContext(device_index):
    return CARDS[device_index].has_context


def _cuda_endAllocateToPool(device, mempool_id):
    pool = _pools.get((CARDS[device], mempool_id))
    if not (pool and pool.is_recording):
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
    pool.is_recording = False


REPLACEMENTS = {
    torch.cuda: [
        *(init, is_initialized, device_count, current_device, get_device_properties, device, synchronize),
        *(mem_get_info, memory_allocated, memory_reserved, max_memory_allocated, max_memory_reserved),
        *(reset_peak_memory_stats, empty_cache),
        *(Stream, Event, current_stream, default_stream, stream),
        *(CUDAGraph, graph_pool_handle, is_current_stream_capturing),
    ],
    torch._C: [_cuda_hasPrimaryContext, _cuda_endAllocateToPool],
}
ORIGINALS = {each: getattr(module, each.__name__, None) for module, group in REPLACEMENTS.items() for each in group}


def install():
    for module, group in REPLACEMENTS.items():
        for replacement in group:
            setattr(module, replacement.__name__, replacement)
    torch.cuda.default_generators = default_generators
