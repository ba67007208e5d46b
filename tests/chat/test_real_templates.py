"""The makers' chat templates, as llama.cpp ships them. transformers renders what a model would write, and we parse it.

The tokenizer is a small one, with each template's tags as added tokens.
"""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import re
from dataclasses import dataclass, replace
from functools import cache

import pytest
from tokenizers import AddedToken

from tests.chat.support import ARGUMENTS, MARKER, TOOLS, FakeModel, read, tokenizer_for
from tests.chat.test_constraints import allows
from tests.chat.test_control_tokens import added_in, chat_with
from tests.support import llama_cpp

pytestmark = llama_cpp.needs_source


@dataclass(frozen=True)
class Turn:
    """What a template writes around an assistant's message."""

    start: str
    end: str


CHATML = Turn("<|im_start|>assistant\n", "<|im_end|>")
DEEPSEEK = Turn("<｜Assistant｜>", "<｜end▁of▁sentence｜>")
GLM = Turn("<|assistant|>", "<|observation|>")
# One or more for each tool-call format but Granite 3's, whose template writes no calls.
TEMPLATES = {
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": DEEPSEEK,
    "deepseek-ai-DeepSeek-V3.1": DEEPSEEK,
    "deepseek-ai-DeepSeek-V3.2": DEEPSEEK,
    "deepseek-ai-DeepSeek-V4": DEEPSEEK,
    "GLM-4.6": GLM,
    "GLM-4.7-Flash": GLM,
    "ibm-granite-granite-4.0": Turn("<|start_of_role|>assistant<|end_of_role|>", "<|end_of_text|>"),
    "MiniMax-M2": Turn("]~b]ai\n", "[e~["),
    "moonshotai-Kimi-K2": Turn("<|im_assistant|>assistant<|im_middle|>", "<|im_end|>"),
    "openai-gpt-oss-120b": Turn("<|end|><|start|>assistant", "<|call|>"),
    "Qwen-Qwen2.5-7B-Instruct": CHATML,
    "Qwen-Qwen3-0.6B": CHATML,
    "Qwen3-Coder": CHATML,
    "Qwen3.5-4B": CHATML,
}
# These keep the reasoning of the last message.
REASONING = {"GLM-4.6", "GLM-4.7-Flash", "MiniMax-M2", "openai-gpt-oss-120b", "Qwen-Qwen3-0.6B", "Qwen3.5-4B"}
REASONING |= {"deepseek-ai-DeepSeek-V3.2", "deepseek-ai-DeepSeek-V4"}
# The parser takes both spellings, and the grammar only the second: JSON's booleans, and no blank line in an empty call.
RESPELLED = dict.fromkeys(["Qwen3-Coder", "Qwen3.5-4B"], ("\nTrue\n", "\ntrue\n"))
RESPELLED["deepseek-ai-DeepSeek-V4"] = ('"weather_now">\n\n', '"weather_now">\n')
TAG = re.compile(rf"{MARKER.pattern}|<｜[\w▁]+｜>|</?tool_response>|\]~b\]|\[e~\[")
THINKING = {"thinking": True, "enable_thinking": True}
every_template = pytest.mark.parametrize("name", TEMPLATES)


@cache
def model_of(name):
    source = (llama_cpp.SOURCE / f"models/templates/{name}.jinja").read_text()
    tokenizer = tokenizer_for(source, "added")
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in sorted(set(TAG.findall(source)))])
    return FakeModel(tokenizer)


def completion(name, calls, **options):
    """What the model writes after its prompt for a message with reasoning and calls, according to the template."""
    tokenizer, turn = model_of(name).tokenizer, TEMPLATES[name]
    question = {"role": "user", "content": "Weather?"}
    tool_calls = [
        {"id": f"functions.{tool}:{number}", "type": "function", "function": {"name": tool, "arguments": arguments}}
        for number, (tool, arguments) in enumerate(calls)
    ]
    answer = {
        "role": "assistant",
        "content": "",
        "tool_calls": tool_calls,
        "reasoning_content": "Hm.",
        "thinking": "Hm.",
    }

    def last_turn(messages, **more):
        text = tokenizer.apply_chat_template(messages, tokenize=False, **options, **more)
        return text.partition("Weather?")[2].partition(turn.start)[2].partition(turn.end)[0]

    whole, opening = last_turn([question, answer]), last_turn([question], add_generation_prompt=True)
    if whole.startswith(opening):
        return whole.removeprefix(opening)
    # The prompt opens the reasoning, which this template drops from a message.
    assert opening.startswith("<think>")
    return ("" if "</think>" in opening else "</think>") + whole.removeprefix("<think>").removeprefix("</think>")


def calls_of(name):
    return [("weather", ARGUMENTS), ("weather_now", {})][: 1 if "gpt-oss" in name else 2]


@every_template
def test_reasoning_and_calls_are_parsed(name):
    model, calls = model_of(name), calls_of(name)
    answer = read(model.prompt(template_kwargs=THINKING), model.encode(completion(name, calls, **THINKING)))
    assert (answer.reasoning, answer.content, answer.decoded) == ("Hm." if name in REASONING else "", "", calls)


@every_template
def test_the_grammar_allows_the_templates_calls_if_they_fit_the_schema(name):
    model, strict = model_of(name), [replace(tool, is_strict=True) for tool in TOOLS]
    prompt = model.prompt(tools=strict, tool_choice="required", template_kwargs=THINKING)
    text = completion(name, calls_of(name), **THINKING)
    if name in RESPELLED:
        assert RESPELLED[name][0] in text
        text = text.replace(*RESPELLED[name])
    assert allows(model, prompt, text)
    assert not allows(model, prompt, completion(name, [("weather", {"city": "Oslo", "days": "many"})], **THINKING))


@every_template
@pytest.mark.parametrize("place", ["result", "description"])
def test_a_tools_result_and_description_make_no_control_token(name, place):
    model = model_of(name)
    text = "".join(model.tokenizer.get_added_vocab())
    ids = model.prompt(**chat_with(text, place)).ids
    assert added_in(model, ids) == added_in(model, model.prompt(**chat_with("x", place)).ids)
    assert text in model.tokenizer.decode(ids)
