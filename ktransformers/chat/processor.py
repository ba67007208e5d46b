"""The entry point of `chat/`: turns a chat or a text into a prompt, with the detokenizer and grammar for its output."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from ktransformers.chat.constraint import GrammarCompiler
from ktransformers.chat.control_tokens import ControlTokens
from ktransformers.chat.detokenizer import Detokenizer, Vocabulary
from ktransformers.chat.grammar import needs_grammar, output_grammar
from ktransformers.chat.messages import Chat
from ktransformers.chat.output import Output, Parse, Scanner
from ktransformers.chat.parser import HarmonyParser, parse_output
from ktransformers.chat.reasoning import (
    effort_levels,
    reasoning_markers,
    thinking_kwargs,
    turns_thinking_off,
    with_known_effort,
    with_thinking_switches,
)
from ktransformers.chat.schema_grammar import SchemaLark, enforcing
from ktransformers.chat.schemas import Schema, schema_text
from ktransformers.chat.template import ANSWER, QUESTION, ChatTemplate, apply_template
from ktransformers.chat.tool_formats import HARMONY, NAME, atoms
from ktransformers.engine.cancellation import check_cancelled
from ktransformers.engine.requests import Constraint, ContextExceeded
from ktransformers.errors import KTransformersError, unknown_name

_SLICE = 2**17  # characters that are tokenized at once, to estimate a length
_MAX_CHARACTERS = 8_000_000
_MAX_ITEMS = 10_000
# As in <|im_start|>, which llama.cpp also treats as a control token, and in Gemma 4's <|channel> and <channel|>.
_BAR_DELIMITED = re.compile(r"<[|\uff5c].+>|<.+[|\uff5c]>")


@dataclass(frozen=True)
class Prompt:
    """Token ids, and factories for the state that each sequence sampled from them needs."""

    ids: list[int]
    new_detokenizer: Callable[[], Detokenizer]
    new_constraint: Callable[[], Constraint | None]
    reasoning_end: Sequence[int] = ()  # the tokens that end the model's reasoning


class ChatProcessor:
    """Holds one model's tokenizer, chat template and tool-call format. It is thread-safe."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        stop_token_ids: Collection[int],
        vocab_size: int,
        context: int | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """`vocab_size` is the number of logits. A text that is far longer than `context` is rejected early.

        `template_kwargs` are defaults for each chat's own.
        """
        self._context, self._template_kwargs = context, template_kwargs or {}
        self._vocabulary = Vocabulary(tokenizer, vocab_size)
        self._tool_template = ChatTemplate(self._vocabulary, for_tools=True)
        has_several = isinstance(tokenizer.chat_template, dict)
        self._plain_template = ChatTemplate(self._vocabulary, for_tools=False) if has_several else self._tool_template
        self._tool_format = tool_format = self._tool_template.capabilities.tool_format

        self._reasoning = reasoning = reasoning_markers(self._plain_template, self._vocabulary)
        self._efforts = effort_levels(self._plain_template)
        self.template = self._plain_template.source  # "" if the model has none
        self.can_reason = tool_format is HARMONY or reasoning.are_known
        self.stop_token_ids = self._with_turn_ends(stop_token_ids)

        # The detokenizer skips special tokens, except those that a parser needs as markers.
        added, special = self._vocabulary.added, self._vocabulary.special
        markers = (*reasoning.texts, *tool_format.tags, *tool_format.wrappers)
        self._marker_tokens = {atom: added[atom] for marker in markers for atom in atoms(marker) if atom in added}
        self._skipped = special - {token for text, token in added.items() if any(text in each for each in markers)}
        self._skipped_without_tools = special - {added.get(text) for text in (*reasoning.texts, *reasoning.parts)}
        end = "<|end|><|start|>assistant" if tool_format is HARMONY else reasoning.end
        self._reasoning_end = self._vocabulary.encode(end)
        self._control_tokens = self._find_control_tokens(markers)
        self._compiler: GrammarCompiler | None = None
        self._lock = threading.Lock()

    def chat_prompt(self, chat: Chat) -> Prompt:
        _check(chat)
        # Reject a huge chat before rendering it. Assistant messages are not counted yet, because the template may drop
        # their reasoning.
        self._check_length("".join(message.content for message in chat.messages if message.role != "assistant"))
        uses_tools = chat.tools or any(message.tool_calls for message in chat.messages)
        template = self._tool_template if uses_tools else self._plain_template
        text, tool_format, reasoning = self._render(chat, template), self._tool_format, self._reasoning
        if chat.force_think and not turns_thinking_off(chat.template_kwargs) and tool_format is not HARMONY:
            text = self._with_open_reasoning(text, chat, template)
        thinking = reasoning.after(text)

        def parse(scanner: Scanner, output: Output) -> Parse[None]:
            if self._vocabulary.adds_prefix_space and (yield from scanner.peek()) == " ":
                scanner.skip(" ")
            if tool_format is HARMONY:
                yield from HarmonyParser(chat, scanner, output).read()
            else:
                yield from parse_output(chat, tool_format, reasoning, thinking, scanner, output)

        is_plain = not chat.tools and chat.schema is None and tool_format is not HARMONY
        skipped = self._skipped_without_tools if is_plain else self._skipped
        lark = SchemaLark(self._marker_tokens)
        grammar = output_grammar(lark, chat, tool_format, reasoning, thinking) if needs_grammar(chat) else None
        constraint = self._constraint(lark, grammar)
        self._check_length(self._control_tokens.unescaped(text))
        return Prompt(
            self._control_tokens.encode(text),  # the template has written any BOS
            lambda: Detokenizer(self._vocabulary, skipped, parse, Output(chat.stop, chat.max_calls)),
            constraint,
            self._reasoning_end,
        )

    def text_prompt(
        self, prompt: str | Sequence[int], stop: Sequence[str] = (), schema: Schema | None = None
    ) -> Prompt:
        """A prompt for a raw completion: no template is applied, and all of the output is content."""
        _check_stop(stop)

        def parse(scanner: Scanner, output: Output) -> Parse[str]:
            return scanner.until((), output.content)

        skipped = self._vocabulary.special if schema is None else self._skipped
        lark = SchemaLark(self._marker_tokens)
        constraint = self._constraint(lark, None if schema is None else lark.response(schema))
        if isinstance(prompt, str):
            bos = self._vocabulary.tokenizer.bos_token
            self._check_length(prompt)
            prompt = self._vocabulary.encode(prompt, add_special_tokens=not (bos and prompt.startswith(bos)))
        return Prompt(list(prompt), lambda: Detokenizer(self._vocabulary, skipped, parse, Output(stop)), constraint)

    def token_bytes(self, token: int) -> bytes:
        return self._vocabulary.bytes_of(token)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of the ids, without special tokens."""
        data = b"".join(self.token_bytes(token) for token in ids if token not in self._vocabulary.special)
        return data.removeprefix(b" " if self._vocabulary.adds_prefix_space else b"").decode(errors="replace")

    def _with_turn_ends(self, stop_token_ids: Collection[int]) -> frozenset[int]:
        """Adds the tokenizer's EOS and the template's end-of-turn token, which a fine-tune's config often lacks."""
        added, turn_ends = self._vocabulary.added, (self._vocabulary.tokenizer.eos_token, *self._tool_format.turn_ends)
        stops = {*stop_token_ids, *(added[end] for end in turn_ends if end in added)}
        if self._tool_format is HARMONY:  # there, <|end|> only ends the reasoning, though some configs list it
            return frozenset(stops - {added.get("<|end|>")})
        gap = self._plain_template.turns.partition(ANSWER["content"])[2].partition(QUESTION["content"])[0].strip()
        if stops.isdisjoint(self._vocabulary.encode(gap)):
            tags = (text for text in added if _is_tag(text) and text not in self._reasoning.end)
            if longest := max(filter(gap.startswith, tags), default=None):
                stops.add(added[longest])
        return frozenset(stops)

    def _find_control_tokens(self, markers: Collection[str]) -> ControlTokens:
        """Not all control tokens are marked as special: DeepSeek's role tokens are ordinary added tokens."""
        vocabulary, reasoning = self._vocabulary, self._reasoning
        templates = self._plain_template, self._tool_template
        written = "\n".join([*markers, *(template.source + template.turns for template in templates)])
        tags = {text for text in vocabulary.added if _is_tag(text) and text in written}
        control = {
            text
            for text, token in vocabulary.added.items()
            if token in vocabulary.special
            or token in self.stop_token_ids
            or _BAR_DELIMITED.fullmatch(text)
            or (text in tags and text in self._plain_template.turns and text not in "".join(markers))
        }
        # If reasoning is a message of its own, its markers consist of the tokens that frame every message.
        parts = reasoning.parts if reasoning.end in vocabulary.added else ()
        return ControlTokens(vocabulary, control, tags, (reasoning.start, reasoning.end, *parts))

    def _render(self, chat: Chat, template: ChatTemplate) -> str:
        defaults, own = (
            with_thinking_switches(each, template.source) for each in (self._template_kwargs, chat.template_kwargs)
        )
        options = with_known_effort(defaults | own, self._efforts)
        if chat.schema is not None and template.takes_schema:
            with enforcing("the response's schema"):
                schema_text(chat.schema)  # checks its depth, as escaping it recurses
            options["response_format"] = chat.schema
        try:
            return self._control_tokens.render(
                replace(chat, template_kwargs=options), partial(apply_template, template=template)
            )
        except KTransformersError as error:  # a template's message may quote the chat
            error.args = (self._control_tokens.unescaped(str(error)),)
            raise

    def _with_open_reasoning(self, text: str, chat: Chat, template: ChatTemplate) -> str:
        """A template that has closed the reasoning is switched on first: no model is trained on </think><think>."""
        if self._reasoning.after(text) == "closed":
            text = self._render(
                replace(chat, template_kwargs={**chat.template_kwargs, **thinking_kwargs(True)}), template
            )
        return text if self._reasoning.after(text) == "open" else f"{text}{self._reasoning.start}\n"

    def _check_length(self, text: str) -> None:
        """Rejects a text that cannot fit before it is tokenized, which takes about 300 bytes a character."""
        if (context := self._context) and len(text) > min(8 * context, _MAX_CHARACTERS):
            count = 0
            for end in range(_SLICE, len(text), _SLICE):
                check_cancelled()
                count += len(self._vocabulary.encode(text[end - _SLICE : end]))
                if count > 2 * context:
                    raise ContextExceeded(count * len(text) // end, context, is_estimate=True)
            # Spaces take few tokens. Ten million in a row make the tokenizer's regular expressions panic.
            if len(text) > (most := min(max(16 * context, 2**20), _MAX_CHARACTERS)):
                raise KTransformersError(f"the prompt has {len(text):,} characters, and the limit is {most:,}.")
        check_cancelled()

    def _constraint(self, lark: SchemaLark, start: str | None) -> Callable[[], Constraint | None]:
        if start is None:
            return lambda: None
        with self._lock:
            self._compiler = self._compiler or GrammarCompiler(self._vocabulary, self._skipped, self.stop_token_ids)
        return self._compiler.compile(lark.source(start))


def _is_tag(token: str) -> bool:
    """Whether an added token looks like markup. Others are words, or runs of spaces or of one symbol."""
    return not token[0].isalnum() and not token[0].isspace() and len(set(token)) > 2


def check_item_count(count: int) -> None:
    """Limits messages plus tool calls: matching results to calls takes quadratic time, as do some templates."""
    if count > _MAX_ITEMS:
        raise KTransformersError(f"the chat has {count:,} messages and calls, and the limit is {_MAX_ITEMS:,}.")


def _check(chat: Chat) -> None:
    if not chat.messages:
        raise KTransformersError("a chat needs at least one message.")
    check_item_count(sum(1 + len(message.tool_calls) for message in chat.messages))
    _check_stop(chat.stop)
    names = Counter(tool.name for tool in chat.tools)
    for name, count in names.items():
        if not name or not NAME.fullmatch(name):
            raise KTransformersError(f"the tool name {name!r:.80} is not valid. Use only letters, digits and _ - . : /")
        if count > 1:
            raise KTransformersError(f"{count} tools have the name {name!r:.80}.")
    if chat.tool_choice == "required" and not names:
        raise KTransformersError("tool_choice requires a tool call, but there are no tools.")
    if chat.required_tool is not None and chat.required_tool not in names:
        raise KTransformersError(unknown_name("tool", chat.required_tool[:80], names))


def _check_stop(stop: Sequence[str]) -> None:
    if "" in stop:
        raise KTransformersError("a stop string cannot be empty.")
