"""`ktransformers chat`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ktransformers.cli import arguments, files, terminal
from ktransformers.cli.arguments import GenerationFlags, with_generation_flags, with_options
from ktransformers.errors import KTransformersError
from ktransformers.text import decode_text

if TYPE_CHECKING:
    from ktransformers.optimize.options import Options

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

_MAX_NEW_TOKENS = 4096


@with_options
@with_generation_flags
def chat(
    model: Annotated[str | None, typer.Argument(help=f"{arguments.MODEL_HELP} By default, {DEFAULT_MODEL}.")] = None,
    model_path: Annotated[str | None, typer.Option(metavar="MODEL", help="The same as MODEL.")] = None,
    gguf_path: arguments.Weights = None,
    rules: arguments.Rules = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Answer this on stdout and exit.")] = None,
    prompt_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take the first message from a file.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    chunk_size: arguments.ChunkSize = None,
    *,
    generation: GenerationFlags,
    options: "Options",
) -> None:
    """Chat with a model. With --prompt, or a message piped in, print one answer."""
    if model and model_path and model != model_path:
        raise KTransformersError("MODEL and --model_path name different models. Give one.")
    is_interactive = prompt is None and sys.stdin is not None and sys.stdin.isatty()
    message = _first_message(prompt, prompt_file, is_interactive)
    system = system and decode_text(system.encode(errors="surrogateescape"), "--system")

    from ktransformers.chat.conversation import Conversation
    from ktransformers.chat.messages import Message
    from ktransformers.cli.chat_session import answer, converse
    from ktransformers.cli.loading import TEMPLATE_ADVICE, PlannedModel
    from ktransformers.engine.limits import check_request

    name = model or model_path or gguf_path or DEFAULT_MODEL
    generation = replace(generation, max_new_tokens=generation.max_new_tokens or _MAX_NEW_TOKENS)
    planned = PlannedModel(name, gguf_path, rules, options, generation)
    # Check these now, so that they do not fail after minutes of loading.
    check_request(planned.empty_model, options.max_context, None, planned.plan)
    if not planned.tokenizer.chat_template:
        raise KTransformersError(f"{planned.source} has no chat template. {TEMPLATE_ADVICE}")
    planned.check_chat([*([Message("system", system)] if system else []), Message("user", message or "Hello")])
    loaded, defaults = planned.load()
    conversation = Conversation(
        loaded, planned.tokenizer, defaults, system=system, max_context=options.max_context, chunk_size=chunk_size
    )
    terminal.note(defaults.describe())
    if is_interactive:
        converse(conversation, name, message)
    elif message and not answer(conversation, message):
        raise typer.Exit(130)


def _first_message(prompt: str | None, file: Path | None, is_interactive: bool) -> str | None:
    if prompt is not None and file is not None:
        raise KTransformersError("give --prompt or --prompt_file, not both.")
    if prompt is not None:
        message, origin = decode_text(prompt.encode(errors="surrogateescape"), "--prompt"), "--prompt"
    elif file is not None:
        message, origin = files.read_text(file), str(file)
    elif is_interactive:
        return None
    else:
        origin = "standard input"
        message = decode_text(sys.stdin.buffer.read() if sys.stdin else b"", origin)
    return files.check_text(message, origin).rstrip().lstrip("\n")
