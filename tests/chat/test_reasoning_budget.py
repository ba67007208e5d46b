"""A budget for the reasoning, on a model that would go on and on."""

import json

import numpy as np
import pytest

from ktransformers.chat.constraint import ReasoningBudget
from tests.chat.support import STYLES, ParsedOutput, fake_model


def answer_within(budget, model, thought, rest, **fields):
    """The model wants to write `thought`, and `rest` once it has been made to stop."""
    prompt = model.prompt(**fields)
    detokenizer, deltas = prompt.new_detokenizer(), []
    constraint = ReasoningBudget(budget, prompt.reasoning_end, detokenizer, prompt.new_constraint())
    wishes, rest = model.encode(thought), model.encode(rest)
    while wishes and not detokenizer.is_stopped:
        scores = np.zeros(model.vocab_size, np.float32)
        scores[wishes[0]] = 1
        constraint.restrict(scores)
        token = int(scores.argmax())
        wishes = wishes[1:] if token == wishes[0] else rest
        constraint.advance(token)
        deltas += detokenizer.feed(token)
    return ParsedOutput.of(deltas + detokenizer.finish())


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("schema", [None, {"type": "integer"}])
def test_the_reasoning_ends_after_a_whole_character(style, schema):
    model = fake_model("hermes", style)
    answer = answer_within(3, model, "🌍" * 9, "42", force_think=True, schema=schema, tools=())
    assert answer == ParsedOutput("42", "🌍🌍")


def test_a_call_inside_the_reasoning_is_not_cut():
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    answer = answer_within(5, fake_model("hermes"), f"🌍{call}🌍🌍", "!", force_think=True)
    assert answer == ParsedOutput("!", "🌍🌍", [("weather", json.dumps({"city": "Oslo"}))])


def test_gpt_oss_leaves_its_analysis_channel():
    thought, rest = "<|channel|>analysis<|message|>" + "🌍" * 9, "<|channel|>final<|message|>Hi!"
    assert answer_within(7, fake_model("harmony"), thought, rest) == ParsedOutput("Hi!", "🌍🌍")


def test_reasoning_within_the_budget_is_left_alone():
    assert answer_within(99, fake_model("hermes"), "Hm.</think>Hi!", "", force_think=True) == ParsedOutput("Hi!", "Hm.")
