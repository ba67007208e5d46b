"""The terminal side of `ktransformers chat`: reading messages, streaming replies, and Ctrl-C."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from ktransformers.chat.conversation import ChatTurn, Conversation
from ktransformers.cli import terminal
from ktransformers.errors import KTransformersError
from ktransformers.text import decode_text

_QUOTES = '"""'
_HELP = f"""Enter sends. Alt-Enter adds a line, and so does Enter between {_QUOTES} and {_QUOTES}.
Ctrl-C stops an answer. /clear forgets the conversation. /exit or Ctrl-D leaves."""


def converse(conversation: Conversation, name: str, first_message: str | None) -> None:
    terminal.note(f"{name}\n{_HELP}")
    session: PromptSession[str] = PromptSession(multiline=True, key_bindings=_keys(), prompt_continuation="... ")
    message = first_message
    while True:
        try:
            if message:
                answer(conversation, message)
            message = _read_message(session, conversation)
        except KTransformersError as error:
            terminal.note(f"error: {error}")
            message = None
        except KeyboardInterrupt:
            message = None
        except EOFError:
            return


def answer(conversation: Conversation, message: str) -> bool:
    """Prints the reply and its speed. Returns False if the user stopped it."""
    try:
        with _stopping_on_interrupt(conversation):
            turn = conversation.reply(message, terminal.write)
    except KeyboardInterrupt:
        terminal.note("\n[stopped; the message was dropped]")
        return False
    terminal.write("\n")
    terminal.note(_summary(turn, conversation.defaults.max_tokens))
    return turn.result.finish_reason != "cancelled"


def _read_message(session: PromptSession[str], conversation: Conversation) -> str | None:
    """Returns None if the line was a command."""
    print()
    typed = session.prompt(">>> ")  # a byte that is not UTF-8 comes as a surrogate
    text = decode_text(typed.encode(errors="surrogateescape"), "the message").strip()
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


def _keys() -> KeyBindings:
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

    return keys


@contextmanager
def _stopping_on_interrupt(conversation: Conversation) -> Iterator[None]:
    """In decode, Ctrl-C ends the reply and keeps its KV cache. In prefill, which may take minutes, it raises."""

    def interrupt(*_: object) -> None:
        if not conversation.stop():
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _summary(turn: ChatTurn, max_new_tokens: int | None) -> str:
    result = turn.result
    prompt = f"prompt: {turn.prompt_tokens} tokens, {turn.prompt_tokens / turn.prefill_seconds:.1f} tokens/s"
    if result.cached_tokens:
        prompt += f", {result.cached_tokens} more cached"
    parts = [prompt, f"answer: {result.output_tokens} tokens"]
    if turn.decode_seconds:
        parts[1] += f", {(result.output_tokens - 1) / turn.decode_seconds:.1f} tokens/s"
    if result.finish_reason == "cancelled":
        parts.append("stopped")
    elif result.finish_reason == "length":
        parts.append("cut off by --max_new_tokens" if result.output_tokens == max_new_tokens else "the context is full")
    return f"[{' | '.join(parts)}]"
