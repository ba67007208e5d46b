"""The real tokenizer and template of a Granite model. The calls are as that model wrote them."""

import json

import jsonschema
import pytest
from transformers import AutoTokenizer

from ktransformers.chat.messages import Message, Tool, ToolCall
from tests.chat.support import QUESTION, FakeModel, read
from tests.chat.test_constraints import SCHEMA, allows, random_output
from tests.support import vocabularies

pytestmark = pytest.mark.download

SAID = '<tool_call>[{"arguments": {"city": "Paris"}, "name": "weather"}, {"name": "weather_now", "arguments": {}}]'


@pytest.fixture(scope="module")
def granite():
    return FakeModel(AutoTokenizer.from_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct"))


def test_the_prompt_is_that_of_transformers_with_the_call_written_in(granite):
    history = [Message("system", "Be brief."), *QUESTION, Message("assistant", tool_calls=[ToolCall("x", "now", "{}")])]
    prompt = granite.prompt([*history, Message("tool", "Noon", call_id="x")], [Tool("now", "The time")])
    turns = [("system", "Be brief."), ("user", "Weather?")]
    turns += [("assistant", '<|tool_call|>[{"name": "now", "arguments": {}}]'), ("tool_response", "Noon")]
    expected = granite.tokenizer.apply_chat_template(
        [{"role": role, "content": content} for role, content in turns],
        [{"type": "function", "function": {"name": "now", "description": "The time"}}],
        add_generation_prompt=True,
    )
    assert prompt.ids == expected.input_ids


@pytest.mark.parametrize("tag", ["<tool_call>", "<|tool_call|>"])
def test_calls_are_parsed_and_can_be_forbidden(granite, tag):
    said = SAID.replace("<tool_call>", tag)
    answer = read(granite.prompt(), granite.encode(said))
    assert (answer.content, answer.decoded) == ("", [("weather", {"city": "Paris"}), ("weather_now", {})])
    assert not allows(granite, granite.prompt(tool_choice="none"), said)
    assert allows(granite, granite.prompt(tool_choice="required"), tag + '[{"name": "weather_now", "arguments": {}}]')


def test_text_comes_back_unchanged(granite):
    prompt = granite.prompt()
    for text in vocabularies.shuffled_texts(100):
        assert read(prompt, granite.encode(text)).content == text


def test_random_logits_give_valid_json(granite):
    jsonschema.validate(json.loads(random_output(granite, granite.prompt(tools=(), schema=SCHEMA), 0).content), SCHEMA)
