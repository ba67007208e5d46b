"""`ktransformers convert`."""

from typing import Annotated

import typer

from ktransformers.cli import terminal
from ktransformers.cli.arguments import REVISION_HELP
from ktransformers.errors import format_bytes


def convert(
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="A folder or hub id with BF16, F16, F32 or FP8 weights.")
    ],
    output: Annotated[str, typer.Argument(metavar="OUT", help="A new or empty folder.")],
    to: Annotated[str, typer.Option("--to", metavar="w4a16|w8a16", help="4-bit or 8-bit weights.")],
    group_size: Annotated[
        int | None,
        typer.Option(metavar="N", help="Columns that share a scale. By default 128, or else 64 or 32."),
    ] = None,
    experts_only: Annotated[bool, typer.Option("--experts-only", help="Quantize only the routed experts.")] = False,
    revision: Annotated[str | None, typer.Option(metavar="NAME", help=REVISION_HELP)] = None,
) -> None:
    """Quantize a model into a compressed-tensors checkpoint. Repeat an interrupted command to resume it."""
    from ktransformers.convert import conversion

    try:
        summary = conversion.convert(source, output, to, group_size, experts_only, revision)
    except KeyboardInterrupt:
        terminal.note("Interrupted. The same command resumes.")
        raise typer.Exit(130) from None
    terminal.write(
        f"Wrote {output}: {format_bytes(summary.output_bytes)} from {format_bytes(summary.source_bytes)}, with "
        f"{summary.quantized_matrices:,} matrices in {summary.scheme.bits} bits "
        f"and groups of {summary.scheme.group_size}.\n"
    )
