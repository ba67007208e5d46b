"""The arguments and flags that several commands share."""

import inspect
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from ktransformers.errors import KTransformersError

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


Revision = Annotated[
    str | None, typer.Option(metavar="NAME", help="For a model on the hub: a branch, a tag or a commit.")
]


def _flags(
    *,
    threads: Annotated[
        int | None,
        typer.Option("--threads", "--cpu-infer", metavar="N", help="CPU threads. By default, one a physical core."),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option("--device", metavar="DEVICE", help="For what no rule places. 'cpu' overrides the rules too."),
    ] = None,
    quantize: Annotated[
        str | None, typer.Option(metavar="q8_0|q4_0", help="Round float weights while loading.")
    ] = None,
    expert_weights: Annotated[
        str | None, typer.Option(metavar="PATH", help="Take the routed experts from this source.")
    ] = None,
    fuse: Annotated[bool, typer.Option(help="Run whole decoder layers as one unit, where that can be done.")] = True,
    bf16_products: Annotated[
        bool, typer.Option(help="Let AMX and AVX-512 round to bf16 where that should be faster. This is lossy.")
    ] = False,
    numa_nodes: Annotated[
        str | None,
        typer.Option(metavar="0,1", help="The NUMA nodes to run on, or ranges such as 0-3. By default, all allowed."),
    ] = None,
    max_context: Annotated[
        int | None, typer.Option(metavar="N", help="The tokens of a prompt and its answer. A GPU keeps room for them.")
    ] = None,
    attention_backend: Annotated[
        str, typer.Option(metavar="NAME", help="GPU: flashinfer, triton or torch, or auto for the first that works.")
    ] = "auto",
    use_cuda_graph: Annotated[bool, typer.Option(help="GPU: replay each decode step as a CUDA graph.")] = True,
    gpu_experts: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="GPU: the experts of each layer to keep there. By default all that fit, unless a rule names an op.",
        ),
    ] = None,
    expert_profile: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="GPU: keep there the experts that `ktransformers profile` saw used most."),
    ] = None,
    refresh_gpu_experts: Annotated[
        bool, typer.Option(help="GPU: after each streamed prompt, keep there the experts that it used most.")
    ] = False,
    gpu_prefill_threshold: Annotated[
        int, typer.Option(metavar="N", help="GPU: stream the experts to it from so many tokens on. 0 for never.")
    ] = 1024,
    deferred_experts: Annotated[
        int,
        typer.Option(metavar="N", help="GPU: add so many of each decoded token's experts a layer late. This is lossy."),
    ] = 0,
    revision: Revision = None,
) -> None:
    """Not derived from `Options`, whose module imports torch. That checks the values; a test keeps the two in step."""


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the flags in place of the command's keyword `options`, which then gets them as an `Options`.

    Making that imports torch. A command that has something to do first takes the keyword `make_options` instead.
    """
    flags, own = inspect.signature(_flags).parameters, inspect.signature(command).parameters

    @wraps(command)
    def run(**arguments: Any) -> None:
        values = {name: arguments.pop(name) for name in flags}

        def make_options() -> object:
            from ktransformers.optimize.options import Options

            return Options(**values)

        command(**arguments, **({"options": make_options()} if "options" in own else {"make_options": make_options}))

    return showing(run, {**own, **flags}, hidden=("options", "make_options"))


def showing(
    command: Callable[..., None], parameters: Mapping[str, inspect.Parameter], hidden: Collection[str]
) -> Callable[..., None]:
    """Gives the command the signature that typer makes its flags from."""
    shown = {name: each for name, each in parameters.items() if name not in hidden}
    command.__signature__ = inspect.Signature(list(shown.values()))  # type: ignore[attr-defined]
    command.__annotations__ = {name: parameter.annotation for name, parameter in shown.items()}
    return command


@dataclass(frozen=True, kw_only=True)
class GenerationFlags:
    """None leaves a setting to the model."""

    temperature: Annotated[
        float | None, typer.Option(min=0, metavar="T", help="0 is greedy. By default, the model's own.")
    ] = None
    top_p: Annotated[
        float | None, typer.Option(min=0, max=1, metavar="P", help="Draw from the likeliest tokens that add up to P.")
    ] = None
    top_k: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Draw from the N likeliest tokens. 0 is off.")
    ] = None
    min_p: Annotated[
        float | None, typer.Option(min=0, max=1, metavar="P", help="Drop tokens under P times the likeliest one.")
    ] = None
    repetition_penalty: Annotated[
        float | None, typer.Option(metavar="X", help="Above 1, tokens that have occurred become less likely.")
    ] = None
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The longest answer. In `chat`, 4096 by default.")
    ] = None
    force_think: Annotated[bool, typer.Option(help="Start each answer with reasoning, as in <think>.")] = False
    chat_template: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A Jinja chat template, in place of the model's.")
    ] = None
    chat_template_kwargs: Annotated[
        str | None, typer.Option(metavar="JSON", help="""Variables for it, as in '{"enable_thinking": false}'.""")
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


def with_generation_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the flags in place of the command's keyword `generation`."""
    flags = inspect.signature(GenerationFlags).parameters

    @wraps(command)
    def run(**arguments: Any) -> None:
        generation = GenerationFlags(**{name: arguments.pop(name) for name in flags})
        command(**arguments, generation=generation)

    return showing(run, {**inspect.signature(command).parameters, **flags}, hidden=("generation",))
