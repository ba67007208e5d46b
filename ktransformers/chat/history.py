"""Puts a chat into the shape that its template takes, so that nothing in it is lost."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby

from ktransformers.chat.messages import Chat, Message, Tool, ToolCall
from ktransformers.chat.template import ChatTemplate, Json, TemplateCapabilities
from ktransformers.chat.tool_formats import HARMONY, ToolCallFormat, decoded_arguments
from ktransformers.errors import KTransformersError

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def render(chat: Chat, template: ChatTemplate) -> str:
    capabilities = template.capabilities
    messages = _with_matched_results(chat.messages, capabilities.tool_format)
    if any(message.role == "system" for message in messages):
        if template.drops_system:
            raise KTransformersError("the model's chat template would leave out the system message.")
        if template.takes_system and not template.takes_later_system:
            messages = _with_one_system(messages)
    if capabilities.tool_format is HARMONY:
        messages = list(_one_call_at_a_time(messages))
    if not capabilities.result_role:
        messages = list(_results_as_user(messages))

    # A model that sees tools it may not call writes near misses. But to hide them in mid-task would lose the cache.
    shows_tools = chat.tool_choice != "none" or any(message.tool_calls for message in messages)
    tools = [_tool_json(tool, capabilities) for tool in chat.tools if shows_tools]
    if tools and not capabilities.describes_tools:
        messages, tools = (
            _with_instructions(messages, _description(tools, capabilities.tool_format), template.takes_system),
            [],
        )
    return template.render(list(_messages_json(messages, capabilities)), tools, chat.template_kwargs)


def _with_matched_results(history: Sequence[Message], tool_format: ToolCallFormat) -> list[Message]:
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
    """Results get their calls' order and names, as most templates show no ids."""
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


def _results_as_user(messages: list[Message]) -> Iterator[Message]:
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            yield Message("user", "\n".join(f"<tool_response>\n{result.content}\n</tool_response>" for result in run))
        else:
            yield from run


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
        fields |= dict.fromkeys(_REASONING_KEYS, message.reasoning or None)
        if message.tool_calls and capabilities.arguments:
            fields["tool_calls"] = [_call_json(call, capabilities) for call in message.tool_calls]
        elif message.tool_calls:
            gap = "\n" if message.content and not capabilities.tool_format.calls.start else ""
            fields["content"] += gap + capabilities.tool_format.write(message.tool_calls, calls_so_far)
        calls_so_far += len(message.tool_calls)
        yield _without_nulls(fields)


def _call_json(call: ToolCall, capabilities: TemplateCapabilities) -> Json:
    arguments = decoded_arguments(call) if capabilities.arguments == "decoded" else call.arguments.strip() or "{}"
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _without_nulls(fields: Json) -> Json:
    """Templates ask whether a key is there."""
    return {key: value for key, value in fields.items() if value is not None}
