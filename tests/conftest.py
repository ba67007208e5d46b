import importlib.util
import itertools
import os
import signal
import zlib
from pathlib import Path

import hypothesis.stateful
import numpy as np
import pytest
import torch

# They change Triton and torch for the life of the process, so they run only when named: `pytest tests/gpu`.
GPU_TESTS = Path(__file__).resolve().parent / "gpu"
collect_ignore = [GPU_TESTS.name]

# The reason for a skip starts with these words if no installation would let the test run.
UNAVOIDABLE_SKIP = "this machine "

# Most tests run without these, as they must on a GPU machine with no network. Those that import one are skipped.
OPTIONAL_PACKAGES = {
    *("anthropic", "compressed_tensors", "fastapi", "httpx2", "jsonschema", "llguidance", "loguru", "markdown_it"),
    *("ollama", "openai", "pexpect", "playwright", "prometheus_client", "prompt_toolkit", "pydantic", "starlette"),
    "uvicorn",
}


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail a test that lacks something installable")
    parser.addoption("--full", action="store_true", help="run the whole of every matrix")
    parser.addoption("--search", type=int, metavar="N", help="try N fresh examples in each differential test")


def pytest_configure(config):
    config.pluginmanager.register(Skips())
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and some tests send it
    paths = [(config.invocation_params.dir / argument.split("::")[0]).resolve() for argument in config.args]
    are_for_gpu = [path.is_relative_to(GPU_TESTS) for path in paths]
    if not any(are_for_gpu):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that `auto` is the CPU, in subprocesses too
    elif not all(are_for_gpu):
        raise pytest.UsageError("tests/gpu needs a process of its own")


def needs_full(item):
    case = item.name.partition("[")[2][:-1]
    return any(case not in marker.kwargs.get("but", ()) for marker in item.iter_markers("full"))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=list(filter(needs_full, items)))
        items[:] = [item for item in items if not needs_full(item)]


def skip_if_package_is_missing(report, call):
    error = call.excinfo.value if report.failed and call and call.excinfo else None
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    package = error and error.name and error.name.partition(".")[0]
    if package in OPTIONAL_PACKAGES and importlib.util.find_spec(package) is None:
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"Skipped: {package} is not installed")
    return report


def fail_if_skipped_avoidably(report, config):
    if report.skipped and config.getoption("--strict-skips") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[-1].removeprefix("Skipped: ")
        if not reason.startswith(UNAVOIDABLE_SKIP):
            report.outcome, report.longrepr = "failed", f"--strict-skips does not allow this skip: {reason}"
    return report


class Skips:
    """A plugin, because this file's own hooks are not called for a folder whose conftest.py fails to import."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item, call):
        return fail_if_skipped_avoidably(skip_if_package_is_missing((yield), call), item.config)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        report = yield
        return fail_if_skipped_avoidably(skip_if_package_is_missing(report, vars(report).get("call")), collector.config)


@pytest.fixture(autouse=True)
def same_start():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    # Samplers without a seed differ from each other, but not from run to run, or some would draw an early stop token.
    seeds, generator = itertools.count(), np.random.default_rng
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(np.random, "default_rng", lambda seed=None: generator(next(seeds) if seed is None else seed))
        yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    """A tiny random Qwen3-MoE, saved as a Hugging Face folder with a tokenizer."""
    from tests.support import tiny  # it imports Triton, which tests/gpu has to set up first

    return tiny.saved("qwen3_moe", tmp_path_factory.mktemp("moe"), with_tokenizer=True)


@pytest.fixture
def rules(tmp_path):
    """Writes a rule file."""

    def write(text, name="rule.yaml"):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.fixture
def no_reads(monkeypatch):
    """Fails the test if any weight is read."""
    monkeypatch.setattr("ktransformers.weights.tensor.FileTensor.read", lambda *_: pytest.fail("a weight was read"))


@pytest.fixture
def search(request):
    """Runs a function under `given`, or a state machine, on so many examples. Only `--search` makes them vary."""

    def run(test, quick, full, **settings):
        fresh = request.config.getoption("--search")
        settings = hypothesis.settings(
            max_examples=fresh or (full if request.config.getoption("--full") else quick),
            deadline=None,
            database=None,
            derandomize=False,
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink][: 2 if fresh else 1],  # that takes minutes
            **settings,
        )
        if not fresh:
            test = hypothesis.seed(zlib.crc32(request.node.name.encode()))(test)
        if hypothesis.is_hypothesis_test(test):
            settings(test)()
        else:
            hypothesis.stateful.run_state_machine_as_test(test, settings=settings)

    return run
