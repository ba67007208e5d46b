"""Our use of FlashInfer, against its real wrappers and schedulers; and when it is chosen."""

import shutil
import sys
import weakref
from functools import partial
from itertools import cycle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ktransformers.errors import KTransformersError, KTransformersWarning
from ktransformers.kernels.gpu.attention import (
    DecodeMetadata,
    GroupedShape,
    LatentShape,
    choose_backend,
    flashinfer_install,
)
from ktransformers.kernels.gpu.attention.flashinfer_backend import FlashInferBackend, FlashInferDecoder, LatentDecoder
from ktransformers.kernels.gpu.attention.flashinfer_install import VERSION, flashinfer_obstacle
from ktransformers.kernels.gpu.attention.triton_backend import TritonDecoder
from tests.gpu.support import flashinfer_on_cpu, rig
from tests.gpu.support.models import assert_matches, loaded, saved_in_bf16
from tests.gpu.test_attention_kernels import Step, assert_close
from tests.gpu.test_verification import TWO_EXPERTS, Verifier
from tests.support import tiny

LATENT, GROUPED = LatentShape(2, 512, 64, 0.07), GroupedShape(6, 2, 64, 0.1)
CARDS = {"a100": ((8, 0), 108), "4090": ((8, 9), 128), "h100": ((9, 0), 132), "5070-laptop": ((12, 0), 36)}
REAL_SHAPES = {
    "deepseek": LatentShape(128, 512, 64, 0.07),
    "kimi": LatentShape(64, 512, 64, 0.07),
    "glm-lite": LatentShape(20, 512, 64, 0.07),
    "qwen3": GroupedShape(32, 4, 128, 0.09),
    "glm": GroupedShape(96, 8, 128, 0.09),
    "qwen3-next": GroupedShape(16, 2, 256, 0.06),
    "ungrouped": GroupedShape(16, 16, 64, 0.09),
}

pytestmark = pytest.mark.simulated
both_shapes = pytest.mark.parametrize("shape", [LATENT, GROUPED], ids=["latent", "grouped"])


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Call it with the versions of the packages that are installed, and the programs that there are."""

    def set_up(programs=("nvcc", "ninja"), **versions):
        for name, version in versions.items():
            (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (tmp_path / "bin").mkdir()
        for program in programs:
            (tmp_path / "bin" / program).touch(0o755)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))
        monkeypatch.setattr(flashinfer_install, "which", partial(shutil.which, path=tmp_path / "bin"))

    return set_up


@pytest.fixture
def backend(gpu, monkeypatch):
    if sys.version_info < (3, 11):
        pytest.skip("this machine has a Python that is too old for FlashInfer")
    if not flashinfer_on_cpu.SOURCE.exists():
        pytest.skip("needs FlashInfer's source: make .venv/flashinfer")
    flashinfer_on_cpu.install(gpu, monkeypatch)
    torch.manual_seed(0)
    return FlashInferBackend()


def test_the_source_that_is_tested_is_the_release_that_is_used(backend):
    assert backend.library.__version__ == VERSION


@pytest.mark.parametrize(
    ("card", "shape"),
    [
        ("h100", "deepseek"),
        ("4090", "qwen3"),
        *(pytest.param(*case, marks=pytest.mark.full) for case in zip(cycle(CARDS), REAL_SHAPES)),
    ],
)
def test_a_graph_follows_each_new_plan(gpu, backend, card, shape, launched, monkeypatch):
    """The lengths cross each of the schedulers' thresholds for splitting a context."""
    monkeypatch.setattr(gpu, "capability", CARDS[card][0])
    monkeypatch.setattr(gpu, "multiprocessors", CARDS[card][1])
    step = Step(gpu, backend.decoder, REAL_SHAPES[shape], rows=3, max_blocks=48)
    step.check([1, 0, 64])
    replay = gpu.capture(step)
    for lengths in ([3072, 3009, 2500], [0, 0, 0], [33, 700, 3], [2049, 65]):
        step.check(lengths, replay)
    step.check([128, 129], replay, is_shared=True)
    assert not launched


@both_shapes
@pytest.mark.parametrize("rows", [4, 5, 40])
def test_more_rows_than_the_card_has_room_to_split(gpu, backend, shape, rows):
    step = Step(gpu, backend.decoder, shape, rows, max_blocks=10)
    step.check([1] * rows)
    replay = gpu.capture(step)
    for lengths in ([640] + [1] * (rows - 1), [257] * rows):
        step.check(lengths, replay)


@both_shapes
def test_decoders_that_share_a_workspace_keep_their_own_schedules(gpu, backend, shape):
    steps = [Step(gpu, backend.decoder, shape, rows, max_blocks=10) for rows in (1, 2)]
    expected = []
    for step, lengths in zip(steps, ([600], [300, 640]), strict=True):
        tables, result = step.renew(lengths)
        step.metadata.fill(tables, lengths)
        step.decoder.plan()
        expected.append(result)
    for step, result in zip(steps, expected, strict=True):
        step()
        assert_close(step.out, result)


@both_shapes
def test_a_decoder_can_be_made_after_its_metadata_is_filled(gpu, backend, shape):
    step = Step(gpu, backend.decoder, shape, rows=2, max_blocks=3)
    tables, expected = step.renew([130, 7])
    step.metadata.fill(tables, [130, 7])
    step.decoder = backend.decoder(shape, step.metadata)
    step()
    assert_close(step.out, expected)


@both_shapes
def test_a_plan_does_not_overtake_the_last(gpu, backend, shape):
    step = Step(gpu, backend.decoder, shape, rows=1, max_blocks=5)
    tables, expected = step.renew([300])
    with rig.lagging(gpu):
        step.metadata.fill(tables, [300])
        step.decoder.plan()
        step()
        step.metadata.fill(tables, [2])
        step.decoder.plan()
    assert_close(step.out, expected)


@both_shapes
def test_a_decoder_that_is_dropped_keeps_its_schedule_until_the_upload(gpu, backend, shape):
    step = Step(gpu, backend.decoder, shape, rows=1, max_blocks=2)
    tables, expected = step.renew([100])
    # torch lends pinned memory out again at once, unless it has seen a copy from it.
    weakref.finalize(step.decoder.wrapper, step.decoder.wrapper._pin_memory_int_workspace_buffer.numpy().fill, 0)
    with rig.lagging(gpu):
        step.metadata.fill(tables, [100])
        step.decoder.plan()
        step()
        del step.decoder
    assert_close(step.out, expected)


class DeviceWork(TorchDispatchMode):
    """Lists the operations that write to a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def during(self, function, *args):
        with self:
            return function(*args)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result, name = operation(*args, **kwargs or {}), operation.overloadpacket.__name__
        target = args[0] if result is None else result
        if isinstance(target, torch.Tensor) and not (target.is_cpu or operation.is_view or "empty" in name):
            self.names.append(name)
        return result


@pytest.mark.parametrize(("shape", "work"), [(LATENT, ["copy_", "latent"]), (GROUPED, ["copy_", "copy_", "grouped"])])
def test_a_step_is_its_uploads_and_one_call(gpu, backend, shape, work):
    step = Step(gpu, backend.decoder, shape, rows=2, max_blocks=3)
    step.out = step.out.contiguous() if shape is GROUPED else step.out
    step.check([130, 5])
    with DeviceWork() as seen:
        step.decoder.plan()
        step()
    assert seen.names == work


@pytest.mark.parametrize(
    ("family", "widths"),
    [
        ("qwen3_moe", {"head_dim": 64}),
        pytest.param(
            "deepseek_v3", {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}, marks=pytest.mark.full
        ),
    ],
)
def test_a_model_decodes_with_it_and_nothing_is_copied_for_it(backend, machine, tmp_path, monkeypatch, family, widths):
    machine(flashinfer_python=VERSION)
    saved = saved_in_bf16(tiny.config(family, num_hidden_layers=1, **widths), tmp_path / "model")
    model, call = loaded(saved, device="cuda", max_context=256), FlashInferDecoder.__call__
    seen = DeviceWork()
    monkeypatch.setattr(FlashInferDecoder, "__call__", lambda *args: seen.during(call, *args))
    assert_matches(model, saved.stock, (3, 1, 1, 1))
    assert set(seen.names) == {"grouped" if family == "qwen3_moe" else "latent"}


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "widths"),
    [("qwen3_moe", TWO_EXPERTS), ("deepseek_v3", {"kv_lora_rank": 512, "qk_rope_head_dim": 64})],
    ids=["grouped", "latent"],
)
def test_a_graph_verifies_drafts_with_it(backend, machine, tmp_path, family, widths, launched, captures):
    machine(flashinfer_python=VERSION)
    saved = saved_in_bf16(tiny.config(family, num_hidden_layers=1, head_dim=64, **widths), tmp_path / "model")
    verifier = Verifier(loaded(saved, device="cuda", max_context=1024), tiny.ids(12, batch=2), [2, 3])
    captures.clear()
    launched.clear()
    verifier.step((0, 2, 1), (1, 1, 1))
    verifier.step((1, 5, 1))
    verifier.assert_matches(saved.stock)
    assert captures == [2] and "attend_splits_kernel" not in launched


@both_shapes
@pytest.mark.parametrize("name", ["queries", "out"])
def test_misaligned_tensors_are_copied(gpu, backend, shape, name):
    step = Step(gpu, backend.decoder, shape, rows=1, max_blocks=1)
    aligned = getattr(step, name)
    setattr(step, name, aligned.new_zeros(aligned.numel() + 1)[1:].view(aligned.shape))
    step.check([9])


@pytest.mark.parametrize(
    "shape",
    [
        GroupedShape(4, 2, 80, 0.1),
        GroupedShape(34, 2, 64, 0.1),
        GroupedShape(4, 2, 64, 0.1, window=128),
        GroupedShape(4, 2, 64, 0.1, has_sinks=True),
        GroupedShape(4, 2, 128, 0.1, value_width=64),
        GroupedShape(4, 2, 192, 0.1, value_width=128),
        LatentShape(4, 32, 16, 0.1),
    ],
)
def test_shapes_that_it_lacks_go_to_triton(gpu, backend, shape):
    assert isinstance(backend.decoder(shape, DecodeMetadata(gpu, 1, 1)), TritonDecoder)


def test_auto_takes_it_when_it_agrees_with_torch(gpu, backend, machine):
    machine(flashinfer_python=VERSION)
    assert choose_backend(gpu, "auto", [GROUPED, LATENT, GroupedShape(2, 1, 16, 0.25)]).name == "flashinfer"


def test_one_that_ignores_new_plans_is_caught(gpu, backend, machine, monkeypatch):
    machine(flashinfer_python=VERSION)
    plan = LatentDecoder.plan
    monkeypatch.setattr(LatentDecoder, "plan", lambda self: max(self.metadata.host_seq_lens) > 5 or plan(self))
    with pytest.warns(KTransformersWarning, match="'flashinfer'.*replayed decode differs.*Using 'triton'") as warnings:
        assert choose_backend(gpu, "auto", [LATENT]).name == "triton"
    assert len(warnings) == 1


def test_one_that_fails_to_import_is_refused_by_name(gpu, machine, monkeypatch):
    machine(flashinfer_python=VERSION)
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    with pytest.raises(KTransformersError, match=r"'flashinfer' cannot be used.*import of flashinfer"):
        choose_backend(gpu, "flashinfer", [GROUPED])


@pytest.mark.parametrize(
    ("installed", "advice"),
    [
        ({"flashinfer_python": "0.6.13"}, f"0.6.13 is installed.*pip install flashinfer-python=={VERSION}"),
        ({"flashinfer_python": VERSION, "programs": ["ninja"]}, "without the CUDA toolkit's nvcc.*install-jit-cache"),
        ({"flashinfer_python": VERSION, "programs": ["nvcc"]}, "without ninja on the PATH"),
        ({"flashinfer_python": VERSION, "flashinfer_jit_cache": "0.7.2+cu130", "programs": []}, "no prebuilt kernels"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_one_that_cannot_run_is_passed_over_unless_it_is_named(gpu, machine, installed, advice):
    machine(**installed)
    assert choose_backend(gpu, "auto", [GROUPED]).name == "triton"
    with pytest.raises(KTransformersError, match=advice):
        choose_backend(gpu, "flashinfer", [GROUPED])


def test_prebuilt_kernels_need_no_compiler(machine):
    machine(flashinfer_python=VERSION, flashinfer_jit_cache=f"{VERSION}+cu130", programs=[])
    assert flashinfer_obstacle() is None


def test_the_advised_command_is_one_of_flashinfers(backend):
    commands = (flashinfer_on_cpu.SOURCE / "__main__.py").read_text()
    assert '@cli.command("install-jit-cache-wheel")' in commands and '"minimal"' in commands
