"""A model's chat template: what it supports, and how a chat is fitted to it so that nothing is lost.

Templates differ too much to be analysed, so their capabilities are found by rendering small chats, called probes.
A template is untrusted code, and Jinja limits neither time nor memory, so it is rendered in the sandbox.
"""

import inspect
import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count, groupby
from typing import Any, Literal

from transformers import PreTrainedTokenizerBase

from ktransformers.chat.detokenizer import Vocabulary
from ktransformers.chat.messages import Chat, Json, Message, Tool, ToolCall
from ktransformers.chat.sandbox import LimitExceeded, Sandbox, TimeLimit
from ktransformers.chat.tool_formats import GEMMA_4, HARMONY, HERMES, ToolCallFormat, decoded_arguments, detect_formats
from ktransformers.engine.cancellation import Cancelled
from ktransformers.errors import KTransformersError

MAX_SECONDS = 5
MAX_CHARACTERS = 2**25  # twice the largest request

_SANDBOX = Sandbox(__name__, workers=8)
_RESERVED = {"self", "messages", "conversations", "available_tools"}
# The double space shows whether the template has re-encoded the arguments.
_CALL = ToolCall("functions.probe_tool:0", "probe_tool", '{"probe_key":  "probe_value"}')
_ARGUMENTS = json.loads(_CALL.arguments)
_TOOL: Json = {"name": _CALL.name, "description": "", "parameters": {"type": "object", "properties": {}}}
_SCHEMA = {"title": "probe_schema"}

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates disagree on the name

# The turns of a probe.
QUESTION = {"role": "user", "content": "probe_question"}
ANSWER = {"role": "assistant", "content": "probe_answer"}


@dataclass(frozen=True)
class TemplateCapabilities:
    """What a template can render of tools. `apply_template` writes the rest into the messages' text."""

    tool_format: ToolCallFormat = HERMES
    describes_tools: bool = False
    takes_name_only_tools: bool = True  # tools that have no description and no parameters
    arguments: Literal["text", "decoded"] | None = None  # how it takes a call's arguments; None if it has no calls
    result_role: str | None = None  # the role of a tool's result; None if the template has none
    misplaces_content: bool = False  # it needs a message's calls, and writes the content after their results
    nests_results: bool = False  # it takes them as `tool_responses`, in the message with the calls


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary, for_tools: bool) -> None:
        """If the tokenizer has several templates, `for_tools` selects the one for tool use."""
        self._tokenizer = vocabulary.tokenizer
        sources = self._tokenizer.chat_template
        if isinstance(sources, dict):
            sources = (for_tools and sources.get("tool_use")) or sources.get("default")
        self.source: str = sources or ""
        self._has_hit_limit = False  # after a probe hits a time or memory limit, the rest are skipped

        self.capabilities = self._best_capabilities(detect_formats(self.source, vocabulary.added))

        system = {"role": "system", "content": "probe_first"}
        tools = [_TOOL] if for_tools and self.capabilities.describes_tools else []
        first = self.probe([system, QUESTION], tools)
        self.takes_system = "probe_first" in first
        self.drops_system = bool(first) and not self.takes_system
        both = self.probe([system, QUESTION, ANSWER, {"role": "system", "content": "probe_later"}, QUESTION], tools)
        self.takes_later_system = "probe_first" in both and "probe_later" in both
        self.takes_schema = "response_format" in self.source and json.dumps(_SCHEMA) in self.probe(
            [QUESTION], options={"response_format": _SCHEMA}
        )
        # Two plain turns, which show the tokens that frame a message.
        self.turns = self.probe([*[system] * self.takes_system, QUESTION, ANSWER, QUESTION])

    def render(self, messages: Sequence[Json], tools: Sequence[Json], options: Mapping[str, Any]) -> str:
        if not self.source:
            raise KTransformersError(
                "the model has no chat template, so it can only continue plain text. "
                "Start with --chat-template FILE to give it one."
            )
        parameters = inspect.signature(self._tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        if reserved := options.keys() & {*_RESERVED, *parameters, *self._tokenizer.special_tokens_map}:
            raise KTransformersError(f"{min(reserved)!r} is reserved, and cannot be an option of the chat template.")
        wrapped = [{"type": "function", "function": tool} for tool in tools] or None
        if wrapped and "available_tools" in self.source:  # Granite 3.3's name for them
            options = {**options, "available_tools": wrapped}
        return render_chat(self._tokenizer, self.source, messages, wrapped, options)

    def probe(self, messages: Sequence[Json], tools: Sequence[Json] = (), options: Json | None = None) -> str:
        """Renders a test chat. Returns "" if the template fails on it."""
        try:
            return "" if self._has_hit_limit else self.render(messages, tools, options or {})
        except Cancelled:
            raise
        except KTransformersError as error:
            self._has_hit_limit = isinstance(error, LimitExceeded)
            return ""

    def probe_call(
        self,
        arguments: str | Json | None = _ARGUMENTS,
        result_role: str | None = None,
        fields: Json | None = None,
        options: Json | None = None,
    ) -> str:
        """Probes an assistant message with extra `fields`.

        It has a tool call unless `arguments` is None, and the call's result follows if `result_role` is given.
        """
        answer: Json = ANSWER | (fields or {})
        if arguments:
            function = {"name": _CALL.name, "arguments": arguments}
            answer["tool_calls"] = [{"id": _CALL.id, "type": "function", "function": function}]
        result = {"role": result_role, "content": "probe_result", "tool_call_id": _CALL.id, "name": _CALL.name}
        return self.probe([QUESTION, answer, result] if result_role else [QUESTION, answer], [_TOOL], options)

    def _best_capabilities(self, formats: Sequence[ToolCallFormat]) -> TemplateCapabilities:
        if not formats:
            return TemplateCapabilities()
        rendered = {"text": self._probe_written(_CALL.arguments), "decoded": self._probe_written(_ARGUMENTS)}
        # Some formats differ only in their whitespace, so an exact match comes first.
        formats = sorted(formats, key=lambda each: each.write([_CALL]) not in rendered["decoded"])
        candidates = (self._probe_capabilities(each, rendered) for each in formats)
        return next(filter(None, candidates), TemplateCapabilities())

    def _probe_written(self, arguments: str | Json) -> str:
        """Nemotron v2 takes an assistant's last message for the start of the answer, and drops its calls."""
        text = self.probe_call(arguments)
        return text if "probe_key" in text else self.probe_call(arguments, "tool") or text

    def _probe_capabilities(self, tool_format: ToolCallFormat, rendered: dict[str, str]) -> TemplateCapabilities | None:
        """`rendered` has a call in each form of its arguments. Returns None if that is in another format."""
        written = _squeezed(_CALL.arguments if tool_format is HARMONY else tool_format.write([_CALL]))
        fits = {form for form, text in rendered.items() if written in _squeezed(text)}
        if not fits and "probe_value" in rendered["decoded"]:
            return None
        if tool_format.is_python and "\\\\" not in self.probe_call({"probe_key": "\\"}):  # it escapes nothing
            fits = set()
        # Some templates drop the content of a message that has a call, or put it after the call.
        in_order = {form for form in fits if "probe_answer" in rendered[form].rpartition("probe_key")[0]}
        is_gemmas = tool_format is GEMMA_4 and GEMMA_4.write([_CALL]) in rendered["decoded"]
        misplaces_content = is_gemmas and not in_order
        fits = fits if misplaces_content else in_order
        # Arguments as text are preferred, because they keep the tokens that the model generated.
        is_verbatim = "text" in fits and _CALL.arguments in rendered["text"]
        arguments: Literal["text", "decoded"] | None = "text" if is_verbatim else "decoded" if fits else None

        roles = (tool_format.result_role, "tool")
        probe = _ARGUMENTS if arguments == "decoded" else _CALL.arguments if arguments else None
        may_nest = is_gemmas and "tool_responses" in self.source
        nests_results = may_nest and "<tool_response|>" not in self.probe_call(probe, "tool")
        return TemplateCapabilities(
            tool_format,
            describes_tools=_CALL.name in self.probe([QUESTION], [_TOOL]),
            takes_name_only_tools=bool(self.probe([QUESTION], [{"name": _CALL.name}])),
            arguments=arguments,
            result_role=next((role for role in roles if "probe_result" in self.probe_call(probe, role)), None),
            misplaces_content=misplaces_content,
            nests_results=nests_results,
        )


def _squeezed(text: str) -> str:
    return "".join(text.split())


def start_renderer() -> None:
    """Starts the sandbox early, which saves the first render about a second of imports. This is optional."""
    _SANDBOX.start()


def render_chat(
    tokenizer: PreTrainedTokenizerBase,
    source: str,
    messages: Sequence[Json],
    tools: Sequence[Json] | None,
    options: Mapping[str, Any],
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


def _render(source: str, messages: Sequence[Json], tools: Sequence[Json] | None, variables: Json) -> str | None:
    """Runs in the worker. Returns None if the text is too long to send back."""
    text = _blank_tokenizer().apply_chat_template(messages, tools, chat_template=source, tokenize=False, **variables)
    return text if len(text) <= MAX_CHARACTERS else None


@cache
def _blank_tokenizer() -> PreTrainedTokenizerBase:
    """A template sees nothing of a tokenizer but its special tokens, and those come with the variables."""
    return PreTrainedTokenizerBase()


def apply_template(chat: Chat, template: ChatTemplate) -> str:
    """Renders the chat, after rewriting whatever the template would drop or fail on."""
    capabilities = template.capabilities
    messages = _with_matched_results(chat.messages, capabilities.tool_format)
    if any(message.role == "system" for message in messages):
        if template.drops_system:
            raise KTransformersError("the model's chat template would leave out the system message.")
        if template.takes_system and not template.takes_later_system:
            messages = _with_one_system(messages)
    if capabilities.tool_format is HARMONY:
        messages = list(_one_call_at_a_time(messages))
    if not capabilities.result_role or capabilities.tool_format is GEMMA_4:  # Gemma's are written with their calls
        messages = list(_results_as_user(messages, keep_after_calls=bool(capabilities.result_role)))

    # With tool_choice "none" the tools are hidden, or the model would write near misses of calls. Once the chat has
    # calls they stay, because hiding them would miss the prefix cache.
    shows_tools = chat.tool_choice != "none" or any(message.tool_calls for message in messages)
    tools = [_tool_json(tool, capabilities) for tool in chat.tools if shows_tools]
    if tools and not capabilities.describes_tools:
        messages = _with_instructions(messages, _description(tools, capabilities.tool_format), template.takes_system)
        tools = []

    def render(messages: list[Message]) -> str:
        turns = list(_messages_json(messages, capabilities))
        turns = _with_nested_results(turns) if capabilities.nests_results else turns
        return template.render(turns, tools, chat.template_kwargs)

    return _with_content_first(messages, render) if capabilities.misplaces_content else render(messages)


def _with_matched_results(history: Sequence[Message], tool_format: ToolCallFormat) -> list[Message]:
    """Pairs each tool result with its call. A format that numbers its calls gets ids of its own kind."""
    messages: list[Message] = []
    asked: list[tuple[str, ToolCall]] = []  # the latest calls, each with the id that the client knows it by
    numbers = count()
    for is_result, run in groupby(history, lambda message: message.role == "tool"):
        if is_result:
            messages += _matched(list(run), asked)
            continue
        for message in run:
            calls = message.tool_calls
            if tool_format.numbers_calls:
                calls = [replace(call, id=f"functions.{call.name}:{next(numbers)}") for call in calls]
            asked = [(given.id, call) for given, call in zip(message.tool_calls, calls, strict=True)] or asked
            messages.append(replace(message, tool_calls=calls))
    return messages


def _matched(results: list[Message], asked: list[tuple[str, ToolCall]]) -> Iterator[Message]:
    """Gives the results their calls' order and names, because most templates do not show ids."""
    for given_id, call in asked:
        if result := next((result for result in results if result.call_id == given_id), None):
            results.remove(result)
            yield replace(result, name=call.name, call_id=call.id)
    yield from results


def _with_one_system(messages: list[Message]) -> list[Message]:
    system = "\n\n".join(message.content for message in messages if message.role == "system")
    return [Message("system", system), *(message for message in messages if message.role != "system")]


def _one_call_at_a_time(messages: list[Message]) -> Iterator[Message]:
    """gpt-oss's template writes only a message's first call, and takes either reasoning or content before it."""
    waiting: list[ToolCall] = []
    for message in messages:
        while waiting and (message.role != "tool" or message.call_id in [call.id for call in waiting]):
            yield Message("assistant", tool_calls=[call := waiting.pop(0)])
            if call.id == message.call_id:
                break
        if message.tool_calls:
            first, *waiting = message.tool_calls
            thought = "\n\n".join(filter(None, (message.reasoning, message.content)))
            message = Message("assistant", reasoning=thought, tool_calls=[first])
        yield message
    yield from (Message("assistant", tool_calls=[call]) for call in waiting)


def _with_content_first(messages: list[Message], render: Callable[[list[Message]], str]) -> str:
    """Gemma 4's template ends the model's turn after misplaced content, so the model could not answer the results.

    The template is given one more call instead, whose text is then replaced with the content.
    """
    name, contents = f"content_{secrets.token_hex(12)}", []

    def with_stand_in(message: Message) -> Message:
        if not (message.content and message.tool_calls):
            return message
        contents.append(message.content)
        call = ToolCall(name, f"{name}_{len(contents) - 1}", "{}")
        return replace(message, content="", tool_calls=[call, *message.tool_calls])

    text = render(list(map(with_stand_in, messages)))
    start, middle, end = map(re.escape, GEMMA_4.call)
    return re.sub(rf"{start}{name}_(\d+){middle}{end}", lambda call: contents[int(call[1])], text)


def _results_as_user(messages: list[Message], keep_after_calls: bool) -> Iterator[Message]:
    follows_calls = False
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if is_result and not (keep_after_calls and follows_calls):
            yield Message("user", "\n".join(f"<tool_response>\n{result.content}\n</tool_response>" for result in run))
        else:
            yield from run
        follows_calls = bool(run[-1].tool_calls)


def _description(tools: Sequence[Json], tool_format: ToolCallFormat) -> str:
    example = tool_format.write([ToolCall("", "tool_name", '{"parameter_name": "value"}')])
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    return (
        f"## Tools\n\nYou can call these tools, whose parameters are given as JSON schemas:\n\n{listed}\n\n"
        f"To call a tool, use exactly this format:\n\n{example}"
    )


def _with_instructions(messages: list[Message], text: str, takes_system: bool) -> list[Message]:
    first, *rest = messages
    if first.role == "system":
        return [replace(first, content=f"{first.content}\n\n{text}"), *rest]
    if takes_system:
        return [Message("system", text), *messages]
    return [replace(first, content=f"{text}\n\n{first.content}"), *rest]


def _tool_json(tool: Tool, capabilities: TemplateCapabilities) -> Json:
    description, parameters = tool.description, tool.parameters
    if not capabilities.takes_name_only_tools:
        description, parameters = description or "", parameters or {"type": "object", "properties": {}}
    return _without_nulls({"name": tool.name, "description": description, "parameters": parameters})


def _messages_json(messages: list[Message], capabilities: TemplateCapabilities) -> Iterator[Json]:
    calls_so_far = 0
    for message in messages:
        role = capabilities.result_role if message.role == "tool" else message.role
        fields: Json = {"role": role, "content": message.content, "name": message.name, "tool_call_id": message.call_id}
        fields |= dict.fromkeys(REASONING_KEYS, message.reasoning or None)
        if message.tool_calls and capabilities.arguments:
            fields["tool_calls"] = [_call_json(call, capabilities) for call in message.tool_calls]
        elif message.tool_calls:
            gap = "\n" if message.content and not capabilities.tool_format.calls.start else ""
            fields["content"] += gap + capabilities.tool_format.write(message.tool_calls, calls_so_far)
        calls_so_far += len(message.tool_calls)
        yield _without_nulls(fields)


def _with_nested_results(messages: list[Json]) -> list[Json]:
    """Gemma 4's first template has one message for calls, their results, and the answer that follows."""
    turns: list[Json] = []
    for message in messages:
        last = turns[-1] if turns else {}
        is_answer = message["role"] == "assistant" and "tool_calls" not in message
        if message["role"] == "tool":
            result = {"name": message.get("name", "unknown"), "response": message["content"]}
            last.setdefault("tool_responses", []).append(result)
        elif is_answer and "tool_responses" in last and not last["content"]:
            last["content"] = message["content"]
        else:
            turns.append(message)
    return turns


def _call_json(call: ToolCall, capabilities: TemplateCapabilities) -> Json:
    arguments = decoded_arguments(call) if capabilities.arguments == "decoded" else call.arguments.strip() or "{}"
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _without_nulls(fields: Json) -> Json:
    """Templates test whether a key is defined, so None would count as a value."""
    return {key: value for key, value in fields.items() if value is not None}
