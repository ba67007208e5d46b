"""The arguments and flags that several commands share."""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from ktransformers.errors import KTransformersError

MODEL_HELP = "A GGUF file, a Hugging Face folder, a hub id, or hub/id:TAG for one GGUF set (as in :Q4_K_M)."

_Command = Callable[..., None]
Weights = Annotated[
    str | None,
    typer.Option("--gguf-path", metavar="PATH", help="Load the weights from here, and only the rest from MODEL."),
]
Rules = Annotated[
    str | None,
    typer.Option("--rules", "--optimize-config-path", metavar="FILE", help="A rule file, or a built-in one's name."),
]
ChunkSize = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Tokens per prefill chunk. By default 8192 on a GPU, fewer on the CPU."),
]
Revision = Annotated[
    str | None, typer.Option(metavar="NAME", help="For a model on the hub: a branch, a tag or a commit.")
]


def _flags(
    *,
    threads: Annotated[
        int | None,
        typer.Option("--threads", "--cpu-infer", metavar="N", help="CPU threads. By default, one per physical core."),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(
            "--device", metavar="DEVICE", help="The device where no rule names one. 'cpu' overrides the rules."
        ),
    ] = None,
    quantize: Annotated[
        str | None, typer.Option(metavar="q8_0|q4_0", help="Quantize float weights while loading.")
    ] = None,
    expert_weights: Annotated[
        str | None, typer.Option(metavar="PATH", help="Load the routed experts from this checkpoint.")
    ] = None,
    fuse: Annotated[bool, typer.Option(help="Run decoder layers as native layers, where possible.")] = True,
    bf16_products: Annotated[
        bool, typer.Option(help="Multiply in bf16 with AMX or AVX-512 where that should be faster. This is lossy.")
    ] = False,
    numa_nodes: Annotated[
        str | None,
        typer.Option(metavar="0,1", help="The NUMA nodes to run on, or ranges such as 0-3. By default, all allowed."),
    ] = None,
    max_context: Annotated[
        int | None,
        typer.Option(metavar="N", help="The context length: prompt plus output. A GPU reserves KV cache for it."),
    ] = None,
    attention_backend: Annotated[
        str, typer.Option(metavar="NAME", help="GPU: flashinfer, triton or torch, or auto for the first that works.")
    ] = "auto",
    use_cuda_graph: Annotated[bool, typer.Option(help="GPU: replay each decode step as a CUDA graph.")] = True,
    gpu_experts: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="GPU: experts per layer to keep in VRAM. By default as many as fit, unless a rule names an op.",
        ),
    ] = None,
    expert_profile: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="GPU: choose the GPU experts by this file from `ktransformers profile`."),
    ] = None,
    refresh_gpu_experts: Annotated[
        bool, typer.Option(help="GPU: after each prefill on the GPU, keep its most used experts in VRAM.")
    ] = False,
    gpu_prefill_threshold: Annotated[
        int,
        typer.Option(
            metavar="N", help="GPU: stream the CPU experts to the GPU to prefill N or more tokens. 0 is never."
        ),
    ] = 1024,
    deferred_experts: Annotated[
        int,
        typer.Option(metavar="N", help="GPU: in decode, add the output of N experts one layer late. This is lossy."),
    ] = 0,
    revision: Revision = None,
) -> None:
    """Declares the flags of `Options`, whose own module imports torch. A test keeps the two in step."""


def with_options(command: _Command) -> _Command:
    """Adds the flags of `_flags` to a command, which receives them as an `Options` in its keyword `options`.

    Building that imports torch. A command that has something to do first takes the keyword `make_options` instead.
    """

    def build(**values: Any) -> object:
        from ktransformers.optimize.options import Options

        return Options(**values)

    if "options" in inspect.signature(command).parameters:
        return _with_flags(command, _flags, "options", build)
    return _with_flags(command, _flags, "make_options", lambda **values: partial(build, **values))


@dataclass(frozen=True, kw_only=True)
class GenerationFlags:
    """The flags that `chat` and `serve` share. None takes the model's default."""

    temperature: Annotated[
        float | None, typer.Option(min=0, metavar="T", help="0 is greedy. By default, the model's own.")
    ] = None
    top_p: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="P", help="Nucleus sampling: keep the top tokens up to probability P."),
    ] = None
    top_k: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Sample from the N most probable tokens. 0 is off.")
    ] = None
    min_p: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="P", help="Drop tokens less than P times as probable as the top one."),
    ] = None
    repetition_penalty: Annotated[
        float | None, typer.Option(metavar="X", help="Penalize tokens that have already occurred. 1 is off.")
    ] = None
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The most tokens to generate. In `chat`, 4096 by default.")
    ] = None
    force_think: Annotated[bool, typer.Option(help="Make the model reason, by starting its output with <think>.")] = (
        False
    )
    chat_template: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A Jinja chat template, in place of the model's.")
    ] = None
    chat_template_kwargs: Annotated[
        str | None, typer.Option(metavar="JSON", help="""Template variables, as in '{"enable_thinking": false}'.""")
    ] = None

    @property
    def sampling(self) -> dict[str, float]:
        """The fields of `SamplingParams` that are given."""
        names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @property
    def template_kwargs(self) -> dict[str, Any]:
        try:
            options = json.loads(self.chat_template_kwargs or "{}")
        except (ValueError, RecursionError):
            options = None
        if not isinstance(options, dict):
            raise KTransformersError(
                """--chat-template-kwargs must be a JSON object, as in '{"enable_thinking": false}', """
                f"not {self.chat_template_kwargs!r:.80}."
            )
        return options


def with_generation_flags(command: _Command) -> _Command:
    """Adds the fields of `GenerationFlags` as flags to a command, which receives them in its keyword `generation`."""
    return _with_flags(command, GenerationFlags, "generation", GenerationFlags)


def _with_flags(
    command: _Command, declaration: Callable[..., Any], keyword: str, build: Callable[..., Any]
) -> _Command:
    """Shows typer the parameters of `declaration` as flags. The command gets `build(**flags)` in its `keyword`."""
    flags = inspect.signature(declaration).parameters

    @wraps(command)
    def run(**arguments: Any) -> None:
        value = build(**{name: arguments.pop(name) for name in flags})
        command(**arguments, **{keyword: value})

    shown = {name: each for name, each in {**inspect.signature(command).parameters, **flags}.items() if name != keyword}
    run.__signature__ = inspect.Signature(list(shown.values()))  # type: ignore[attr-defined]
    run.__annotations__ = {name: parameter.annotation for name, parameter in shown.items()}
    return run
