"""A budget for the reasoning, on a model that would go on and on."""

import json

import numpy as np
import pytest

from ktransformers.chat.constraint import ReasoningBudget
from tests.chat.speakers import STYLES, Answer, speaker


def answer_within(budget, model, thought, rest, **fields):
    """The model wants to write `thought`, and `rest` once it has been made to stop."""
    prompt = model.prompt(**fields)
    reader, pieces = prompt.reader(), []
    constraint = ReasoningBudget(budget, prompt.reasoning_end, reader, prompt.constraint())
    wishes, rest = model.encode(thought), model.encode(rest)
    while wishes and not reader.is_stopped:
        scores = np.zeros(model.vocabulary, np.float32)
        scores[wishes[0]] = 1
        constraint.restrict(scores)
        token = int(scores.argmax())
        wishes = wishes[1:] if token == wishes[0] else rest
        constraint.advance(token)
        pieces += reader.feed(token)
    return Answer.of(pieces + reader.finish())


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("schema", [None, {"type": "integer"}])
def test_the_reasoning_ends_after_a_whole_character(style, schema):
    model = speaker("hermes", style)
    answer = answer_within(3, model, "🌍" * 9, "42", force_think=True, schema=schema, tools=())
    assert answer == Answer("42", "🌍🌍")


def test_a_call_inside_the_reasoning_is_not_cut():
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    answer = answer_within(5, speaker("hermes"), f"🌍{call}🌍🌍", "!", force_think=True)
    assert answer == Answer("!", "🌍🌍", [("weather", json.dumps({"city": "Oslo"}))])


def test_gpt_oss_leaves_its_analysis_channel():
    thought, rest = "<|channel|>analysis<|message|>" + "🌍" * 9, "<|channel|>final<|message|>Hi!"
    assert answer_within(7, speaker("harmony"), thought, rest) == Answer("Hi!", "🌍🌍")


def test_reasoning_within_the_budget_is_left_alone():
    assert answer_within(99, speaker("hermes"), "Hm.</think>Hi!", "", force_think=True) == Answer("Hi!", "Hm.")
