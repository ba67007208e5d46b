"""`ktransformers COMMAND`."""

import io
import os
import re
import sys
import warnings
from collections.abc import Sequence

import typer

from ktransformers.cli import terminal
from ktransformers.cli.bench import bench
from ktransformers.cli.chat import chat
from ktransformers.cli.convert import convert
from ktransformers.cli.doctor import doctor
from ktransformers.cli.plan import plan
from ktransformers.cli.profile import profile
from ktransformers.cli.serve import serve
from ktransformers.errors import KTransformersError

_SWITCH = re.compile(r"--(force[-_]think|use[-_]cuda[-_]graph)(?:=(\w+))?")
_TRUTH = {"true": "--", "1": "--", "false": "--no-", "0": "--no-"}

app = typer.Typer(
    help="Run huge mixture-of-experts models on one workstation. Options take dashes or underscores.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={
        "token_normalize_func": lambda name: name.replace("_", "-"),
        "help_option_names": ["-h", "--help"],
    },
)
app.command()(chat)
app.command()(serve)
app.command()(plan)
app.command()(bench)
app.command()(profile)
app.command()(convert)
app.command()(doctor)


def main(arguments: Sequence[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # the locale may lack a character
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *args, **kwargs: terminal.note(f"warning: {message}")
        try:
            app(_fold_switches(sys.argv[1:] if arguments is None else arguments), prog_name="ktransformers")
        except KTransformersError as error:
            terminal.note(f"error: {error}")
            sys.exit(1)


def _fold_switches(arguments: Sequence[str]) -> list[str]:
    """KTransformers' users write `--force_think True` and `--use_cuda_graph=False`."""
    folded, rest = [], list(arguments)
    while rest:
        argument = rest.pop(0)
        if switch := _SWITCH.fullmatch(argument):
            value = switch[2] or (rest.pop(0) if rest and rest[0].lower() in _TRUTH else "true")
            argument = _TRUTH[value.lower()] + switch[1] if value.lower() in _TRUTH else argument
        folded.append(argument)
    return folded
