"""Our calls to FlashInfer, without running it: stand-ins bind its real signatures and compute with torch."""

import ast
import importlib.util
import inspect
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ktransformers.errors import KTransformersError, KTransformersWarning
from ktransformers.kernels.gpu.attention import DecodeMetadata, GroupedShape, LatentShape, choose_backend
from ktransformers.kernels.gpu.attention.flashinfer_backend import FlashInferBackend
from ktransformers.kernels.gpu.attention.triton_backend import TritonDecoder
from tests.gpu.support import rig
from tests.gpu.test_attention_kernels import Step, assert_close

INSTALLED = importlib.util.find_spec("flashinfer")
SOURCE = Path(INSTALLED.origin).parent if INSTALLED else Path(__file__).parents[2] / ".venv/flashinfer/flashinfer"
MLA = "mla/_batch_mla/_wrapper.py", "BatchMLAPagedAttentionWrapper"
METADATA = "mla/_batch_mla/_contracts.py", "MLAPlanMetadata"
DECODE = "decode.py", "BatchDecodeWithPagedKVCacheWrapper"
LATENT, GROUPED = LatentShape(2, 512, 64, 0.07), GroupedShape(6, 2, 64, 0.1)

pytestmark = pytest.mark.skipif(not SOURCE.exists(), reason="needs FlashInfer's source: make .venv/flashinfer")
both_shapes = pytest.mark.parametrize("shape", [LATENT, GROUPED], ids=["latent", "grouped"])


@cache
def signatures(path, class_name):
    """By method. Each is the last definition, which follows its overloads."""
    (found,) = (node for node in ast.parse((SOURCE / path).read_text()).body if getattr(node, "name", "") == class_name)
    by_name = {}
    for method in (node for node in found.body if isinstance(node, ast.FunctionDef)):
        for argument in (node for node in ast.walk(method.args) if isinstance(node, ast.arg)):
            argument.annotation = None
        by_name[method.name] = ast.unparse(method.args)
    return by_name


def bind(owner, method, args, kwargs):
    """The arguments that the real method would see, defaults included."""
    bound = inspect.signature(eval(f"lambda {signatures(*owner)[method]}: None")).bind(None, *args, **kwargs)
    bound.apply_defaults()
    return SimpleNamespace(**bound.arguments)


class StandIn:
    """Like the real wrappers, it runs from device buffers alone, which `plan` fills from one reused pinned buffer."""

    gpu = None

    def reserve(self, given, starts, indices, lengths):
        assert given.use_cuda_graph
        assert all(each.dtype == torch.int32 and each.device == self.gpu.device for each in (starts, indices, lengths))
        self.starts, self.indices, self.lengths = starts, indices, torch.zeros_like(lengths)
        self.pinned = self.gpu.host_zeros(lengths.shape, torch.int32)
        self.workspace_bytes = given.float_workspace_buffer.nbytes

    def __del__(self):
        self.pinned.numpy()[:] = 0  # torch has not seen the upload, so it lends the memory out again at once

    def schedule(self, starts, indices, lengths, page_size, scale):
        assert not self.gpu.is_capturing()
        assert starts.dtype == indices.dtype == lengths.dtype == torch.int32
        assert starts.diff().tolist() == [-(-length // page_size) for length in lengths.tolist()]
        assert starts[-1] == len(indices)
        self.starts.copy_(starts, non_blocking=True)
        self.indices[: len(indices)].copy_(indices, non_blocking=True)
        self.lengths.copy_(self.pinned.copy_(lengths), non_blocking=True)
        self.page_size, self.scale = page_size, scale

    def attend(self, queries, keys, values, out):
        assert keys.shape[1] == self.page_size
        positions = torch.arange(len(self.indices) * self.page_size, device=out.device)
        entries = (self.starts[:-1, None] + positions // self.page_size).clamp(max=len(self.indices) - 1)
        places = self.indices[entries] * self.page_size + positions % self.page_size
        is_unseen = positions >= self.lengths[:, None]
        keys, values = (
            each.flatten(0, 1)[places].float().masked_fill(is_unseen[..., None, None], 0).transpose(1, 2)
            for each in (keys, values)
        )
        scores = queries.float().unflatten(1, (keys.shape[1], -1)) @ keys.mT * self.scale
        out.copy_((scores.masked_fill(is_unseen[:, None, None], -1e30).softmax(-1) @ values).flatten(1, 2))


def assert_aligned(*tensors):
    for tensor in tensors:
        assert tensor.dtype == torch.bfloat16 and tensor.stride(-1) == 1
        assert not any(elements % 8 for elements in (tensor.storage_offset(), *tensor.stride()[:-1]))


class MlaWrapper(StandIn):
    def __init__(self, *args, **kwargs):
        given = bind(MLA, "__init__", args, kwargs)
        assert given.backend == ("fa3" if self.gpu.capability == (9, 0) else "fa2")
        assert given.qo_indptr.shape == given.kv_indptr.shape
        self.reserve(given, given.kv_indptr, given.kv_indices, given.kv_len_arr)

    def plan(self, *args, **kwargs):
        self.planned = given = bind(MLA, "plan", args, kwargs)
        csr = given.metadata
        assert not args and given.query_layout == given.kv_cache_layout == "split"
        assert given.q_data_type == given.kv_data_type == torch.bfloat16
        assert csr.qo_indptr.tolist() == list(range(len(self.starts)))
        assert self.workspace_bytes >= 2 * self.gpu.multiprocessors * 64 * (2 * given.head_dim_ckv + 4)
        self.schedule(csr.kv_indptr, csr.kv_indices, csr.kv_len_arr, given.page_size, given.sm_scale)

    def run(self, *args, **kwargs):
        given, planned = bind(MLA, "run", args, kwargs), self.planned
        assert_aligned(*given.query, *given.kv_cache, given.out)
        assert given.out.shape[1] == planned.num_heads
        for pair in (given.query, given.kv_cache):
            assert isinstance(pair, tuple)
            assert [each.shape[2:] for each in pair] == [(planned.head_dim_ckv,), (planned.head_dim_kpe,)]
        keys = torch.cat(given.kv_cache, -1)
        self.attend(torch.cat(given.query, -1), keys[:, :, None], given.kv_cache[0][:, :, None], given.out)


class DecodeWrapper(StandIn):
    def __init__(self, *args, **kwargs):
        given = bind(DECODE, "__init__", args, kwargs)
        assert given.kv_layout == "NHD"
        self.reserve(
            given, given.paged_kv_indptr_buffer, given.paged_kv_indices_buffer, given.paged_kv_last_page_len_buffer
        )

    def plan(self, *args, **kwargs):
        assert not bind(DECODE, "plan", args, kwargs).deprecated_positional_args
        self.planned = given = bind(DECODE, "_plan_impl", args, kwargs)  # which names what `plan` takes as **kwargs
        assert given.q_data_type == given.kv_data_type == torch.bfloat16
        assert given.indices.device == self.gpu.device, "uploading them would block"
        parts = max(2 * self.gpu.multiprocessors // given.num_kv_heads, len(self.lengths))
        partial_rows = -(-parts * 16 * given.num_kv_heads // given.num_qo_heads)
        assert self.workspace_bytes >= given.num_qo_heads * partial_rows * (given.head_dim + 1) * 4
        lengths = (given.indptr.diff() - 1).clamp(min=0) * given.page_size + given.last_page_len
        self.schedule(given.indptr, given.indices, lengths, given.page_size, given.sm_scale)

    def run(self, *args, **kwargs):
        given, planned = bind(DECODE, "run", args, kwargs), self.planned
        assert isinstance(given.paged_kv_cache, tuple) and given.out.is_contiguous()
        assert_aligned(given.q, *given.paged_kv_cache, given.out)
        assert given.q.shape[1:] == (planned.num_qo_heads, planned.head_dim)
        assert given.paged_kv_cache[0].shape[2:] == (planned.num_kv_heads, planned.head_dim)
        self.attend(given.q, *given.paged_kv_cache, given.out)


@pytest.fixture(autouse=True)
def stand_ins(gpu, monkeypatch):
    metadata = SimpleNamespace(csr=lambda *args, **kwargs: bind(METADATA, "csr", args, kwargs))
    mla = SimpleNamespace(BatchMLAPagedAttentionWrapper=MlaWrapper, MLAPlanMetadata=metadata)
    library = SimpleNamespace(mla=mla, BatchDecodeWithPagedKVCacheWrapper=DecodeWrapper)
    monkeypatch.setitem(sys.modules, "flashinfer", library)
    monkeypatch.setattr("ktransformers.kernels.gpu.attention.has_flashinfer", lambda: True)
    monkeypatch.setattr(StandIn, "gpu", gpu)
    torch.manual_seed(0)


@both_shapes
def test_a_graph_follows_each_new_plan(gpu, shape, launched, no_host_sync):
    step = Step(gpu, FlashInferBackend().decoder, shape, rows=3, max_blocks=3)
    step.check([1, 0, 64])
    replay = gpu.capture(step)
    for lengths, is_shared in (([192, 65, 3], False), ([0, 0, 0], False), ([128, 129], True)):
        tables, expected = step.renew(lengths, is_shared)
        with no_host_sync():
            step.metadata.fill(tables, lengths)
            step.decoder.plan()
            replay()
        assert_close(step.out, expected)
    assert not launched


@both_shapes
def test_a_plan_does_not_overtake_the_last(gpu, shape):
    step = Step(gpu, FlashInferBackend().decoder, shape, rows=1, max_blocks=2)
    tables, expected = step.renew([100])
    with rig.lagging(gpu):
        step.metadata.fill(tables, [100])
        step.decoder.plan()
        step()
        step.metadata.fill(tables, [2])
        step.decoder.plan()
    assert_close(step.out, expected)


@both_shapes
def test_a_decoder_that_is_dropped_keeps_its_schedule_until_the_upload(gpu, shape):
    step = Step(gpu, FlashInferBackend().decoder, shape, rows=1, max_blocks=2)
    tables, expected = step.renew([100])
    with rig.lagging(gpu):
        step.metadata.fill(tables, [100])
        step.decoder.plan()
        step()
        del step.decoder
    assert_close(step.out, expected)


@both_shapes
def test_misaligned_queries_are_copied(gpu, shape):
    step = Step(gpu, FlashInferBackend().decoder, shape, rows=1, max_blocks=1)
    step.queries = step.queries.new_zeros(1, shape.heads, shape.key_width + 1)[..., 1:]
    step.check([9])


@pytest.mark.parametrize(
    "shape",
    [
        GroupedShape(4, 2, 80, 0.1),
        GroupedShape(4, 2, 64, 0.1, window=128),
        GroupedShape(4, 2, 64, 0.1, has_sinks=True),
        GroupedShape(4, 2, 128, 0.1, value_width=64),
        GroupedShape(4, 2, 192, 0.1, value_width=128),
        LatentShape(4, 32, 16, 0.1),
    ],
)
def test_shapes_that_it_lacks_go_to_triton(gpu, shape):
    assert isinstance(FlashInferBackend().decoder(shape, DecodeMetadata(gpu, 1, 1)), TritonDecoder)


def test_auto_takes_it_when_it_agrees_with_torch(gpu):
    assert choose_backend(gpu, "auto", [GROUPED, GroupedShape(2, 1, 16, 0.25)]).name == "flashinfer"


def test_one_that_ignores_new_plans_is_caught(gpu, monkeypatch):
    plan = DecodeWrapper.plan

    def moves_its_buffer(self, *args, **kwargs):
        self.lengths = self.lengths.clone()
        plan(self, *args, **kwargs)

    monkeypatch.setattr(DecodeWrapper, "plan", moves_its_buffer)
    with pytest.warns(KTransformersWarning, match="'flashinfer'.*replayed decode differs.*Using 'triton'") as warnings:
        assert choose_backend(gpu, "auto", [GROUPED]).name == "triton"
    assert len(warnings) == 1


def test_one_that_fails_to_import_is_refused_by_name(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    with pytest.raises(KTransformersError, match=r"'flashinfer' cannot be used.*import of flashinfer"):
        choose_backend(gpu, "flashinfer", [GROUPED])
