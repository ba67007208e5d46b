"""Each attention backend against torch's own attention in fp64."""

import subprocess
import sys

import pytest
import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from ktransformers.errors import KTransformersError, KTransformersWarning
from ktransformers.kernels.gpu.attention import (
    BLOCK_SIZE,
    DecodeMetadata,
    GroupedShape,
    LatentShape,
    choose_backend,
    flashinfer_obstacle,
    torch_backend,
    triton_backend,
)
from ktransformers.kernels.gpu.attention.base import flashinfer_serves
from ktransformers.kernels.gpu.attention.flashinfer_backend import FlashInferBackend
from ktransformers.kernels.gpu.attention.torch_backend import TorchBackend
from ktransformers.kernels.gpu.attention.triton_backend import TritonBackend, TritonDecoder, decode_tile, prefill_tile
from ktransformers.kernels.gpu.device import HOPPER
from ktransformers.kernels.gpu.matrix import Multiplier
from tests.gpu.support import rig
from tests.gpu.test_steps import assert_shuffled

# The weights and the output are each rounded to bf16, by at most 2^-8 of themselves. This is of each head's norm.
TOLERANCE = 2**-7
SMALL = GroupedShape(4, 2, 16, 0.25)
SHAPES = {
    "grouped": SMALL,
    "odd": GroupedShape(3, 3, 24, 0.2),
    "many-heads": GroupedShape(20, 1, 16, 0.25),
    "window": GroupedShape(6, 2, 24, 0.2, window=70),
    "window-sinks": GroupedShape(4, 1, 64, 0.125, window=8, has_sinks=True),
    "sinks": GroupedShape(2, 2, 16, 0.25, has_sinks=True),
    "qwen3": GroupedShape(16, 2, 128, 0.09),
    "narrow-values": GroupedShape(4, 2, 48, 0.15, window=70, has_sinks=True, value_width=32),
    "wide-values": GroupedShape(4, 2, 24, 0.2, value_width=72),
    "mimo": GroupedShape(8, 1, 192, 0.07, window=128, has_sinks=True, value_width=128),
    "gemma4": GroupedShape(4, 2, 512, 0.05),
    "latent": LatentShape(4, 32, 16, 0.15),
    "latent-odd": LatentShape(20, 40, 8, 0.15),
    "deepseek-lite": LatentShape(16, 512, 64, 0.07),
}
LARGE_SHAPES = {
    "deepseek": LatentShape(128, 512, 64, 0.07),
    "glm": LatentShape(20, 512, 64, 0.07),
    "qwen3": GroupedShape(32, 4, 128, 0.09),
    "gpt-oss": GroupedShape(64, 8, 64, 0.125, window=128, has_sinks=True),
    "mimo": GroupedShape(64, 4, 192, 0.07, value_width=128),
}


def random(*sizes):
    return torch.randn(sizes).bfloat16()


def strided(tensor, gpu):
    """A copy on the GPU, with NaN between its rows."""
    return pad(tensor, (0, 16), value=torch.nan).to(gpu.device)[..., :-16]


def on(gpu, tensor):
    return None if tensor is None else tensor.to(gpu.device)


def attention(queries, keys, values, scale, window=0, sinks=None):
    count, heads, length, kv_heads = *queries.shape[:2], *keys.shape[:2]
    age = torch.arange(length - count, length)[:, None] - torch.arange(length)
    bias = torch.where((age >= 0) & (age < (window or length)), 0.0, -torch.inf).expand(heads, -1, -1)
    # The sink is one more key, of zeros, whose logit comes from the bias.
    sinks = torch.full((heads,), -torch.inf) if sinks is None else sinks
    bias = torch.cat([bias, sinks[:, None, None].expand(-1, count, 1)], -1).double().view(kv_heads, -1, length + 1)
    keys, values = (pad(tensor.double().transpose(0, 1), (0, 0, 0, 1)) for tensor in (keys, values))
    grouped = queries.double().transpose(0, 1).reshape(kv_heads, -1, queries.shape[-1])
    out = scaled_dot_product_attention(grouped, keys, values, bias, scale=scale)
    return out.reshape(heads, count, -1).transpose(0, 1)


def assert_close(out, expected):
    error, size = (out.cpu().double() - expected).norm(dim=-1), expected.norm(dim=-1)
    assert (error <= TOLERANCE * size).all(), f"the worst head is off by {(error / size.clamp(min=1e-30)).max():.4f}"


class Step:
    """A decoder with its tensors, whose contents can be changed in place."""

    def __init__(self, gpu, make_decoder, shape, rows, max_blocks):
        self.shape, self.metadata = shape, DecodeMetadata(gpu, rows, max_blocks)
        self.decoder = make_decoder(shape, self.metadata)
        self.kv_cache = on(gpu, random(rows * max_blocks, BLOCK_SIZE, shape.kv_heads, shape.row_width))
        self.queries = strided(random(rows, shape.heads, shape.key_width), gpu)
        self.out = strided(random(rows, shape.heads, shape.value_width), gpu)
        self.host_sinks = torch.randn(shape.heads) + 2 if shape.has_sinks else None
        self.sinks = on(gpu, self.host_sinks)

    def __call__(self):
        self.decoder(self.queries, self.kv_cache, self.out, self.sinks)

    def renew(self, lengths, is_shared=False):
        """New queries, and a cache that is NaN wherever none of them looks. Returns the tables and the right output."""
        shape, queries = self.shape, random(*self.queries.shape)
        tables = torch.randperm(len(self.kv_cache)).view(self.metadata.rows, -1)
        if is_shared:
            tables[1:] = tables[0]
        cache = random(*self.kv_cache.shape).flatten(0, 1)
        is_seen, expected = torch.zeros(len(cache), dtype=torch.bool), torch.zeros(self.out.shape, dtype=torch.float64)
        for row, length in enumerate(lengths):
            slots = (tables[row, :, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).flatten()[:length]
            is_seen[slots[-shape.window :]] = True
            if isinstance(shape, LatentShape):
                keys, values = cache[slots], cache[slots, :, : shape.rank]
            else:
                keys, values = cache[slots].split([shape.key_width, shape.value_width], -1)
            if length:
                expected[row] = attention(queries[row, None], keys, values, shape.scale, shape.window, self.host_sinks)
        cache[~is_seen] = torch.nan
        self.kv_cache.copy_(cache.view(self.kv_cache.shape))
        self.queries.copy_(queries)
        self.out.fill_(torch.nan)
        return tables[: len(lengths)].tolist(), expected

    def check(self, lengths, run=None, is_shared=False):
        tables, expected = self.renew(lengths, is_shared)
        self.metadata.fill(tables, lengths)
        self.decoder.plan()
        (run or self)()
        assert_close(self.out, expected)


@pytest.mark.parametrize(("kind", "name"), [("Q4_K", "qwen3"), ("INT4_G128", "qwen3"), ("F16", "wide-values")])
def test_the_merge_writes_what_the_shuffle_would(gpu, monkeypatch, kind, name):
    monkeypatch.setattr(gpu, "multiprocessors", 64)  # so many splits that a program merges less than a head
    step = Step(gpu, TritonDecoder, SHAPES[name], rows=1, max_blocks=40)
    layout = Multiplier(gpu, kind, 1, 16, step.out[0].numel()).layout
    shuffled = layout.empty(1)
    step.check([70], lambda: step.decoder(step.queries, step.kv_cache, step.out, None, shuffled))
    assert_shuffled(layout, shuffled, step.out.flatten(1))


def backend_for(name, shape):
    if name != "flashinfer":
        return {"triton": TritonBackend, "torch": TorchBackend}[name]()
    if rig.IS_SIMULATED or flashinfer_obstacle() or not flashinfer_serves(shape):
        pytest.skip("this machine has no GPU on which FlashInfer serves this shape")
    return FlashInferBackend()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("backend", ["triton", "torch", "flashinfer"])
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_decode(gpu, backend, shape):
    step = Step(gpu, backend_for(backend, shape).decoder, shape, rows=4, max_blocks=4)
    step.check([201, 0, 1, 64])
    step.check([65, 66, 129], is_shared=True)


@pytest.mark.parametrize("backend", ["triton", "flashinfer"])
@pytest.mark.parametrize("name", ["qwen3", "deepseek-lite", "window"])
def test_a_graph_replays_on_other_lengths_and_blocks(gpu, backend, name, no_host_sync):
    step = Step(gpu, backend_for(backend, SHAPES[name]).decoder, SHAPES[name], rows=2, max_blocks=5)
    step.check([3, 0])
    replay = gpu.capture(step)
    for lengths in ([320, 1], [0, 0], [63, 193]):
        tables, expected = step.renew(lengths)
        with no_host_sync():
            step.metadata.fill(tables, lengths)
            step.decoder.plan()
            replay()
        assert_close(step.out, expected)


@pytest.mark.skipif(rig.IS_SIMULATED, reason="this machine has no GPU, and it is too slow to interpret")
@pytest.mark.parametrize("backend", ["triton", "flashinfer"])
@pytest.mark.parametrize("shape", LARGE_SHAPES.values(), ids=LARGE_SHAPES)
def test_long_contexts(gpu, backend, shape):
    step = Step(gpu, backend_for(backend, shape).decoder, shape, rows=2, max_blocks=160)
    step.check([50, 0])
    replay = gpu.capture(step)
    for lengths in ([10_001, 7], [4096, 5000]):
        step.check(lengths, replay)


@pytest.mark.parametrize("backend", ["triton", "flashinfer"])
def test_the_host_may_run_ahead(gpu, backend):
    shape = SHAPES["qwen3"]
    step = Step(gpu, backend_for(backend, shape).decoder, shape, rows=1, max_blocks=5)
    step.check([5])
    tables, expected = step.renew([300])
    with rig.lagging(gpu):
        step.metadata.fill(tables, [300])
        step.decoder.plan()
        step()
        step.metadata.fill([tables[0][::-1]], [2])
        step.decoder.plan()
    assert_close(step.out, expected)


@pytest.mark.parametrize("heads", [16, 20, 70])
def test_hoppers_decode_tiles(gpu, heads):
    shape = LatentShape(heads, 64, 16, 0.1)
    step = Step(gpu, lambda *args: TritonDecoder(*args, decode_tile(HOPPER, shape)), shape, rows=2, max_blocks=5)
    step.check([300, 33])


@pytest.mark.parametrize("lengths", [[1] * 35, [130] * 35, [384] + [1] * 34, [0] * 34 + [384]])
def test_any_mix_of_lengths_fits_the_splits(gpu, monkeypatch, lengths):
    monkeypatch.setattr(gpu, "multiprocessors", 1)
    Step(gpu, TritonDecoder, GroupedShape(1, 1, 16, 0.25), rows=35, max_blocks=6).check(lengths)


def test_a_long_row_takes_the_splits_that_short_ones_leave(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "multiprocessors", 16)
    step = Step(gpu, TritonDecoder, GroupedShape(1, 1, 16, 0.25), rows=4, max_blocks=28)
    step.check([1, 28 * BLOCK_SIZE, 1, 1])
    assert step.decoder.spans.tolist() == [[0, 1], [1, 29], [29, 30], [30, 31]]


@pytest.mark.parametrize(
    ("tables", "lengths"), [([[0]], [65]), ([[0, 1, 2]], [129]), ([[0]] * 3, [1] * 3), ([[0]], [1, 1])]
)
def test_what_does_not_fit_a_batch_is_refused(gpu, tables, lengths):
    with pytest.raises(ValueError, match=r"fit|longer"):
        DecodeMetadata(gpu, rows=2, max_blocks=2).fill(tables, lengths)


PREFILLS = {  # heads, kv heads, key width, rope, value width, queries, keys, window, sinks
    "one-token": (2, 1, 16, 0, 16, 1, 1, 0, False),
    "whole-prompt": (4, 2, 24, 0, 24, 150, 150, 0, False),
    "continued": (2, 1, 128, 0, 128, 130, 257, 0, False),
    "sinks": (2, 2, 16, 0, 16, 20, 64, 0, True),
    "window-of-one": (1, 1, 16, 0, 16, 5, 70, 1, False),
    "short-window": (2, 1, 64, 0, 64, 140, 200, 8, True),
    "long-window": (1, 1, 80, 0, 80, 140, 700, 300, False),
    "window-not-yet-full": (1, 1, 16, 0, 16, 200, 210, 100, False),
    "narrow-values": (4, 2, 48, 0, 32, 70, 135, 40, True),
    "wide-values": (2, 1, 24, 0, 72, 70, 135, 0, False),
    "mimo": (2, 1, 192, 0, 128, 70, 200, 128, True),
    "gemma4": (2, 1, 512, 0, 512, 40, 70, 0, False),
    "latent": (3, 3, 24, 8, 40, 70, 135, 0, False),
    "deepseek": (2, 2, 128, 64, 128, 129, 200, 0, False),
    "glm": (1, 1, 192, 64, 256, 70, 100, 0, False),
}


def check_prefill(gpu, prefill, heads, kv_heads, key_width, rope, value_width, count, length, window, has_sinks):
    queries, shared_keys = random(count, heads, key_width + rope), random(length, rope)
    keys, values = random(length, kv_heads, key_width), random(length, kv_heads, value_width)
    scale, sinks = (key_width + rope) ** -0.5, torch.randn(heads) + 2 if has_sinks else None
    whole_keys = torch.cat([keys, shared_keys[:, None].expand(-1, kv_heads, -1)], -1)
    expected = attention(queries, whole_keys, values, scale, window, sinks)
    if window:
        unseen = max(length - count - window + 1, 0)
        keys[:unseen] = values[:unseen] = torch.nan
    queries, keys, values, out = (strided(each, gpu) for each in (queries, keys, values, random(*expected.shape)))
    prefill(gpu, queries, keys, values, out, scale, window, on(gpu, sinks), strided(shared_keys, gpu) if rope else None)
    assert_close(out, expected)


@pytest.mark.parametrize("backend", [TritonBackend(), TorchBackend()], ids=lambda backend: backend.name)
@pytest.mark.parametrize("case", PREFILLS.values(), ids=PREFILLS)
def test_prefill(gpu, monkeypatch, backend, case):
    monkeypatch.setattr(torch_backend, "MAX_SCORES", 20_000)
    check_prefill(gpu, backend.prefill, *case)


def test_hoppers_widest_prefill_tile(gpu):
    tile = prefill_tile(HOPPER, 256, 256)
    check_prefill(gpu, lambda *args: TritonBackend().prefill(*args, tile=tile), *PREFILLS["short-window"])


@pytest.fixture
def without_flashinfer(monkeypatch):
    monkeypatch.setattr("ktransformers.kernels.gpu.attention.flashinfer_install._release", lambda name: None)


def test_auto_is_triton_for_shapes_that_flashinfer_lacks(gpu):
    names = ["grouped", "window-sinks", "narrow-values", "wide-values", "latent", "grouped"]
    assert choose_backend(gpu, "auto", [SHAPES[name] for name in names]).name == "triton"


def test_choosing_leaves_the_seed_alone(gpu):
    state = torch.get_rng_state()
    choose_backend(gpu, "triton", [SMALL])
    assert torch.equal(torch.get_rng_state(), state)


def test_a_missing_flashinfer_is_not_mentioned(gpu, without_flashinfer):
    assert choose_backend(gpu, "auto", [LatentShape(1, 512, 64, 0.07)]).name == "triton"


@pytest.mark.parametrize(
    ("name", "message"), [("flashinfer", "not installed.*pip install"), ("trition", "Did you mean 'triton'")]
)
def test_a_backend_that_is_not_there_is_refused(gpu, without_flashinfer, name, message):
    with pytest.raises(KTransformersError, match=message):
        choose_backend(gpu, name, [SMALL])


def fail_to_compile(*_):
    raise RuntimeError("out of resource: shared memory\nand much more")


@pytest.mark.parametrize(
    ("owner", "method", "broken", "message"),
    [
        (TritonDecoder, "_attend", fail_to_compile, "out of resource: shared memory"),
        (triton_backend, "merge_splits", lambda *given: given[5].fill_(torch.nan), "its decode differs"),
        (TritonBackend, "prefill", lambda *_: None, "its prefill differs"),
        (None, "capture", lambda _: lambda: None, "its replayed decode differs"),
    ],
)
def test_a_broken_backend_is_passed_over_or_refused(gpu, monkeypatch, owner, method, broken, message):
    monkeypatch.setattr(owner or gpu, method, broken)
    with pytest.warns(KTransformersWarning, match=f"{message}.*Using 'torch'") as warnings:
        assert choose_backend(gpu, "auto", [SMALL]).name == "torch"
    assert len(warnings) == 1
    with pytest.raises(KTransformersError, match=f"'triton' cannot be used.*{message}"):
        choose_backend(gpu, "triton", [SMALL])


@pytest.mark.full
def test_the_package_imports_without_triton():
    code = "import sys; sys.modules['triton'] = None; import ktransformers.kernels.gpu.attention"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
