"""How `make gpu` runs its steps and reports them. `make test` runs the real steps too, on the simulated GPU."""

import os
import subprocess
import sys
import time
import zipfile

import psutil
import pytest

from benchmarks.gpu import ROOT, packages, runner, steps, targets
from benchmarks.gpu.report import Report, redact
from benchmarks.gpu.runner import StepRun, run_stages, time_limit
from benchmarks.gpu.steps import Settings, Step, choose_stages

PRELUDE = """
import os, signal, subprocess, sys, time
from functools import partial
from pathlib import Path
from benchmarks.gpu.child import run_case
from benchmarks.gpu.events import EventLog
log = EventLog(Path(sys.argv[1]))
"""


def step(name, code, seconds=1, **fields):
    def command(name, settings):
        return [sys.executable, "-c", PRELUDE + code, str(settings.events(name))]

    return Step(name, "", command, seconds, **fields)


@pytest.fixture
def run(tmp_path):
    """Runs steps one after another. Returns whether all is well, the steps' states and the report."""

    def call(*chosen, seconds=600, is_simulated=False, on_progress=lambda text: None):
        settings, path = Settings(tmp_path, is_simulated), tmp_path / "report.md"
        runs = [StepRun(each, settings) for each in chosen]
        report = Report(path, runs, settings, [])

        def write():
            report.write()
            on_progress(path.read_text())

        run_stages([[each] for each in runs], time.monotonic() + seconds, write)
        report.write()
        return report.has_passed, [each.state for each in runs], path.read_text()

    return call


def test_steps_and_cases_go_on_after_a_failure(run):
    failing = "run_case('first', lambda: 1 / 0, log); run_case('second', lambda: {'GB/s': 12.345}, log); sys.exit(1)"
    crashing = "log.start('third'); os.abort()"
    has_passed, states, text = run(step("a", failing), step("b", crashing), step("c", ""))
    assert (has_passed, states) == (False, ["failed", "failed", "passed"])
    for part in ("### a: first", "Traceback", "ZeroDivisionError", "a: second: GB/s = 12.3", "killed: Aborted"):
        assert part in text
    assert "`third` was unfinished" in text


def test_nothing_follows_a_required_step_that_fails(run):
    assert run(step("a", "sys.exit(1)", is_required=True), step("b", ""))[:2] == (False, ["failed", "not reached"])


HANGING = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
sleep = [sys.executable, "-c", "import time; time.sleep(600)"]
children = [subprocess.Popen(sleep, start_new_session=apart).pid for apart in (False, True)]
Path(sys.argv[1]).with_name("pids").write_text(" ".join(map(str, [os.getpid(), *children])))
log.plan(["found", "hangs", "never"])
run_case("found", lambda: {"GB/s": 7}, log)
run_case("hangs", partial(time.sleep, 600), log)
"""


@pytest.mark.parametrize(("may_be_cut_off", "state"), [(False, "timed out"), (True, "cut off")])
def test_a_step_that_hangs_is_killed_with_its_children_and_keeps_its_findings(
    run, tmp_path, monkeypatch, may_be_cut_off, state
):
    def let_an_hour_pass(text):
        if "`hangs` was unfinished" in text:  # so the report is written while the step runs
            monkeypatch.setattr(runner.time, "monotonic", lambda: monotonic() + 3600)

    monotonic = time.monotonic
    monkeypatch.setattr(runner, "GRACE_SECONDS", 0.2)
    monkeypatch.setattr(runner, "_UPDATE_SECONDS", 0.1)
    chosen = step("a", HANGING, may_be_cut_off=may_be_cut_off), step("b", "", seconds=100)
    has_passed, states, text = run(*chosen, seconds=7200, on_progress=let_an_hour_pass)
    assert (has_passed, states) == (may_be_cut_off, [state, "passed"])
    assert "a: found: GB/s = 7" in text and "- `never`\n" in text and 'ARGS="a --minutes' in text
    pids = filter(psutil.pid_exists, map(int, (tmp_path / "pids").read_text().split()))
    assert {psutil.Process(pid).status() for pid in pids} <= {psutil.STATUS_ZOMBIE}


def test_time_that_a_stage_leaves_goes_to_the_later_ones():
    estimates = [max(each.seconds for each in stage) for stage in steps.STAGES]

    def limits(used):
        left = 465  # after a minute of building
        for index in range(1, len(estimates)):
            yield (limit := time_limit(left, estimates[index:]))
            left -= used * limit

    hurried, relaxed = list(limits(used=1)), list(limits(used=0.5))
    assert sum(hurried) == pytest.approx(465) and min(hurried) > 2 * runner.GRACE_SECONDS
    assert all(more > less for more, less in zip(relaxed[1:], hurried[1:], strict=True))


@pytest.mark.parametrize(
    ("is_simulated", "verdicts"), [(False, ("met", "**missed**")), (True, ("meaningless", "meaningless"))]
)
def test_figures_stand_beside_their_targets(run, is_simulated, verdicts):
    code = f"run_case('x', lambda: { ({targets.GEMM[1].name: 3.5, targets.HANDOFF.name: 45}) }, log)"
    has_passed, _, text = run(step("a", code), step("warm-up", code, prepares="a"), is_simulated=is_simulated)
    assert has_passed and "warm-up: x" not in text
    assert f"| at least 3 | 3.5 | {verdicts[0]} | a: x |" in text
    assert f"| at most 30 | 45 | {verdicts[1]} | a: x |" in text
    assert f"| {targets.MLA.name} | at least 0.8 |  | not measured |" in text


def test_secrets_and_the_user_are_left_out(monkeypatch, tmp_path):
    for name, value in {"MY_API_KEY": "opensesame", "HOME": "/home/ada", "LOGNAME": "ada"}.items():
        monkeypatch.setenv(name, value)
    text = f"opensesame hf_{'x' * 30} https://me:pw@host/ /home/ada/x /data/ada/x torchinductor_ada adapter {ROOT}/a.py"
    expected = "<secret> <secret> https://<secret>@host/ ~/x /data/<user>/x torchinductor_<user> adapter <clone>/a.py"
    assert redact(text, tmp_path) == expected


def test_choosing_a_step_brings_what_it_needs(tmp_path):
    def chosen(is_simulated):
        return [[each.name for each in stage] for stage in choose_stages(["qwen3"], Settings(tmp_path, is_simulated))]

    assert chosen(is_simulated=False) == [["machine", "build"], ["warm-up-qwen3"], ["qwen3"]]
    assert chosen(is_simulated=True) == [["machine", "build"], ["qwen3"]]


def test_only_wheels_that_are_missing_and_fit_are_unpacked(tmp_path):
    for name in ("absent-1-py3-none-any", "numpy-1-py3-none-any", "foreign-1-cp27-cp27m-win32"):
        with zipfile.ZipFile(tmp_path / f"{name}.whl", "w") as wheel:
            wheel.writestr(f"{name.partition('-')[0]}.py", "")
    (tmp_path / "damaged-1-py3-none-any.whl").write_text("?")
    unpacked, damaged, foreign = packages.unpack_wheels(tmp_path, tmp_path / "site")
    assert os.listdir(tmp_path / "site") == ["absent.py"]
    assert unpacked.endswith(": absent 1.") and "not a zip file" in damaged and "another Python" in foreign


def entry_point(tmp_path, *arguments, hiding=()):
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({hiding})); "
    code += "runpy.run_module('benchmarks.gpu', run_name='__main__')"
    command = [sys.executable, "-c", code, "--output", tmp_path / "report.md", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_a_missing_package_is_named_before_anything_runs(tmp_path):
    result = entry_point(tmp_path, hiding=("gguf",))
    assert (result.returncode, "Running" in result.stdout) == (1, False)
    for text in (result.stdout, (tmp_path / "report.md").read_text()):
        assert "Nothing can run without gguf." in text and "make gpu-wheels" in text


def test_without_a_gpu_it_says_so_and_does_not_simulate(tmp_path):
    result = entry_point(tmp_path, "handoff")  # tests/conftest.py has hidden any GPU
    assert result.returncode == 1
    assert "finds no GPU" in result.stdout and "| handoff | not reached |" in result.stdout


TESTS = {
    "test_some.py": """
import pytest

def test_passes(): pass
@pytest.mark.parametrize("number", [1, 2])
def test_fails(number): raise ValueError("the same")
def test_imports_late(): import llguidance
def test_misspells(): import llguidanse
""",
    "test_imports_early.py": "import llguidance",
    "folder/conftest.py": "import llguidance",
    "conftest.py": "import sys; sys.modules['llguidance'] = None\nfrom tests.conftest import *",
}


def test_pytest_outcomes_are_reported_by_name(run, tmp_path):
    folder = tmp_path / "suite"
    (folder / "folder").mkdir(parents=True)
    for name, text in TESTS.items():
        (folder / name).write_text(text)

    def command(name, settings):
        return steps._pytest(name, settings, cores=0, arguments=[f"--rootdir={folder}", str(folder)])

    _, states, text = run(Step("tests", "", command, 1))
    assert states == ["failed"] and "3 failed, 1 passed, 3 skipped" in text
    assert "The same error ended:\n- `test_some.py::test_fails[2]`" in text
    assert "### tests: test_some.py::test_misspells" in text
    assert (
        "llguidance is not installed:\n- `folder`\n- `test_imports_early.py`\n- `test_some.py::test_imports_late`"
        in text
    )
