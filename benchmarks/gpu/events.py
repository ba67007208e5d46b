"""What a step has found so far. Its processes append lines of JSON to a file, so killing it loses nothing."""

import json
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Outcome = Literal["not reached", "unfinished", "passed", "failed", "skipped"]
Figures = dict[str, float | str]


@dataclass
class Case:
    """A test, or one measurement of a benchmark."""

    name: str
    outcome: Outcome = "not reached"
    started: float = 0  # by time.time()
    detail: str = ""  # a traceback, or the reason for a skip
    figures: Figures = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class EventLog:
    def __init__(self, path: Path) -> None:
        self._path = path

    def plan(self, names: Iterable[str]) -> None:
        self._append([{"name": name} for name in names])

    def start(self, name: str) -> None:
        self._append([{"name": name, "outcome": "unfinished", "started": time.time()}])

    def finish(self, name: str, outcome: Outcome, **findings: object) -> None:
        self._append([{"name": name, "outcome": outcome, **findings}])

    def cases(self) -> list[Case]:
        fields: dict[str, dict] = {}
        text = self._path.read_text() if self._path.exists() else ""
        for line in text.split("\n"):
            try:
                events = json.loads(line)
            except json.JSONDecodeError:  # it is still being written, or its writer was killed
                continue
            for event in events:
                fields.setdefault(event["name"], {}).update(event)
        return [Case(**each) for each in fields.values()]

    def _append(self, events: list[dict]) -> None:
        with self._path.open("ab", buffering=0) as file:  # in one write, which other processes' cannot split
            file.write(b"\n" + json.dumps(events).encode())
