"""A default load on a machine whose GPUs are full or do not start. test_startup.py has what needs a child process."""

import ctypes
import gc
import json
import os
import subprocess
import threading
import warnings
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ktransformers import KTransformersError, load_config
from ktransformers.cli.main import main
from ktransformers.errors import FatalGpuError, OptionError
from ktransformers.kernels import devices, startup
from ktransformers.kernels.devices import CPU
from ktransformers.kernels.gpu import driver
from ktransformers.optimize.optimize import plan_model, plan_pretrained
from ktransformers.optimize.options import Options
from ktransformers.optimize.plan.placement import split_layers
from tests.gpu.support import rig
from tests.gpu.support.fallbacks import assert_generates, assert_runs_on_the_cpu, drop_contexts, one_warning
from tests.gpu.support.models import loaded
from tests.gpu.test_fork import in_a_fork
from tests.optimize.test_rules import rule
from tests.support import sparse, tiny

GIB = 1 << 30
OLD_DRIVER = "driver is too old for this torch: it supports only CUDA 12.8. Update the driver"
simulated = pytest.mark.simulated


def planned(saved, rules=None, **options):
    return plan_model(tiny.empty(load_config(saved.folder)), rules, None, Options(**options))


@pytest.fixture
def new_process(monkeypatch):
    """The GPUs are looked for again."""
    monkeypatch.setattr(devices, "_installed", cache(devices._installed.__wrapped__))
    monkeypatch.setattr(driver, "count_gpus", cache(driver.count_gpus.__wrapped__))


@pytest.fixture
def old_driver(faults, new_process):
    faults.driver_version = 12080


@pytest.fixture
def one_gpu(gpu, monkeypatch):
    monkeypatch.setattr(devices, "_installed", lambda: [gpu])
    return gpu


@pytest.fixture(scope="module")
def nvml_library(tmp_path_factory):
    path, source = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so", Path(__file__).parent / "support/mock_nvml.c"
    subprocess.run([os.environ.get("CC", "cc"), "-shared", "-fPIC", source, "-o", path], check=True)
    return str(path)


@pytest.fixture
def nvml(nvml_library, monkeypatch):
    """Makes NVML report that many free bytes on a GPU."""
    monkeypatch.setattr(driver, "_NVML", nvml_library)
    return lambda gpu, size, kind="GPU": monkeypatch.setenv(f"MOCK_NVML_{kind}-{gpu.uuid}", str(size))


@simulated
class TestTheDriver:
    def test_an_old_one_gives_the_cpu(self, qwen, old_driver):
        assert_runs_on_the_cpu(qwen, OLD_DRIVER)

    def test_an_old_one_is_found_without_nvml(self, qwen, new_process, monkeypatch):
        def count_by_starting_cuda():
            message = "The NVIDIA driver on your system is too old (found version 12080). Please update your GPU driver"
            warnings.warn(f"CUDA initialization: {message}", stacklevel=1)
            return 0

        monkeypatch.setattr(torch.cuda, "device_count", count_by_starting_cuda)
        assert_runs_on_the_cpu(qwen, OLD_DRIVER)

    def test_one_that_hangs_gives_the_cpu(self, qwen, new_process, monkeypatch):
        released = threading.Event()
        stuck = SimpleNamespace(cuInit=lambda flags: released.wait(30))
        monkeypatch.setattr(driver, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": lambda name: stuck}))
        monkeypatch.setattr(driver, "_ANSWER_SECONDS", 0.1)
        assert_runs_on_the_cpu(qwen, "driver gave no answer in 0.1 seconds.*a reboot")
        released.set()

    @pytest.mark.parametrize(
        ("rules", "options", "start"),
        [
            (None, {"device": "cuda"}, "device 'cuda' is asked for"),
            ("Qwen3-MoE", {}, r"Qwen3-MoE.yaml:\d+: generate_device: device 'cuda' is asked for"),
            ("DeepSeek-V3-Chat-multi-gpu", {}, "transfer_map: device 'cuda:0' is asked for"),
            (None, {"gpu_experts": 2}, "gpu_experts=2 cannot be honoured"),
            (None, {"attention_backend": "triton"}, "attention_backend='triton' cannot be honoured"),
        ],
    )
    def test_what_is_named_raises_with_the_cause(self, qwen, old_driver, rules, options, start):
        with pytest.raises(KTransformersError, match=f"{start}.*{OLD_DRIVER}"):
            loaded(qwen, rules, **options)

    def test_a_model_that_then_does_not_fit_in_ram_is_refused_with_the_cause(self, qwen, old_driver, monkeypatch):
        monkeypatch.setattr("ktransformers.machine.available_memory", lambda: 1000)
        with one_warning(OLD_DRIVER), pytest.raises(KTransformersError, match=f"of memory on cpu.*{OLD_DRIVER}"):
            loaded(qwen)

    @pytest.mark.filterwarnings("always::ktransformers.errors.KTransformersWarning")
    def test_plan_and_doctor_say_the_same(self, qwen, old_driver, capsys, monkeypatch):
        monkeypatch.setattr("ktransformers.kernels.cpu.native.supported_isas", lambda: ["portable"])
        with pytest.raises(SystemExit, match="0"):
            main(["plan", str(qwen.folder), "--json"])
        out, err = capsys.readouterr()
        assert OLD_DRIVER in " ".join(err.split()) and OLD_DRIVER in json.loads(out)["fallback"]
        with pytest.raises(SystemExit, match="1"):
            main(["doctor", "--json"])
        [error] = [check["error"] for check in json.loads(capsys.readouterr().out)["checks"] if check["error"]]
        assert OLD_DRIVER in error


@simulated
class TestContexts:
    def setup_method(self):
        drop_contexts()

    def test_the_cpu_by_name_leaves_the_driver_alone(self, qwen, monkeypatch):
        monkeypatch.setattr(devices, "_installed", lambda: pytest.fail("it has looked for GPUs"))
        assert_generates(loaded(qwen, "Qwen3-MoE", device="cpu"), qwen.stock)

    @pytest.mark.parametrize(
        ("rules", "options", "started"),
        [
            (None, {"device": "cuda:1"}, [False, True]),
            ("Qwen3-MoE", {}, [True, False]),
            (Path(__file__).parents[2] / "examples/rule.yaml", {}, [False, False]),
        ],
    )
    def test_only_a_gpu_with_work_is_tried_and_gets_one(self, two_gpus, qwen, monkeypatch, rules, options, started):
        tried = []
        monkeypatch.setattr(startup, "prove", lambda gpu, *_: tried.append(gpu))
        planned(qwen, rules, **options)
        assert [gpu.has_context() for gpu in two_gpus] == [gpu in tried for gpu in two_gpus] == started

    @pytest.mark.full(but=["0-GPU"])
    @pytest.mark.parametrize(("full", "kind"), [(0, "GPU"), (1, "MIG")])
    def test_a_full_gpu_is_left_out_and_gets_none(self, two_gpus, qwen, nvml, full, kind):
        nvml(two_gpus[full], GIB, kind)
        with one_warning(f"^sim:{full} .* is not used: it has only 268.4 MB free. End the programs"):
            model = loaded(qwen, gpu_experts=2)
        assert_generates(model, qwen.stock)
        assert (model.device, two_gpus[full].has_context()) == (two_gpus[1 - full].device, False)

    @pytest.mark.parametrize("full", [0, 1])
    def test_a_gpu_without_room_for_one_is_left_out(self, two_gpus, qwen, faults, full):
        faults.full_cards = [full]
        with one_warning(f"^sim:{full} .* is not used: it has no memory left"):
            plan = planned(qwen)
        assert list(plan.budgets) == [two_gpus[1 - full].device]
        with pytest.raises(KTransformersError, match=f"'cuda:{full}' is asked for.*no memory left"):
            planned(qwen, device=f"cuda:{full}")

    def test_gpus_that_all_fail_share_one_warning(self, qwen, faults):
        faults.full_cards = [0, 1]
        assert_runs_on_the_cpu(qwen, r"^sim:0 \(Simulated GPU\) and sim:1 .* are not used: it has no memory left")

    @pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
    def test_a_forked_process_gets_the_cpu(self, gpu, qwen):
        gpu.free_memory()
        in_a_fork(lambda: assert_runs_on_the_cpu(qwen, "before this process was forked. Use multiprocessing's `spawn`"))

    def test_a_context_that_has_died_ends_the_load(self, one_gpu, qwen):
        one_gpu.free_memory()
        one_gpu.card.kill()
        with pytest.raises(FatalGpuError, match=r"illegal memory access.*must be restarted"):
            loaded(qwen)
        assert_generates(loaded(qwen, device="cpu"), qwen.stock)  # as the error advises


@pytest.mark.skipif(rig.IS_SIMULATED, reason="this machine has no real GPU")
def test_nvml_agrees_with_cuda(gpu):
    free = torch.cuda.mem_get_info(gpu.device)[0]
    assert driver.unused_memory(gpu) == pytest.approx(free, abs=GIB / 4)


@simulated
class TestACardThatIsTooFull:
    """With a long context, so that a layer's cache takes far more than the allocator's rounding."""

    CONTEXT = 200_000
    LAYER = CONTEXT * 2 * 2 * 16 * 2

    def leave_room(self, gpus, saved, *layers):
        gpus[0].free_bytes = GIB // 2
        [smallest] = planned(saved, device="cuda", max_context=self.CONTEXT).budgets.values()
        for gpu, count in zip(gpus, layers, strict=True):
            gpu.free_bytes = smallest.total - int((tiny.LAYERS - count) * self.LAYER)

    @pytest.mark.full(but=["3.5"])
    @pytest.mark.parametrize("room", [3.5, 1.5])
    def test_takes_the_layers_that_fit(self, one_gpu, moe, room):
        self.leave_room([one_gpu], moe, room)
        with one_warning(f"only {int(room)} of the 4 layers, so the others run on the CPU.*smaller max_context"):
            model = loaded(moe, max_context=self.CONTEXT)
        on_gpu = [layer.input_layernorm.weight.device == one_gpu.device for layer in model.model.layers]
        assert on_gpu == [index < int(room) for index in range(tiny.LAYERS)]
        assert_generates(model, moe.stock)

    def test_gives_the_cpu_if_none_fits(self, one_gpu, moe):
        self.leave_room([one_gpu], moe, 0.5)
        assert_runs_on_the_cpu(moe, "is not used: it has only 1.. GB free", max_context=self.CONTEXT)

    def test_shares_the_layers_with_a_second_one(self, two_gpus, moe):
        self.leave_room(two_gpus, moe, 1.5, 2.5)
        with one_warning("only 3 of the 4 layers"):
            plan = planned(moe, max_context=self.CONTEXT)
        plan.check_memory()
        assert list(plan.tiers.devices.values()) == [two_gpus[0].device, *[two_gpus[1].device] * 2, CPU]

    @pytest.mark.full
    def test_holds_as_many_of_deepseek_v3s_layers_as_it_can(self, one_gpu, tmp_path, no_reads):
        path, counts = sparse.write_deepseek_v3(tmp_path / "v3.gguf"), []
        for gibibytes in (5, 8, 11):
            one_gpu.free_bytes = gibibytes * GIB
            with one_warning("of the 61 layers"):
                plan = plan_pretrained(path, None, None, Options())[1]
            [budget] = plan.budgets.values()
            counts.append(list(plan.tiers.devices.values()).count(one_gpu.device))
            assert 0 <= budget.available - budget.total < GIB / 2
        assert 0 < counts[0] < counts[1] < counts[2] < 61

    @pytest.mark.parametrize("options", [{"device": "cuda"}, {"gpu_experts": 2}])
    def test_refuses_what_is_named(self, one_gpu, moe, options):
        self.leave_room([one_gpu], moe, 2.5)
        with pytest.raises(KTransformersError, match=r"of memory on sim:0.* It fits with max_context="):
            loaded(moe, max_context=self.CONTEXT, **options)

    def test_refuses_a_rule_that_names_it(self, one_gpu, moe, rules):
        self.leave_room([one_gpu], moe, 2.5)
        with pytest.raises(KTransformersError, match="of memory on sim:0"):
            loaded(moe, rules(rule("name: q_proj", kwargs="generate_device: cuda")), max_context=self.CONTEXT)


@pytest.mark.parametrize(
    ("sizes", "rooms", "expected"),
    [
        ([1] * 4, [9, 9], [0, 0, 1, 1]),
        ([2, 2, 2], [3, 3], [0, 1, None]),  # the sum would fit
        ([4, 1, 1], [3, 9], [1, 1, 1]),
        ([1, 3, 1], [2], [0, None, None]),  # a GPU's layers stay consecutive
        ([1], [], [None]),
    ],
)
def test_layers_are_split_without_overfilling_a_gpu(sizes, rooms, expected):
    chosen = split_layers(sizes, {torch.device("cuda", index): room for index, room in enumerate(rooms)})
    assert [device.index for device in chosen] == expected


def test_a_broken_signalling_that_is_named_raises(qwen, monkeypatch):
    monkeypatch.setattr(startup, "prove", lambda gpu, signallings, afresh: dict.fromkeys(signallings, "it hung"))
    with pytest.raises(OptionError, match=r"handoff='flags' cannot be honoured on .*: it hung"):
        planned(qwen, device="cuda", handoff="flags")


@simulated
def test_a_deleted_model_makes_room_for_the_next(one_gpu, qwen):
    first = loaded(qwen)
    gc.collect()  # which ages it, so that only a full collection finds it later
    held = torch.cuda.memory_allocated(one_gpu.device)
    del first
    planned(qwen)
    assert torch.cuda.memory_allocated(one_gpu.device) < held - 100_000


def test_an_error_while_counting_gpus_is_the_cause(new_process, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 1 / 0)
        assert "ZeroDivisionError" in devices.driver_problem()


@simulated
def test_each_gpu_has_its_own_memory_bandwidth(two_gpus):
    assert [round(gpu.memory_bandwidth / 1e9) for gpu in two_gpus] == [1008, 936]
