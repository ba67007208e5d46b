"""The process of a step other than pytest. It runs one function's cases, and goes on after one that fails."""

import argparse
import faulthandler
import importlib
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path

from benchmarks.gpu.context import Cases, Context, Skip
from benchmarks.gpu.events import EventLog, Figures
from ktransformers.errors import KTransformersWarning


def run_case(name: str, case: Callable[[], Figures | None], log: EventLog) -> bool:
    """False if it fails. A warning goes beside the figures, since it may mean that they are a fallback's."""
    log.start(name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", KTransformersWarning)
        try:
            outcome, findings = "passed", {"figures": case() or {}}
        except Skip as reason:
            outcome, findings = "skipped", {"detail": str(reason)}
        except SystemExit as message:
            outcome, findings = "failed", {"detail": str(message)}
        except Exception:
            outcome, findings = "failed", {"detail": traceback.format_exc()}
    ours = {str(each.message) for each in caught if issubclass(each.category, KTransformersWarning)}
    log.finish(name, outcome, warnings=sorted(ours), **findings)
    return outcome != "failed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("function", help="MODULE:NAME, in this package")
    parser.add_argument("events", type=Path, help="the event log, in the run's temporary folder")
    parser.add_argument("--simulate", action="store_true")
    parser.add_argument("--warm-up", action="store_true")
    arguments = parser.parse_args()
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)

    context = Context(arguments.events.parent, arguments.simulate, arguments.warm_up)
    module, function = arguments.function.split(":")
    if module != "machine":  # which must work before the extension is built
        context.install_simulation()
    cases: Cases = getattr(importlib.import_module(f"{__package__}.{module}"), function)(context)
    log = EventLog(arguments.events)
    log.plan(cases)
    outcomes = [run_case(name, case, log) for name, case in cases.items()]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
