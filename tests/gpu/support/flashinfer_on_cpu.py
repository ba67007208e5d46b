"""FlashInfer on the simulated GPU: its real Python and its real C++ schedulers, with its kernels modelled in torch.

A model is given just what the kernel is given, and follows the uploaded schedule through the real workspaces. So a
graph freezes what it would freeze on a GPU. The kernels' own arithmetic is tested only on a real one.
"""

import ctypes
import importlib
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from ctypes import c_char, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton

from tests.gpu.support.tensors import in_ram

_INSTALLED = importlib.util.find_spec("flashinfer")
SOURCE = Path(_INSTALLED.origin).parent if _INSTALLED else Path(__file__).parents[3] / ".venv/flashinfer/flashinfer"
_SCHEDULER = SOURCE / "data/include/flashinfer/attention/scheduler.cuh"
_DEPENDENCIES = ("tvm_ffi", "einops", "pynvml", "portalocker", "tabulate")  # of parts that we do not reach
_SHARED_MEMORY = {(8, 0): 164, (8, 9): 100, (9, 0): 228, (12, 0): 100}  # KiB a multiprocessor


@cache
def _modules():
    """They are in `sys.modules` only during a test, or other tests would find FlashInfer installed."""
    stubs = {name: mock.MagicMock() for name in _DEPENDENCIES if not importlib.util.find_spec(name)}
    sys.modules.update(stubs)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(sys, "path", [*sys.path, str(SOURCE.parent)]),
        mock.patch.dict(os.environ, FLASHINFER_CUDA_ARCH_LIST="9.0a", FLASHINFER_WORKSPACE_BASE=folder),
    ):
        importlib.import_module("flashinfer")
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in ("flashinfer", *stubs)}


class _Torch:
    """torch as FlashInfer sees it."""

    cuda = SimpleNamespace(device=lambda device: nullcontext())

    def __init__(self, gpu):
        self._gpu = gpu

    def __getattr__(self, name):
        return getattr(torch, name)

    def empty(self, size, pin_memory=False, **options):
        if pin_memory:
            return self._gpu.host_zeros((size,) if isinstance(size, int) else size, options["dtype"])
        return torch.empty(size, **options)


def install(gpu, monkeypatch):
    """Replaces what compiles, and what asks torch about a CUDA device."""
    for name, module in _modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    common, jit, prefill, decode = (
        sys.modules[f"flashinfer.{name}"]
        for name in ("mla._batch_mla._backends._fa_common", "jit.attention.modules", "prefill", "decode")
    )
    interval = common._BatchMLAGeneratedFaMechanics._storage_interval

    def latent_module(backend, *_):
        assert backend == ("fa3" if gpu.capability == (9, 0) else "fa2")
        return jit._BatchMLAModuleProxy(_LatentModule(gpu))

    grouped_module = SimpleNamespace(build_and_load=lambda: _GroupedModule(gpu))
    for owner, name, replacement in [
        *((module, "torch", _Torch(gpu)) for module in (common, jit, decode)),
        (common, "get_compute_capability", lambda device: gpu.capability),
        (common, "get_device_sm_count", lambda device: gpu.multiprocessors),
        (common, "is_sm90a_supported", lambda device: gpu.capability == (9, 0)),
        (common, "_get_fa_shared_memory_limits", lambda device: _shared_bytes(gpu)),
        (common._BatchMLAGeneratedFaMechanics, "_storage_interval", staticmethod(lambda x: interval(in_ram(x)))),
        (jit._BatchMLAModuleProxy, "_validate_workspace", lambda *_: None),
        *((sys.modules[f"{common.__package__}.fa{n}_backend"], "get_batch_mla_module", latent_module) for n in (2, 3)),
        (prefill, "_gen_batch_prefill_primary_module", lambda *_: grouped_module),
        (prefill, "_gen_batch_prefill_independent_paged_module", lambda *_: None),
        (decode, "get_batch_prefill_module", prefill.get_batch_prefill_module.__wrapped__),
    ]:
        monkeypatch.setattr(owner, name, replacement)


def _shared_bytes(gpu):
    """Of a multiprocessor, and the most for a block."""
    return _SHARED_MEMORY[gpu.capability] << 10, (_SHARED_MEMORY[gpu.capability] - 1) << 10


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("floats", "integers", "pinned")),
        *((name, c_size_t) for name in ("float_bytes", "integer_bytes")),
        *((name, c_void_p) for name in ("query_starts", "table_starts", "lengths")),
        *((name, c_size_t) for name in ("rows", "multiprocessors", "capability", "shared_bytes", "uploaded_bytes")),
        ("plan", c_int64 * 32),
        ("error", c_char * 512),
    )


@cache
def _schedulers():
    headers = [SOURCE / "data/include", SOURCE / "data/cccl/libcudacxx/include"]
    headers.append(Path(triton.__file__).parent / "backends/nvidia/include")
    source = Path(__file__).with_name("flashinfer_scheduler.cpp")
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++20", "-shared", "-fPIC", "-Wl,-Bsymbolic", *(f"-I{each}" for each in headers)]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", f"{folder}/plan.so"], check=True)
        return ctypes.CDLL(f"{folder}/plan.so")


def _schedule(function, gpu, floats, integers, pinned, query_starts, table_starts, lengths, *numbers):
    """The plan, and how many bytes of `pinned` hold the schedule."""
    batch = query_starts, table_starts, lengths
    assert all(each.is_cpu and each.dtype == torch.int32 and each.is_contiguous() for each in batch)
    assert len(query_starts) == len(table_starts) == len(lengths) + 1 and not gpu.is_capturing()
    call = _Call(
        *(each.data_ptr() for each in (floats, integers, pinned)),
        *(floats.nbytes, integers.nbytes),
        *(each.data_ptr() for each in batch),
        *(len(lengths), gpu.multiprocessors, gpu.capability[0], _shared_bytes(gpu)[1]),
    )
    function(ctypes.byref(call), *map(int, numbers))
    if call.error:
        raise RuntimeError(call.error.decode())
    return list(call.plan), call.uploaded_bytes


class _LatentModule:
    def __init__(self, gpu):
        self.gpu = gpu

    def plan(self, *arguments):
        return _schedule(_schedulers().plan_latent, self.gpu, *arguments)

    def run(self, floats, integers, plan, nope, rope, latents, rotated, blocks, out, _, mask, heads, block, scale, *__):
        assert not mask and (heads, block) == (nope.shape[1], latents.shape[1])
        _assert_aligned(nope, rope, latents, rotated, out)
        torch.ops.flashinfer_model.latent(out, floats, [integers, nope, rope, latents, rotated, blocks], plan, scale)


class _GroupedModule:
    ragged_run = None

    def __init__(self, gpu):
        self.gpu = gpu

    def plan(self, floats, integers, pinned, *arguments):
        plan, size = _schedule(_schedulers().plan_grouped, self.gpu, floats, integers, pinned, *arguments)
        integers[:size].copy_(pinned[:size], non_blocking=True)
        return plan

    def paged_run(self, floats, integers, plan, queries, keys, values, _, starts, blocks, last, out, *options):
        _, mask, layout, window, *_, scale, _, _, _ = options
        assert (mask, layout, window) == (0, 0, -1) and out.is_contiguous()  # it is not given the output's strides
        _assert_aligned(queries, keys, values, out)
        inputs = [integers, queries, keys, values, starts, blocks, last]
        torch.ops.flashinfer_model.grouped(out, floats, inputs, plan, scale)


def _assert_aligned(*tensors):
    for tensor in tensors:
        assert tensor.dtype == torch.bfloat16 and tensor.stride(-1) == 1
        assert tensor.data_ptr() % 16 == 0 and not any(stride % 8 for stride in tensor.stride()[:-1])


@cache
def _field_names(struct):
    body = re.search(rf"struct {struct} {{.*?return {{(.*?)}}", _SCHEDULER.read_text(), re.DOTALL)[1]
    return [name.strip() for name in body.split(",")]


class _Plan:
    """`plan.name` is a field, or the array in the integer workspace at the field `name_offset`."""

    def __init__(self, struct, values, integers):
        self._fields, self._integers = dict(zip(_field_names(struct), values, strict=False)), integers

    def __getattr__(self, name):
        if name in self._fields:
            return self._fields[name]
        return self._integers.numpy()[self._fields[f"{name}_offset"] :].view("bool" if "mask" in name else "int32")


def _attend(queries, keys, values, scale):
    """The output, and the logarithm of the softmax's total."""
    scores = queries.float() @ keys.float().mT * scale
    return scores.softmax(-1) @ values.float(), scores.logsumexp(-1)


def _merged(outputs, totals):
    return (totals.softmax(0).nan_to_num()[..., None] * outputs).sum(0)


def _gather(cache, table, start, stop):
    tokens = torch.arange(start, stop)
    return cache[table[tokens // cache.shape[1]].long(), tokens % cache.shape[1]]


def _latent(out, floats, inputs, values, scale):
    integers, nope, rope, latents, rotated, blocks = inputs
    plan, heads = _Plan("MLAPlanInfo", values, integers), nope.shape[1]
    outputs = floats[plan.partial_o_offset : plan.partial_lse_offset].view(torch.bfloat16).view(-1, out.shape[-1])
    totals = floats[plan.partial_lse_offset :].view(torch.float32)
    for work in range(plan.work_indptr[plan.num_blks_y]):
        row, tile = plan.q_indptr[work], slice(plan.q_start[work], plan.q_start[work] + 64 * plan.num_blks_x)
        span = blocks[plan.kv_indptr[work] :], plan.kv_start[work], plan.kv_end[work]
        keys = [_gather(cache, *span) for cache in (latents, rotated)]
        output, total = _attend(torch.cat([nope[row, tile], rope[row, tile]], -1), torch.cat(keys, -1), keys[0], scale)
        if (first := plan.partial_indptr[work]) < 0:
            out[row, tile] = output
        else:
            outputs[first : first + len(total)], totals[first : first + len(total)] = output, total
    for block in range(plan.num_blks_x * plan.num_blks_y):
        first, last = plan.merge_partial_packed_offset_start[block], plan.merge_partial_packed_offset_end[block]
        for index, head in enumerate(range(plan.merge_packed_offset_start[block], plan.merge_packed_offset_end[block])):
            parts = slice(first + index, last, plan.merge_partial_stride[block])
            out[divmod(head, heads)] = _merged(outputs[parts], totals[parts])


def _grouped(out, floats, inputs, values, scale):
    integers, queries, keys, cached_values, starts, blocks, last = inputs
    plan, (heads, width) = _Plan("PrefillPlanInfo", values, integers), out.shape[1:]
    lengths = (starts.diff() - 1).clamp(min=0) * keys.shape[1] + last
    outputs, totals = out, torch.empty(out.shape[:2])
    if plan.split_kv:
        outputs = floats[plan.v_offset : plan.s_offset].view(torch.bfloat16).view(-1, heads, width)
        totals = floats[plan.s_offset :].view(torch.float32)[: len(outputs) // 2 * heads].view(-1, heads)
    for tile in plan.block_valid_mask[: plan.padded_batch_size].nonzero()[0]:
        row, part = plan.request_indices[tile], plan.kv_tile_indices[tile]
        chunk = plan.kv_chunk_size_ptr[0] if plan.split_kv else lengths[row]
        span = blocks[starts[row] :], part * chunk, min((part + 1) * chunk, lengths[row])
        seen = (_gather(cache, *span).transpose(0, 1) for cache in (keys, cached_values))
        output, total = _attend(queries[row].unflatten(0, (keys.shape[2], -1)), *seen, scale)
        outputs[plan.o_indptr[row] + part], totals[plan.o_indptr[row] + part] = output.flatten(0, 1), total.flatten()
    for row in range(len(out)) if plan.split_kv else ():
        parts = slice(*plan.merge_indptr[row : row + 2])
        out[row] = _merged(outputs[parts], totals[parts])


# As torch's operations, they are enqueued and captured like any other.
_library = torch.library.Library("flashinfer_model", "DEF")
for _name, _model in {"latent": _latent, "grouped": _grouped}.items():
    _library.define(f"{_name}(Tensor(a!) out, Tensor(b!) floats, Tensor[] inputs, int[] plan, float scale) -> ()")
    _library.impl(_name, _model, "CPU")
