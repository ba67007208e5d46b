"""`ktransformers chat`: reading messages, streaming replies, and Ctrl-C."""

import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ktransformers.cli import arguments, terminal
from ktransformers.errors import FatalGpuError, KTransformersError
from ktransformers.text import decode_text, non_empty, read_text

if TYPE_CHECKING:
    from prompt_toolkit import PromptSession

    from ktransformers.chat.conversation import ChatTurn, Conversation

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

_MAX_NEW_TOKENS = 4096
_QUOTES = '"""'
_HELP = f"""Enter sends. Alt-Enter adds a line, and so does Enter between {_QUOTES} and {_QUOTES}.
Ctrl-C stops a response. /clear forgets the conversation. /exit or Ctrl-D leaves."""


def chat(
    model: Annotated[str | None, typer.Argument(help=f"{arguments.MODEL_HELP} By default, {DEFAULT_MODEL}.")] = None,
    model_path: Annotated[str | None, typer.Option(metavar="MODEL", help="The same as MODEL.")] = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Answer this on stdout and exit.")] = None,
    prompt_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take the first message from a file.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    chunk_size: arguments.ChunkSize = None,
    *,
    generation: arguments.GenerationFlags,
    flags: arguments.LoadFlags,
) -> None:
    """Chat with a model. With --prompt, or a message piped in, print one response."""
    if model and model_path and model != model_path:
        raise KTransformersError("MODEL and --model_path name different models. Give one.")
    is_interactive = prompt is None and sys.stdin is not None and sys.stdin.isatty()
    message = _first_message(prompt, prompt_file, is_interactive)
    system = system and _decoded(system, "--system")

    from ktransformers.chat.conversation import Conversation
    from ktransformers.chat.messages import Message
    from ktransformers.cli.loading import TEMPLATE_ADVICE, PlannedModel

    name = model or model_path or flags.gguf_path or DEFAULT_MODEL
    generation = replace(generation, max_new_tokens=generation.max_new_tokens or _MAX_NEW_TOKENS)
    planned = PlannedModel(name, flags, generation)
    if not planned.tokenizer.chat_template:
        raise KTransformersError(f"{planned.source} has no chat template. {TEMPLATE_ADVICE}")
    planned.check_chat([*([Message("system", system)] if system else []), Message("user", message or "Hello")])
    loaded, defaults = planned.load()
    conversation = Conversation(
        loaded, planned.tokenizer, defaults, system=system, max_context=flags.max_context, chunk_size=chunk_size
    )
    terminal.note(defaults.describe())
    terminal.note(planned.speculation)
    if is_interactive:
        terminal.note(f"{name}\n{_HELP}")
        _converse(conversation, message)
    elif message and not _respond(conversation, message):
        raise typer.Exit(130)


def _first_message(prompt: str | None, file: Path | None, is_interactive: bool) -> str | None:
    if prompt is not None and file is not None:
        raise KTransformersError("give --prompt or --prompt_file, not both.")
    if prompt is not None:
        message = non_empty(_decoded(prompt, "--prompt"), "--prompt")
    elif file is not None:
        message = read_text(file)
    elif is_interactive:
        return None
    else:
        piped = sys.stdin.buffer.read() if sys.stdin else b""
        message = non_empty(decode_text(piped, "standard input"), "standard input")
    return message.rstrip().lstrip("\n")


def _decoded(typed: str, origin: str) -> str:
    """Checks an argument or a typed line, where a byte that is not UTF-8 comes as a surrogate."""
    return decode_text(typed.encode(errors="surrogateescape"), origin)


def _converse(conversation: "Conversation", message: str | None) -> None:
    session = _prompt_session()
    while True:
        try:
            if message:
                _respond(conversation, message)
            message = _read_message(session, conversation)
        except FatalGpuError:
            raise
        except KTransformersError as error:
            terminal.note(f"error: {error}")
            message = None
        except KeyboardInterrupt:
            message = None
        except EOFError:
            return


def _respond(conversation: "Conversation", message: str) -> bool:
    """Prints the reply and its speed. Returns False if the user stopped it."""

    def interrupt(*_: object) -> None:
        """In decode, Ctrl-C ends the reply and keeps its KV cache. In prefill, which may take minutes, it raises."""
        if not conversation.stop():
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        turn = conversation.reply(message, terminal.write)
    except KeyboardInterrupt:
        terminal.note("\n[stopped; the message was dropped]")
        return False
    finally:
        signal.signal(signal.SIGINT, previous)
    terminal.write("\n")
    terminal.note(_summary(turn, conversation.defaults.max_tokens))
    return turn.result.finish_reason != "cancelled"


def _read_message(session: "PromptSession[str]", conversation: "Conversation") -> str | None:
    """Returns None if the line was a command."""
    print()
    text = _decoded(session.prompt(">>> "), "the message").strip()
    if text.lower() in ("/exit", "/quit", "/bye"):
        raise EOFError
    if text.lower() == "/clear":
        conversation.clear()
        terminal.note("[cleared]")
        return None
    if text.lower() in ("/help", "/?"):
        terminal.note(_HELP)
        return None
    if text.startswith(_QUOTES) and text.endswith(_QUOTES):
        return text[len(_QUOTES) : -len(_QUOTES)].strip("\n")
    return text


def _prompt_session() -> "PromptSession[str]":
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

    keys = KeyBindings()

    @keys.add("enter")
    def send_unless_quoted(event: KeyPressEvent) -> None:
        text = event.current_buffer.text.strip()
        if text.startswith(_QUOTES) and text.count(_QUOTES) % 2:
            event.current_buffer.newline(copy_margin=False)
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def add_line(event: KeyPressEvent) -> None:
        event.current_buffer.newline(copy_margin=False)

    return PromptSession(multiline=True, key_bindings=keys, prompt_continuation="... ")


def _summary(turn: "ChatTurn", max_new_tokens: int | None) -> str:
    result = turn.result
    prompt = f"prompt: {turn.prompt_tokens} tokens, {turn.prompt_tokens / turn.prefill_seconds:.1f} tokens/s"
    if result.cached_tokens:
        prompt += f", {result.cached_tokens} more cached"
    parts = [prompt, f"output: {result.output_tokens} tokens"]
    if turn.decode_seconds:
        parts[1] += f", {(result.output_tokens - 1) / turn.decode_seconds:.1f} tokens/s"
    if result.draft_counts.drafts:
        parts.append(str(result.draft_counts))
    if result.finish_reason == "cancelled":
        parts.append("stopped")
    elif result.finish_reason == "length":
        parts.append("cut off by --max_new_tokens" if result.output_tokens == max_new_tokens else "the context is full")
    return f"[{' | '.join(parts)}]"
