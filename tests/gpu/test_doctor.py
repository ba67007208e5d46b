"""`ktransformers doctor` with a GPU."""

import json
import re

import pytest

from ktransformers.cli.main import main
from ktransformers.diagnostics import kernel_checks
from ktransformers.diagnostics.kernel_checks import checks_for
from ktransformers.errors import KTransformersError
from ktransformers.kernels import startup
from ktransformers.kernels.gpu import handoff
from ktransformers.kernels.gpu.matrix import GpuMatrix
from tests.gpu.support.fallbacks import drop_contexts


@pytest.fixture
def run(gpu, capsys, monkeypatch):
    def call(*arguments):
        with pytest.raises(SystemExit) as exit_:
            main(["doctor", *arguments])
        return exit_.value.code, capsys.readouterr().out

    monkeypatch.setattr("ktransformers.kernels.devices.all_gpus", lambda: [gpu])
    monkeypatch.setattr("ktransformers.kernels.cpu.native.supported_isas", lambda: ["portable"])
    return call


def test_every_kind_of_kernel_runs_and_passes(gpu, run, launched):
    code, out = run("--json")
    report = json.loads(out)
    assert (code, [check for check in report["checks"] if check["error"]]) == (0, [])
    [described] = report["gpus"]
    assert (described["name"], described["memory"]["total"], described["obstacle"]) == (
        gpu.name,
        gpu.total_memory,
        None,
    )
    names = {check["name"] for check in report["checks"] if check["group"] == str(gpu.device)}
    assert {"linear Q4_K", "experts INT4_G128", "latent attention by triton", "hand-off (callbacks)"} <= names
    assert {"indexer", "block indexer", "compressor", "sparse attention"} <= names
    assert {"product_kernel", "dequantize_kernel", "post_kernel"} <= launched.keys()


@pytest.mark.parametrize("name", ["linear Q4_K", "experts INT4_G128"])
def test_a_wrong_product_is_noticed(gpu, monkeypatch, name):
    apply = GpuMatrix.apply

    def too_large(self, inputs, bias, out, segments=None):
        apply(self, inputs, bias, out, segments)
        out *= 1.02

    monkeypatch.setattr(GpuMatrix, "apply", too_large)
    with pytest.raises(KTransformersError, match="differs from the reference"):
        checks_for(gpu)[name]()


@pytest.mark.simulated
def test_kernels_that_cannot_be_launched_are_each_reported(gpu, run, monkeypatch):
    def refuse(*args, **constants):
        raise RuntimeError("no kernel image is available\nand much more")

    monkeypatch.setattr(type(gpu), "launch", refuse)
    code, out = run()
    assert (code, f"{gpu.device}:     1 of " in out) == (1, True)
    assert "FAILED linear Q4_K: RuntimeError: no kernel image is available\n" in out


@pytest.mark.simulated
def test_a_gpu_that_does_not_start_is_reported_as_a_load_would(gpu, run, faults, launched):
    drop_contexts()
    faults.full_cards = [0]
    code, out = run()
    assert (code, launched) == (1, {})
    assert "FAILED start-up: it has no memory left. End the programs" in out


def test_a_signalling_that_hangs_in_the_child_is_not_run(gpu, run, monkeypatch):
    tried, checks = [], kernel_checks._gpu_checks
    monkeypatch.setattr(startup, "prove", lambda gpu, signallings, afresh: {"flags": "it hung"} if afresh else {})
    monkeypatch.setattr(handoff, "check_signalling", lambda gpu, cpu, way: tried.append(way))
    monkeypatch.setattr(
        kernel_checks, "_gpu_checks", lambda gpu: {name: each for name, each in checks(gpu).items() if "hand" in name}
    )
    code, out = run()
    assert (code, sorted(tried)) == (1, ["blocking", "callbacks"])
    assert "FAILED hand-off (flags): it hung" in out
    assert re.search(r"would use callbacks \(for each layer: callbacks \d+ microseconds\)", out)
    assert re.search(r"Link: +[\d.]+ GB/s from pinned RAM", out)


def test_an_old_gpu_is_described_and_left_alone(gpu, run, launched, monkeypatch):
    monkeypatch.setattr(gpu, "capability", (7, 5))
    code, out = run()
    assert (code, launched) == (0, {})
    assert "Our kernels cannot run on it: its compute capability is 7.5" in " ".join(out.split())
