"""Runs steps as processes, and keeps them to their share of the time."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal

from benchmarks.gpu import ROOT
from benchmarks.gpu.events import Case, EventLog
from benchmarks.gpu.steps import Settings, Step

State = Literal["not reached", "running", "passed", "failed", "timed out", "cut off", "skipped"]

LEEWAY = 1.5  # a stage counts this much more than the less valuable ones after it
GRACE_SECONDS = 2  # for a step that is stopped to print where it was
_UPDATE_SECONDS = 2


class StepRun:
    def __init__(self, step: Step, settings: Settings) -> None:
        self.step, self._settings = step, settings
        self.state: State = "not reached"
        self.note = ""
        self.started = self.ended = 0.0  # by time.time(), as a case's start is
        self._log = settings.folder / f"{step.name}.log"
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_fine(self) -> bool:
        return self.state in ("passed", "skipped") or (self.state == "cut off" and self.step.may_be_cut_off)

    @property
    def seconds(self) -> float:
        return (time.time() if self.state == "running" else self.ended) - self.started

    def cases(self) -> list[Case]:
        return EventLog(self._settings.events(self.step.name)).cases()

    def output(self) -> str:
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    def start(self, is_alone: bool) -> None:
        self.started = time.time()
        if obstacle := self.step.obstacle():
            return self._end("skipped", obstacle)
        # Idle OpenMP threads would spin on the cores that the other processes need.
        is_timed = is_alone and not self._settings.is_simulated and self.step.name != "tests"
        threads = {} if is_timed else {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}
        try:
            with self._log.open("wb") as log:
                self._process = subprocess.Popen(
                    self.step.arguments(self._settings),
                    cwd=ROOT,
                    env=self._settings.environment() | threads,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            self.state = "running"
        except OSError as error:
            self._end("failed", f"it cannot be started: {error}")

    def poll(self) -> None:
        if self.state == "running" and self._process and (status := self._process.poll()) is not None:
            _signal(self.processes(), signal.SIGKILL)  # what it has left behind
            killer = f"it was killed: {signal.strsignal(-status)}" if status < 0 else ""
            self._end("failed" if status else "passed", killer or (f"exit status {status}" if status > 1 else ""))

    def processes(self) -> list[int]:
        """As os.kill takes them: its process group, and its descendants, which may have groups of their own."""
        import psutil  # it may come from a wheel

        assert self._process
        with suppress(psutil.Error):
            return [-self._process.pid, *(each.pid for each in psutil.Process(self._process.pid).children(True))]
        return [-self._process.pid]

    def mark_stopped(self, is_late: bool) -> None:
        if any(case.outcome == "failed" for case in self.cases()):
            self._end("failed", "it was also stopped early")
        else:
            self._end("timed out" if is_late and not self.step.may_be_cut_off else "cut off", "")

    def _end(self, state: State, note: str) -> None:
        self.state, self.note, self.ended = state, note, time.time()
        with suppress(OSError):  # the terminal may be gone
            print(f"{self.step.name}: {state} after {self.seconds:.0f} s{f' ({note})' * bool(note)}", flush=True)


def time_limit(seconds_left: float, estimates: Sequence[int]) -> float:
    """For the first of the stages that are left. One without an estimate is needed by all others, and may take all."""
    own, later = LEEWAY * estimates[0], sum(estimates[1:])
    return seconds_left * own / (own + later) if own else seconds_left


def run_stages(stages: Sequence[Sequence[StepRun]], deadline: float, on_progress: Callable[[], None]) -> None:
    """Ends by `deadline`, which is a time.monotonic()."""
    estimates = [max(run.step.seconds for run in stage) for stage in stages]
    for index, stage in enumerate(stages):
        seconds = time_limit(deadline - time.monotonic(), estimates[index:]) - GRACE_SECONDS
        if seconds > 0:
            print(f"Running {', '.join(run.step.name for run in stage)}, for at most {seconds:.0f} s", flush=True)
            _run_stage(stage, time.monotonic() + seconds, on_progress)
        if any(run.step.is_required and not run.is_fine for run in stage):
            return


def _run_stage(runs: Sequence[StepRun], deadline: float, on_progress: Callable[[], None]) -> None:
    try:
        for run in runs:
            run.start(is_alone=len(runs) == 1)
        next_update = 0.0
        while any(run.state == "running" for run in runs) and time.monotonic() < deadline:
            if any(run.step.is_required and run.state == "failed" for run in runs):
                break
            if time.monotonic() > next_update:
                on_progress()
                next_update = time.monotonic() + _UPDATE_SECONDS
            time.sleep(0.1)
            for run in runs:
                run.poll()
    finally:
        _stop([run for run in runs if run.state == "running"], is_late=time.monotonic() >= deadline)


def _stop(runs: Sequence[StepRun], is_late: bool) -> None:
    """Does not wait for them to end, which a process that is stuck in the driver never does."""
    processes = [process for run in runs for process in run.processes()]
    try:
        if processes:
            _signal(processes, signal.SIGTERM)
            time.sleep(GRACE_SECONDS)
    finally:
        _signal(processes, signal.SIGKILL)
        for run in runs:
            run.mark_stopped(is_late)


def _signal(processes: Sequence[int], number: int) -> None:
    for process in processes:
        with suppress(ProcessLookupError):
            os.kill(process, number)
