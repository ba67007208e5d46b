"""`ktransformers doctor`, on this machine and on broken ones."""

import json
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from ktransformers import machine
from ktransformers.cli.main import main
from ktransformers.diagnostics import kernel_checks
from ktransformers.kernels import isa as isa_check
from ktransformers.kernels.cpu import native

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(capsys, monkeypatch):
    def call(*arguments):
        with pytest.raises(SystemExit) as exit_:
            main(["doctor", *arguments])
        out = capsys.readouterr().out
        return exit_.value.code, json.loads(out) if arguments else out

    monkeypatch.delenv("KTRANSFORMERS_ISA", raising=False)
    return call


def failures(report):
    return {(check["group"], check["name"]): check["error"] for check in report["checks"] if check["error"]}


def test_every_kernel_of_this_machine_passes(run):
    code, report = run("--json")
    isas = native.supported_isas()
    assert (code, report["ok"], failures(report), report["gpus"]) == (0, True, {}, [])
    assert (report["kernels"]["supported"], report["kernels"]["selected"]) == (isas, isas[0])
    built = {"x86_64": ["amx", "avx512", "avx_vnni", "avx2"], "aarch64": ["neon"]}[platform.machine()]
    assert report["kernels"]["built"] == [*built, "portable"]
    checked = {(check["group"], check["name"]) for check in report["checks"]}
    for isa in isas:
        assert {(isa, "experts Q4_K"), *((isa, f"linear {kind}") for kind in native.tile_columns())} <= checked
    versions = [report["versions"][name] for name in ("python", "transformers", "cuda")]
    assert versions == [platform.python_version(), transformers.__version__, torch.version.cuda]
    assert 0 < report["memory"]["available"] <= report["memory"]["total"]
    assert report["cpu"]["usable_cores"] == machine.usable_cores()


@pytest.mark.parametrize("kind", native.tile_columns())
def test_the_sample_weights_are_varied(kind):
    values = kernel_checks.random_weights(native.Cpu("portable", 1), kind, 1, 16, 512)[1]
    assert len(values[0].unique(dim=0)) == 16
    assert len(values.unique()) > 16  # more than one scale gives with 4 bits


@pytest.mark.parametrize(
    ("method", "spoil", "name", "words"),
    [
        ("linear", lambda out: out * 1.001, "linear Q6_K", "differs from the reference by 0.001"),
        ("linear", lambda out: out * float("nan"), "linear F32", "differs from the reference by nan"),
        ("experts", lambda out: out[::-1].copy(), "experts Q4_K", "for a batch of 70"),
        ("experts", lambda out: 1 // 0, "experts BF16", "ZeroDivisionError: integer division"),
    ],
)
def test_a_kernel_that_is_wrong_or_raises_is_named(run, monkeypatch, method, spoil, name, words):
    kernel = getattr(native.Cpu, method)
    monkeypatch.setattr(native, "supported_isas", lambda: ["portable"])  # it is the others' reference
    monkeypatch.setattr(native.Cpu, method, lambda *arguments: spoil(kernel(*arguments)))
    code, report = run("--json")
    assert (code, report["ok"]) == (1, False)
    assert words in failures(report)["portable", name]
    assert {(group, name.split()[0]) for group, name in failures(report)} == {("portable", method)}


@pytest.mark.skipif(len(native.supported_isas()) == 1, reason="this machine runs only the portable kernels")
def test_what_loading_would_find_wrong_is_named(run, monkeypatch):
    best, attend = native.supported_isas()[0], isa_check._attend
    monkeypatch.setattr(
        isa_check, "_attend", lambda cpu, hidden: attend(cpu, hidden) * (1.001 if cpu.isa == best else 1)
    )
    monkeypatch.setattr(isa_check, "_results", isa_check._results.__wrapped__)  # without the cache
    monkeypatch.setenv("KTRANSFORMERS_ISA", "portable")
    code, report = run("--json")
    assert (code, list(failures(report))) == (1, [(best, "against portable")])


def test_a_wrong_instruction_set_fails_and_the_kernels_are_still_checked(run, monkeypatch):
    monkeypatch.setenv("KTRANSFORMERS_ISA", "portabel")
    code, out = run()
    assert code == 1
    assert "FAILED instruction set: KTRANSFORMERS_ISA: unknown instruction set 'portabel'" in out
    assert "Kernels:   none (built: " in out
    assert "portable:  41 of 41 checks passed" in out


@pytest.mark.full(but=["torch-import of torch halted"])
@pytest.mark.parametrize(
    ("module", "words"), [("ktransformers.kernels._native", "pip install -e ."), ("torch", "import of torch halted")]
)
def test_a_broken_installation_is_still_described(module, words):
    code = f"import sys; sys.modules[{module!r}] = None; from ktransformers.cli.main import main; main(['doctor'])"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120, cwd=ROOT)
    assert (result.returncode, result.stderr) == (1, "")
    for expected in (words, "FAILED C++ extension", "Cores:", f"python {platform.python_version()}"):
        assert expected in result.stdout


@pytest.mark.parametrize(
    ("cuda", "visible", "words"),
    [(None, None, "built without CUDA"), ("13.0", "", "CUDA_VISIBLE_DEVICES=''"), ("13.0", None, "driver for CUDA 13")],
)
def test_a_gpu_that_torch_cannot_see_is_explained(run, monkeypatch, cuda, visible, words):
    monkeypatch.setattr(machine, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr("ktransformers.kernels.devices.all_gpus", list)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr("os.environ", {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    code, report = run("--json")
    assert (code, words in report["notes"][0]) == (0, True)
