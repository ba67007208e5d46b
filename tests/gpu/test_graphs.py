"""The memory of graphs, captures that fail, and models that share a GPU."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ktransformers.kernels.gpu.streaming import Streamer
from ktransformers.runtime.gpu import executor
from tests.gpu.support.models import assert_close, assert_matches, in_pieces, loaded
from tests.gpu.support.rig import lagging
from tests.support import tiny


class Product:
    """A graph with a call of cuBLAS and a temporary. So long a sum makes cuBLAS use its workspace."""

    def __init__(self, gpu, during=lambda: None):
        self.x, self.weights = torch.zeros(2, 4, 32768, device=gpu.device)
        self.weights.fill_(1)
        self.out = torch.zeros(4, 4, device=gpu.device)
        self.run()
        self.replay = gpu.capture(lambda: (self.run(), during()))

    def run(self):
        self.out.copy_(self.x @ self.weights.T)

    def check(self, value=3):
        self.x.fill_(value)
        self.replay()
        assert (self.out == value * 32768).all()


def in_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def drop(*_):
    gc.collect()
    torch.cuda.empty_cache()


def test_dropping_a_graph_frees_nothing_that_another_uses(gpu):
    products = [Product(gpu) for _ in range(3)]
    while products:
        for value, product in enumerate(reversed(products)):
            product.check(value)
        del products[0], product
        drop()
    Product(gpu).check()  # the pool outlives them all


def test_graphs_share_their_temporaries(gpu):
    def capture():
        return gpu.capture(lambda: torch.zeros(2**25, dtype=torch.uint8, device=gpu.device))

    replays = [capture()]
    reserved = torch.cuda.memory_reserved(gpu.device)
    replays += [capture() for _ in range(3)]
    assert torch.cuda.memory_reserved(gpu.device) - reserved < 2**25


@pytest.mark.simulated
def test_a_capture_can_use_the_memory_that_prefill_has_left_idle(gpu):
    gpu.free_bytes = 2**27
    torch.empty(2**27, dtype=torch.uint8, device=gpu.device)
    assert torch.cuda.mem_get_info(gpu.device)[0] == 0
    gpu.capture(lambda: torch.empty(2**26, dtype=torch.uint8, device=gpu.device))


@pytest.mark.simulated
def test_the_pools_idle_memory_is_not_counted_as_free(gpu):
    gpu.free_bytes = 2**27
    gpu.capture(lambda: torch.empty(2**27, dtype=torch.uint8, device=gpu.device))
    free = gpu.free_memory()
    assert free < 2**27
    torch.empty(free, dtype=torch.uint8, device=gpu.device)


def test_replays_on_two_streams_do_not_overlap(gpu):
    first, second, stream = Product(gpu), Product(gpu), gpu.new_stream()
    first.x.fill_(1)
    second.x.fill_(2)
    gpu.synchronize()
    with lagging(gpu):
        first.replay()
        with gpu.on_stream(stream):
            second.replay()
        first.replay()
    assert (first.out == 32768).all() and (second.out == 2 * 32768).all()


@pytest.mark.parametrize("failure", ["an exception", "a wait", "an unjoined stream"])
def test_all_goes_on_after_a_failed_capture(gpu, failure):
    earlier, stream = Product(gpu), gpu.new_stream()

    def fail():
        if failure == "a wait":
            gpu.synchronize()
        forked = gpu.mark()
        with gpu.on_stream(stream):
            gpu.wait_for(forked)
            earlier.out.zero_()
        if failure == "an exception":
            raise RuntimeError("the first error of the capture")

    cause = {"an exception": "the first error", "a wait": "not permitted", "an unjoined stream": "unjoined"}[failure]
    with pytest.raises(RuntimeError, match=cause):
        Product(gpu, during=fail)
    assert not gpu.is_capturing() and not gpu.fatal_error() and gc.isenabled()
    assert torch.rand(3, device=gpu.device).isfinite().all()

    torch.empty(2**26, dtype=torch.uint8, device=gpu.device)
    reserved = torch.cuda.memory_reserved(gpu.device)
    drop()
    assert torch.cuda.memory_reserved(gpu.device) <= reserved - 2**26
    Product(gpu).check()
    earlier.check()


def test_other_threads_go_on_during_a_capture(gpu):
    other, streamer, rows = Product(gpu), Streamer(gpu, 64), torch.arange(32).view(4, 1, 8)

    def work():
        other.check()
        assert torch.rand(3, device=gpu.device).isfinite().all()
        pieces = [piece.view(torch.int64).cpu() for piece, _ in streamer.stream([rows], range(4))]
        assert torch.equal(torch.cat(pieces), rows[:, 0])
        gpu.synchronize()
        assert not gpu.fatal_error()

    Product(gpu, during=lambda: in_another_thread(work)).check()


@pytest.mark.parametrize("action", ["capture", "unpin"])
def test_what_would_invalidate_a_capture_waits_for_its_end(gpu, action):
    memory = torch.frombuffer(bytearray(2**20), dtype=torch.uint8)
    assert gpu.pin(memory)
    work = {"capture": lambda: Product(gpu).check(), "unpin": lambda: gpu.unpin(memory)}[action]
    with ThreadPoolExecutor(1) as pool:
        futures = []

        def start_it():
            futures.append(pool.submit(work))
            threading.Event().wait(0.3)

        Product(gpu, during=start_it).check()
        futures[0].result()


def test_no_two_holders_get_the_same_stream(gpu):
    def handle(stream):
        with gpu.on_stream(stream):
            return gpu.stream_handle()

    gc.collect()  # earlier tests' models hold streams too
    taken, held = [], gpu.new_stream()
    Product(gpu, during=lambda: taken.extend([gpu.stream_handle(), handle(held)]))
    assert not {handle(gpu.new_stream()) for _ in range(70)} & set(taken)


class TestModels:
    @pytest.mark.full(but=["two graphs"])
    @pytest.mark.parametrize(
        ("kept", "batches"),
        [(2, (1, 2, 3, 2)), (8, (*range(1, 10), 8, 16, 17, 8))],
        ids=["two graphs", "eight graphs"],
    )
    def test_a_graph_outlives_the_first_one(self, qwen, captures, monkeypatch, kept, batches):
        monkeypatch.setattr(executor, "_KEPT_GRAPHS", kept)
        model = loaded(qwen, device="cuda", gpu_experts=0, max_context=max(batches) * 64)
        captures.clear()
        for batch in batches:
            ids = tiny.ids(1, batch)
            assert_close(in_pieces(model, ids, 1), tiny.logits(qwen.stock, ids))
            gc.collect()
        assert len(captures) == kept + 1

    def test_the_second_decodes_after_the_first_is_deleted(self, qwen):
        models = [loaded(qwen, device="cuda", gpu_experts=0, max_context=64) for _ in range(2)]
        for index in range(2):
            assert_matches(models[index], qwen.stock, (1,))
        allocated = torch.cuda.memory_allocated(models[0].device)
        del models[0]
        drop()
        assert torch.cuda.memory_allocated(models[0].device) < allocated
        assert_matches(models[0], qwen.stock, (1, 1))

    @pytest.mark.full
    @pytest.mark.parametrize("handoff", ["callbacks", "blocking"])  # whole graphs, and piecewise ones
    def test_two_work_in_two_threads(self, qwen, deepseek, handoff):
        options = {"device": "cuda", "gpu_experts": 2, "gpu_prefill_threshold": 4, "max_context": 256}
        models = [(loaded(saved, handoff=handoff, **options), saved.stock) for saved in (qwen, deepseek)]
        start = threading.Barrier(2)

        def work(model, stock):
            start.wait()
            for batch in (1, 2, 1):
                assert_matches(model, stock, (4, 1, 1), batch)

        with ThreadPoolExecutor(2) as pool:
            for future in [pool.submit(work, *pair) for pair in models]:
                future.result()

    @pytest.mark.filterwarnings("ignore:All-NaN")
    def test_a_step_that_overflows_does_not_cost_the_graph(self, gpu, qwen, captures):
        model = loaded(qwen, device="cuda", gpu_experts=8, max_context=64)
        captures.clear()
        with torch.no_grad():
            model.model(inputs_embeds=torch.full((1, 1, 64), torch.nan, dtype=torch.bfloat16, device=gpu.device))
        assert not captures
        assert_matches(model, qwen.stock, (1, 1))
        assert captures == [2]
