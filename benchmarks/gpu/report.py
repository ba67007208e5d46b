"""The report, in Markdown, with nothing in it that names the user or holds a secret."""

import getpass
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu import ROOT
from benchmarks.gpu.events import Case
from benchmarks.gpu.runner import StepRun
from benchmarks.gpu.steps import Settings
from benchmarks.gpu.targets import TARGETS

_SIMULATED = "**The GPU is simulated and the sizes are tiny, so every figure here is meaningless.**"
_SECRET_VARIABLE = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|KEY", re.IGNORECASE)
_SECRET_TEXT = re.compile(r"\b(hf_|ghp_|github_pat_|sk-)[\w-]{20,}|(?<=://)[^/\s@]+(?=@)|(?<=Bearer )\S+")
_SHORTEST_SECRET = 6  # shorter values are switches, such as TOKENIZERS_PARALLELISM=false
_EXCERPT = 6000  # characters from each end of a traceback or of a step's output


class Report:
    def __init__(self, path: Path, runs: Sequence[StepRun], settings: Settings, notes: list[str]) -> None:
        self._path, self._runs, self._settings, self._notes = path, runs, settings, notes
        self._cases: dict[StepRun, list[Case]] = {}

    @property
    def has_passed(self) -> bool:
        """A missed target is no failure, since it depends on the machine."""
        return all(run.is_fine for run in self._runs)

    def write(self) -> None:
        self._cases = {run: run.cases() for run in self._runs}
        sections = {
            "Machine": self._machine(),
            "Steps": self._steps(),
            "Targets": self._targets(),
            "Failures": self._failures(),
            "Figures": self._figures(),
            "Skipped": self._skipped(),
            "Not reached": self._unreached(),
        }
        with suppress(OSError):  # a full disk may have room again at the next update
            self._path.write_text(self._render(["# ktransformers on a GPU", *self._notes], sections), "utf-8")

    def for_terminal(self) -> str:
        """What was last written, without the long lists, and with the summary at the end."""
        return self._render([], {"Failures": self._failures(), "Targets": self._targets(), "Steps": self._steps()})

    def _render(self, heading: list[str], sections: dict[str, Iterable[str]]) -> str:
        parts = [*heading, *[_SIMULATED] * self._settings.is_simulated]
        for title, paragraphs in sections.items():
            if body := list(paragraphs):
                parts += [f"## {title}", *body]
        return redact("\n\n".join(parts) + "\n", self._settings.folder)

    def _machine(self) -> Iterator[str]:
        for run, cases in self._cases.items():
            if run.step.name == "machine" and cases:
                yield "\n".join(f"- {name}: {value}" for case in cases for name, value in case.figures.items())
            if run.step.name == "doctor" and (output := run.output()):
                yield _block(output)

    def _steps(self) -> Iterator[str]:
        def row(run: StepRun) -> list[str]:
            counts = Counter(case.outcome for case in self._cases[run])
            summary = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
            return [run.step.name, run.state, f"{run.seconds:.0f}", "; ".join(filter(None, [summary, run.note]))]

        yield _table(["Step", "Outcome", "Seconds", "Cases"], map(row, self._runs))
        is_ready = all(run.is_fine for run in self._runs if run.step.is_required)
        unfinished = [run for run in self._runs if run.state in ("timed out", "cut off", "not reached")]
        if is_ready and (names := " ".join(run.step.name for run in unfinished if not run.step.prepares)):
            simulate = " --simulate" * self._settings.is_simulated
            yield f'To finish these with more time: `make gpu ARGS="{names} --minutes 30{simulate}"`'

    def _measured(self) -> Iterator[tuple[str, Case]]:
        for run, cases in self._cases.items():
            if not (run.step.prepares or run.step.name == "machine"):
                yield from ((f"{run.step.name}: {case.name}", case) for case in cases if case.figures or case.warnings)

    def _targets(self) -> Iterator[str]:
        rows = []
        for target in TARGETS:
            goal = [target.name, f"at {'most' if target.is_ceiling else 'least'} {target.bound}"]
            found = [
                (name, case.figures[target.name]) for name, case in self._measured() if target.name in case.figures
            ]
            for name, figure in found:
                verdict = "met" if target.is_met(float(figure)) else "**missed**"
                rows.append([*goal, _number(figure), "meaningless" if self._settings.is_simulated else verdict, name])
            if not found:
                rows.append([*goal, "", "not measured", ""])
        if any(self._measured()):
            yield _table(["Target", "Goal", "Figure", "Verdict", "Case"], rows)

    def _figures(self) -> Iterator[str]:
        lines = []
        for name, case in self._measured():
            lines.append(f"- {name}: " + "; ".join(f"{what} = {_number(each)}" for what, each in case.figures.items()))
            lines += [f"  - warning: {text}" for text in case.warnings]
        if lines:
            yield from [_SIMULATED] * self._settings.is_simulated
            yield "\n".join(lines)

    def _failures(self) -> Iterator[str]:
        for run, cases in self._cases.items():
            alike: defaultdict[str, list[Case]] = defaultdict(list)
            for case in cases:
                if case.outcome == "failed":
                    alike[_error_of(case.detail)].append(case)
            for first, *others in alike.values():
                yield from (f"### {run.step.name}: {first.name}", _block(first.detail))
                if others:
                    yield "The same error ended:\n" + _bullets(others)
            if run.state in ("failed", "timed out") and (output := run.output()):
                yield from (f"### {run.step.name}: its output", _block(output))

    def _skipped(self) -> Iterator[str]:
        for run, cases in self._cases.items():
            by_reason: defaultdict[str, list[Case]] = defaultdict(list)
            for case in cases:
                if case.outcome == "skipped" and not run.step.prepares:
                    by_reason[case.detail].append(case)
            yield from (f"{run.step.name}, because {reason}:\n{_bullets(each)}" for reason, each in by_reason.items())

    def _unreached(self) -> Iterator[str]:
        for run, cases in self._cases.items():
            end = run.started + run.seconds
            lines = [
                f"- `{case.name}`" + (f" was unfinished after {end - case.started:.0f} s" if case.started else "")
                for case in sorted(cases, key=lambda case: not case.started)
                if case.outcome in ("unfinished", "not reached")
            ]
            if lines:
                yield "\n".join([f"{run.step.name}:", *lines])


def redact(text: str, temporary: Path) -> str:
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "<secret>")
    places = {temporary: "<tmp>", ROOT: "<clone>", sys.prefix: "<env>", os.path.expanduser("~"): "~"}
    for place in sorted(places, key=lambda place: -len(str(place))):
        if len(Path(place).parts) > 1:
            text = re.sub(rf"(?<![\w/]){re.escape(str(place))}(?![\w-])", places[place], text)
    with suppress(KeyError, OSError):  # a container's user may have no name
        if (user := getpass.getuser()) != "root":
            text = re.sub(rf"(?<![^\W_]){re.escape(user)}(?![^\W_])", "<user>", text)
    return _SECRET_TEXT.sub("<secret>", text)


def _error_of(traceback: str) -> str:
    """pytest marks an exception's lines with an E."""
    return "\n".join(re.findall(r"^E .*", traceback, re.MULTILINE)) or traceback


def _block(text: str) -> str:
    """Cut between lines, so that no secret is left in part, where it would not be recognized."""
    if len(text) > 2 * _EXCERPT:
        head, tail = text[:_EXCERPT].rpartition("\n")[0], text[-_EXCERPT:].partition("\n")[2]
        text = f"{head}\n[...]\n{tail}"
    return f"````\n{text.rstrip()}\n````"


def _bullets(cases: Iterable[Case]) -> str:
    return "\n".join(f"- `{case.name}`" for case in cases)


def _table(titles: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [titles, ["---"] * len(titles), *rows])


def _number(figure: float | str) -> str:
    return figure if isinstance(figure, str) else f"{figure:,.0f}" if abs(figure) >= 1000 else f"{figure:.3g}"
