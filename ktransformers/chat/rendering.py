"""Renders a chat template in the sandbox. A template is untrusted code, and Jinja limits neither time nor memory."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from transformers.tokenization_utils_base import PreTrainedTokenizerBase

from ktransformers.chat.sandbox import LimitExceeded, Sandbox, TimeLimit
from ktransformers.engine.cancellation import Cancelled
from ktransformers.errors import KTransformersError

MAX_SECONDS = 5
MAX_CHARACTERS = 2**25  # twice the largest request

_Json = Mapping[str, Any]
_SANDBOX = Sandbox(__name__, workers=8)


def start_renderer() -> None:
    """Starts the sandbox early, which saves the first render about a second of imports. This is optional."""
    _SANDBOX.start()


def render_chat(
    tokenizer: PreTrainedTokenizerBase,
    source: str,
    messages: Sequence[_Json],
    tools: Sequence[_Json] | None,
    options: _Json,
) -> str:
    """Returns what `apply_chat_template` would, with a generation prompt. Raises `LimitExceeded` past a limit."""
    variables = {**tokenizer.special_tokens_map, "add_generation_prompt": True, **options}
    try:
        text = _SANDBOX.call(_render, source, messages, tools, variables, limit=TimeLimit(MAX_SECONDS))
        if text is None:
            raise LimitExceeded(f"it writes more than the limit of {MAX_CHARACTERS:,} characters.")
    except Cancelled:
        raise
    except KTransformersError as error:
        kind = LimitExceeded if isinstance(error, LimitExceeded) else KTransformersError
        raise kind(f"the model's chat template fails on this conversation: {error}") from None
    return text


def _render(source: str, messages: Sequence[_Json], tools: Sequence[_Json] | None, variables: _Json) -> str | None:
    """Runs in the worker. Returns None if the text is too long to send back."""
    text = _blank_tokenizer().apply_chat_template(messages, tools, chat_template=source, tokenize=False, **variables)
    return text if len(text) <= MAX_CHARACTERS else None


@cache
def _blank_tokenizer() -> PreTrainedTokenizerBase:
    """A template sees nothing of a tokenizer but its special tokens, and those come with the variables."""
    return PreTrainedTokenizerBase()
