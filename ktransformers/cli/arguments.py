"""The arguments that several commands share."""

from typing import Annotated

import typer

MODEL_HELP = "A GGUF file, a Hugging Face folder, a hub id, or hub/id:TAG for one GGUF set (as in :Q4_K_M)."

Weights = Annotated[
    str | None,
    typer.Option("--gguf-path", metavar="PATH", help="Take the weights from here, and only the rest from MODEL."),
]
Rules = Annotated[
    str | None,
    typer.Option("--rules", "--optimize-config-path", metavar="FILE", help="A rule file, or a shipped one's name."),
]
ChunkSize = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Tokens read in one pass. By default 8192 on a GPU, and fewer on the CPU."),
]
