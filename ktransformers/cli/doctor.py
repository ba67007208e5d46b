"""`ktransformers doctor`."""

import json
import sys
import textwrap
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ktransformers.cli import terminal
from ktransformers.errors import format_bytes

if TYPE_CHECKING:
    from ktransformers.diagnostics.doctor import CheckResult

_INDENT = 11


def doctor(as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False) -> None:
    """Describe the machine and the installation, and check each kernel on it. Exits with 1 if a check fails."""
    from ktransformers.diagnostics.doctor import SystemReport

    results = []
    with redirect_stdout(sys.stderr if as_json else sys.stdout):  # compilers print
        report = SystemReport()
        if not as_json:
            _print_facts(report.facts)
        for group in report.run_checks():
            results += group
            if not as_json:
                _print_results(group)
        if not as_json:
            for gpu in report.facts["gpus"]:
                _print_rates(gpu)
    is_ok = not any(result.error for result in results)
    if as_json:
        print(json.dumps(report.facts | {"checks": list(map(asdict, results)), "ok": is_ok}, indent=2))
    raise typer.Exit(0 if is_ok else 1)


def _print_facts(facts: dict[str, Any]) -> None:
    if cpu := facts["cpu"]:
        _print("CPU", f"{cpu['model'] or 'unknown'} ({cpu['architecture']})")
        _print("Features", " ".join(cpu["features"]) or "unknown")
        _print("Cores", f"{cpu['usable_cores']} usable, on {cpu['usable_cpus']} logical CPUs")
        _print("NUMA", "; ".join(_node(**node) for node in cpu["numa_nodes"]) or "unknown")
    if facts["memory"]:
        _print("Memory", _memory(**facts["memory"]))
    built, supported = (", ".join(facts["kernels"][name]) or "none" for name in ("built", "supported"))
    _print("Kernels", f"{facts['kernels']['selected'] or 'none'} (built: {built}; this CPU runs: {supported})")
    for gpu in facts["gpus"]:
        text = f"{gpu['device']}, {gpu['name']}, capability {gpu['capability']}, {_memory(**gpu['memory'])}"
        _print("GPU", f"{text}. Our kernels cannot run on it: {gpu['obstacle']}" if gpu["obstacle"] else text)
    if not facts["gpus"]:
        _print("GPU", "none")
    for note in facts["notes"]:
        _print("Note", note)
    _print("Versions", ", ".join(f"{name} {version or 'none'}" for name, version in facts["versions"].items()))
    terminal.write("\n")


def _print_results(group: list["CheckResult"]) -> None:
    failures = [result for result in group if result.error]
    _print(group[0].group, f"{len(group) - len(failures)} of {len(group)} checks passed")
    for result in failures:
        terminal.write(f"{'':{_INDENT}}FAILED {result.name}: {result.error}\n")


def _print_rates(gpu: dict[str, Any]) -> None:
    if handoff := gpu["handoff"]:
        times = ", ".join(
            f"{way} {seconds * 1e6:.0f} microseconds" for way, seconds in handoff["seconds_per_layer"].items()
        )
        _print("Hand-off", f"{gpu['device']} would use {handoff['fastest']} (for each layer: {times})")
    if rate := gpu["link_bytes_per_second"]:
        _print("Link", f"{format_bytes(rate)}/s from pinned RAM to {gpu['device']}")


def _node(node: int, cpus: str, available: int | None, share: float | None) -> str:
    memory = "" if available is None else f" and {format_bytes(available)} available"
    role = "" if share is None else f", and holds {share:.0%} of the weights" if share else ", and holds no weights"
    return f"node {node} has CPUs {cpus or 'none'}{memory}{role}"


def _memory(total: int, available: int | None) -> str:
    return format_bytes(total) if available is None else f"{format_bytes(available)} of {format_bytes(total)} available"


def _print(title: str, text: str) -> None:
    first = f"{title}:".ljust(_INDENT)
    terminal.write(textwrap.fill(text, 120, initial_indent=first, subsequent_indent=" " * _INDENT) + "\n")
