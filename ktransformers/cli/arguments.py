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
Threads = Annotated[
    int | None,
    typer.Option("--threads", "--cpu-infer", metavar="N", help="CPU threads. By default, one a physical core."),
]
Device = Annotated[
    str | None,
    typer.Option("--device", metavar="DEVICE", help="For what no rule places. 'cpu' overrides the rules too."),
]
Quantize = Annotated[
    str | None, typer.Option("--quantize", metavar="q8_0|q4_0", help="Round float weights while loading.")
]
ExpertWeights = Annotated[
    str | None, typer.Option("--expert-weights", metavar="PATH", help="Take the routed experts from this source.")
]
Fuse = Annotated[
    bool, typer.Option("--fuse/--no-fuse", help="Run whole decoder layers natively, where that can be done.")
]
