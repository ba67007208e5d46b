"""Tools, reasoning and schemas, as they pass through the protocol. The model's output is scripted or constrained."""

import json

import openai
import pytest

from tests.server.conftest import TEMPLATE
from tests.server.support import HELLO, assert_as_stock, render

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTIONS = [{"name": name, "parameters": SCHEMA} for name in ("weather", "clock")]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
CITIES = [{"city": "Oslo"}, {"city": "Rome"}]
CALLS = [{"function": {"name": f["name"], "arguments": city}} for f, city in zip(FUNCTIONS, CITIES, strict=True)]
THINK = {"chat_template_kwargs": {"enable_thinking": True}}
AT_ONCE = {"reasoning_effort": "none"}  # or a random model might reason for ever


@pytest.fixture(params=["chat", "streamed_chat"])
def ask(request, steered):
    return getattr(steered, request.param)


def written(name, city):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': {'city': city}})}\n</tool_call>"


def calls(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]


def test_calls_have_ids_and_their_own_finish_reason(steered, ask):
    steered.will_say(written("weather", "Oslo"), "\n", written("clock", "Rome"))
    [choice] = ask(tools=TOOLS).choices
    assert calls(choice) == [("weather", CITIES[0]), ("clock", CITIES[1])]
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)


def test_parallel_calls_can_be_turned_off(steered, ask):
    steered.will_say(written("weather", "Oslo"), "\n", written("clock", "Rome"))
    assert calls(ask(tools=TOOLS, parallel_tool_calls=False).choices[0]) == [("weather", CITIES[0])]


def test_a_call_that_is_cut_off_ends_with_length(steered, ask):
    steered.will_say(written("weather", "Oslo"))
    assert ask(tools=TOOLS, max_tokens=len(written("weather", "Oslo")) - 18).choices[0].finish_reason == "length"


def test_reasoning_is_apart_and_counted(steered, ask):
    steered.will_say("Let me see.\n</think>\n\nYes.")
    answer = ask(extra=THINK)
    assert (answer.choices[0].message.reasoning_content, answer.choices[0].message.content) == ("Let me see.", "Yes.")
    assert (
        len("Let me see.") <= answer.usage.completion_tokens_details.reasoning_tokens < answer.usage.completion_tokens
    )


def test_a_call_inside_reasoning_that_the_template_opened(steered, ask):
    steered.will_say("I will look.\n", written("weather", "Oslo"))
    [choice] = ask(tools=TOOLS, extra=THINK).choices
    assert (choice.message.reasoning_content, choice.message.content or None) == ("I will look.", None)
    assert (calls(choice), choice.finish_reason) == ([("weather", CITIES[0])], "tool_calls")


@pytest.mark.parametrize(
    "tool_choice",
    [
        {"type": "function", "function": {"name": "clock"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}},
    ],
)
def test_a_random_model_is_made_to_call_the_chosen_tool(ask, tool_choice):
    [choice] = ask(tools=TOOLS, tool_choice=tool_choice, parallel_tool_calls=False, **AT_ONCE).choices
    [(name, arguments)] = calls(choice)
    assert (name, arguments in CITIES, choice.finish_reason) == ("clock", True, "tool_calls")


def test_legacy_functions_get_a_legacy_answer(ask):
    [choice] = ask(functions=FUNCTIONS, function_call={"name": "clock"}, **AT_ONCE).choices
    call = choice.message.function_call
    assert (call.name, json.loads(call.arguments) in CITIES) == ("clock", True)
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)


def test_a_random_model_is_made_to_follow_a_schema(steered, ask):
    response_format = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    for choice in ask(response_format=response_format, n=3, temperature=1, seed=0, **AT_ONCE).choices:
        assert (json.loads(choice.message.content) in CITIES, choice.finish_reason) == (True, "stop")
    assert json.loads(steered.complete(extra={"response_format": response_format}).choices[0].text) in CITIES
    [choice] = ask(response_format={"type": "json_object"}, max_tokens=30, **AT_ONCE).choices
    assert choice.message.content.lstrip().startswith("{")


@pytest.mark.parametrize("is_legacy", [False, True])
def test_calls_and_reasoning_in_the_history_reach_the_template(steered, steered_stock, is_legacy):
    def history(call, result):
        return [
            *HELLO,
            {"role": "assistant", "content": None, "reasoning_content": "Hm.", **call},
            {"content": "Rain", **result},
        ]

    function = {"name": "weather", "arguments": json.dumps(CITIES[0])}
    if is_legacy:
        given = history({"function_call": function}, {"role": "function", "name": "weather"})
    else:
        call = {"id": "c1", "type": "function", "function": function}
        given = history({"tool_calls": [call]}, {"role": "tool", "tool_call_id": "c1"})
    meant = history({"tool_calls": [{"function": {"name": "weather", "arguments": CITIES[0]}}]}, {"role": "tool"})
    answer = steered.chat(
        given, max_tokens=1, logprobs=True, **{"functions": FUNCTIONS} if is_legacy else {"tools": TOOLS}
    )
    assert_as_stock(answer, steered_stock, render(meant, TEMPLATE, tools=TOOLS), 1)


@pytest.mark.parametrize(("effort", "thinks"), [("high", True), ("none", False)])
def test_the_reasoning_effort_reaches_the_template(steered, effort, thinks):
    expected = render(HELLO, TEMPLATE, reasoning_effort=effort, enable_thinking=thinks)
    assert steered.chat(max_tokens=1, reasoning_effort=effort).usage.prompt_tokens == len(expected)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tool_choice": "required"}, "tool"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "radio"}}}, "radio"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}}, "schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/nowhere"}}}}, "schema"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_what_cannot_be_enforced_is_refused_before_the_stream_starts(steered, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        steered.chat(stream=True, extra=fields)
