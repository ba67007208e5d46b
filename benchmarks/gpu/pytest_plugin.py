"""Writes each test's outcome to a step's event log as soon as it is known."""

import faulthandler
import os
import signal
from pathlib import Path

import pytest

from benchmarks.gpu.events import EventLog

_FINISHED = ("passed", "failed", "skipped")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--events", type=Path, help="the event log")
    parser.addoption("--except-finished", type=Path, help="leave out the tests that have an outcome in this event log")
    parser.addoption("--capability", help="choose tile sizes as for this compute capability, such as 8.9")


def pytest_configure(config: pytest.Config) -> None:
    faulthandler.register(signal.SIGTERM, os.dup(2), chain=True)  # a copy, as pytest captures the original
    is_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(LeaveDeadGpu() if is_worker else Recorder(EventLog(config.getoption("--events"))))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if earlier := config.getoption("--except-finished"):
        finished = {case.name for case in EventLog(earlier).cases() if case.outcome in _FINISHED}
        items[:] = [item for item in items if item.nodeid not in finished]
    EventLog(config.getoption("--events")).plan(item.nodeid for item in items)


@pytest.fixture(autouse=True)
def _other_capability(request: pytest.FixtureRequest) -> None:
    if capability := request.config.getoption("--capability"):
        request.getfixturevalue("gpu").capability = tuple(map(int, capability.split(".")))


class Recorder:
    """With xdist, it gets the reports of all workers, and of those that crash."""

    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._failed: set[str] = set()

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._log.start(nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.nodeid in self._failed:  # the first failure is the cause of the others
            return
        if report.failed:
            self._failed.add(report.nodeid)
            self._log.finish(report.nodeid, "failed", detail=f"{report.longreprtext}\n{report.capstderr}")
        elif report.skipped:
            reason = getattr(report, "wasxfail", None) or report.longrepr[-1].removeprefix("Skipped: ")
            self._log.finish(report.nodeid, "skipped", detail=reason)
        elif report.when == "call":
            self._log.finish(report.nodeid, "passed")

    pytest_collectreport = pytest_runtest_logreport


class LeaveDeadGpu:
    """After a sticky CUDA error, a worker would fail all its tests, and steal more. xdist replaces one that exits."""

    def __init__(self) -> None:
        self._has_failed = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._has_failed |= report.failed

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self) -> None:
        from ktransformers.kernels.devices import all_gpus

        has_failed, self._has_failed = self._has_failed, False
        if has_failed and any(gpu.fatal_error() for gpu in all_gpus()):
            os._exit(1)
