"""Runs doctor, the GPU tests and the benchmarks within a time limit, and writes one report.

Nothing is installed or downloaded. Arguments after `--` go to pytest.
"""

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu import packages
from benchmarks.gpu.report import Report
from benchmarks.gpu.runner import StepRun, run_stages
from benchmarks.gpu.steps import STEPS, Settings, choose_stages

CLEAN_UP_SECONDS = 15  # for deleting the model files


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description=__doc__,
        epilog="steps:\n" + "\n".join(f"  {name:18}{step.about}" for name, step in STEPS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("steps", nargs="*", metavar="STEP", help="run only these, after machine and build")
    parser.add_argument("--minutes", type=float, default=9, help="the limit for the whole run (default: 9)")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"), help="default: gpu-report.md")
    parser.add_argument("--simulate", action="store_true", help="rehearse on a simulated GPU, at tiny sizes")
    end = words.index("--") if "--" in words else len(words)
    arguments = parser.parse_intermixed_args(words[:end], argparse.Namespace(for_pytest=words[end + 1 :]))
    if unknown := [name for name in arguments.steps if name not in STEPS]:
        parser.error(f"there is no step {unknown[0]!r}. The steps are {', '.join(STEPS)}.")
    if not arguments.minutes >= 1:
        parser.error("--minutes must be at least 1.")
    try:
        arguments.output.write_text("")
    except OSError as error:
        parser.error(f"cannot write {arguments.output}: {error.strerror}.")
    return arguments


def main() -> int:
    arguments = parse(sys.argv[1:])
    deadline = time.monotonic() + 60 * arguments.minutes - CLEAN_UP_SECONDS
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)

    with tempfile.TemporaryDirectory(prefix="ktransformers-gpu-", ignore_cleanup_errors=True) as name:
        settings = Settings(Path(name), arguments.simulate, arguments.for_pytest)
        notes = packages.unpack_wheels(packages.WHEELS, settings.site)
        sys.path.append(str(settings.site))
        stages = [[StepRun(step, settings) for step in stage] for stage in choose_stages(arguments.steps, settings)]
        report = Report(arguments.output, [run for stage in stages for run in stage], settings, notes)
        if missing := packages.missing(packages.REQUIRED):
            notes.append(f"Nothing can run without {', '.join(missing)}. {packages.ADVICE}")
        elif absent := packages.missing(packages.OPTIONAL):
            notes.append(f"Tests that need {', '.join(absent)} are skipped. {packages.ADVICE}")
        print(*notes, sep="\n", end="\n" if notes else "", flush=True)
        try:
            if not missing:
                run_stages(stages, deadline, report.write)
        except KeyboardInterrupt:
            notes.append("The run was interrupted.")
        finally:
            report.write()
        if not missing:
            print(report.for_terminal())
        print(f"The report is in {arguments.output}.")
        return 0 if report.has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
