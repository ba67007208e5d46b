"""What is learned from a template: the markers of reasoning, the levels of effort and the end of a turn."""

import re

import pytest
from tokenizers import AddedToken

from ktransformers import KTransformersError
from ktransformers.chat.messages import Chat, Message
from ktransformers.chat.processor import ChatProcessor
from ktransformers.chat.reasoning import EFFORTS
from ktransformers.chat.template import render_chat
from tests.chat.support import QUESTION, FakeModel, ParsedOutput, read, tokenizer_for
from tests.chat.test_constraints import allows


def turns(answer="{{ m.content }}", opening="", end="<|end|>"):
    return (
        "{% for m in messages %}<|start|>{{ m.role }}:{% if m.role == 'assistant' %}" + answer
        + "{% else %}{{ m.content }}{% endif %}" + end + "{% endfor %}<|start|>assistant:" + opening
    )  # fmt: skip


def thought(start, end, condition="m.reasoning_content", otherwise=""):
    parts = ("{% if ", condition, " %}", start, "{{ m.reasoning_content }}", end, "{% else %}", otherwise)
    return "".join(parts) + "{% endif %}{{ m.content }}"


BLOCKS = "{{ '<|a|>' + m.content.blocks | join('<|b|>', 'text') if m.content is mapping else m.content }}"
CHANNEL = "<|channel>thought\n", "<channel|>"
NEXT_MESSAGE = "<|think|>", "<|end|><|start|>assistant:<|text|>"
SHAPES = {  # a template, and the markers that its model writes
    "namespace": (turns(thought("<mm:think>", "</mm:think>")), "<mm:think>", "</mm:think>"),
    "only before calls": (turns(thought(*CHANNEL, "m.tool_calls") + "{{ m.tool_calls }}"), *CHANNEL),
    "only to turn it off": (
        turns(opening="{% if enable_thinking is false %}" + "".join(CHANNEL) + "{% endif %}"),
        *CHANNEL,
    ),
    "only by name": ("{# [THINK] [/THINK] #}" + turns(), "[THINK]", "[/THINK]"),
    "in blocks": (turns(BLOCKS), "<|a|>", "<|b|>"),
    "nameless": (turns(thought("<|a|>", "<|b|>")), "<|a|>", "<|b|>"),
    "a message of its own": (turns(thought(*NEXT_MESSAGE, otherwise="<|text|>")), *NEXT_MESSAGE),
}


def model_of(source, style="special"):
    tokenizer = tokenizer_for(source, "plain")
    tags = sorted(set(re.findall(r"<[|/\w:]+>|\[/?THINK]", source)))
    tokenizer.add_tokens([AddedToken(tag, special=style == "special") for tag in tags if style != "plain"])
    return FakeModel(tokenizer)


@pytest.mark.parametrize("style", ["special", "added", "plain"])
@pytest.mark.parametrize("shape", SHAPES)
def test_reasoning_is_kept_apart_in_the_templates_own_markers(shape, style):
    source, start, end = SHAPES[shape]
    model = model_of(source, style)
    said = f"{start}Two and two.{end}4"
    assert model.processor.can_reason
    assert read(model.prompt(tools=()), model.encode(said)) == ParsedOutput("4", "Two and two.")
    assert read(model.prompt(), model.encode(said)) == ParsedOutput("4", "Two and two.")
    assert model.processor.stop_token_ids.isdisjoint(model.encode(said))

    forced = model.prompt(tools=(), force_think=True)
    assert model.tokenizer.decode(forced.ids).endswith(f"assistant:{start.strip()}\n")
    assert read(forced, [*model.encode("Hm."), *forced.reasoning_end, *model.encode("4")]) == ParsedOutput("4", "Hm.")

    number = model.prompt(tools=(), schema={"type": "integer"})
    assert allows(model, number, said) and not allows(model, number, said + "x")


def test_an_answer_without_reasoning_loses_its_own_marker():
    model = model_of(SHAPES["a message of its own"][0])
    assert read(model.prompt(tools=()), model.encode("<|text|>4<|end|>")) == ParsedOutput("4")


def test_a_prompt_opens_and_closes_the_reasoning_in_those_markers():
    model = model_of(turns(thought("<mm:think>", "</mm:think>"), "{{ '<mm:think>' if thinking else '</mm:think>' }}"))
    said = model.encode("Hm.</mm:think>4")
    assert read(model.prompt(tools=(), template_kwargs={"thinking": True}), said) == ParsedOutput("4", "Hm.")
    assert not read(model.prompt(tools=()), said).reasoning


def test_a_template_still_finds_the_reasoning_in_an_assistants_content():
    source = turns("{{ m.content.split('<|channel>')[0] }}", "{{ '' if thinking else '<|channel>thought<channel|>' }}")
    history = [*QUESTION, Message("assistant", "4<|channel>thought Hm.<channel|>"), *QUESTION]
    assert "assistant:4<|end|>" in model_of(source).rendered(history, tools=())


def test_a_chat_that_turns_thinking_off_is_not_forced_to_think():
    model, off = model_of(SHAPES["namespace"][0]), {"enable_thinking": False}
    assert model.prompt(force_think=True, template_kwargs=off).ids == model.prompt().ids


def test_a_model_without_markers_does_not_reason():
    assert not model_of(turns()).processor.can_reason


CHECKED = (
    "{% if reasoning_effort is defined and reasoning_effort not in LEVELS %}{{ raise_exception('no') }}{% endif %}"
)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            CHECKED.replace("LEVELS", "['low', 'medium', 'xhigh']") + "{{ reasoning_effort }}",
            "low low low medium xhigh xhigh xhigh",
        ),
        ("{{ 'high' if reasoning_effort == 'high' else 'max' }}", "high high high high high max max"),
        (
            "{{ 'off' if enable_thinking is false else {'low': 'low', 'high': 'high'}.get(reasoning_effort, 'max') }}",
            "off low low high high max max",
        ),
        (
            "{{ {'high': 'more', 'max': 'most'}.get(reasoning_effort, 'usual') }}",
            "usual usual usual usual more most most",
        ),
        ("{{ 'off' if reasoning_effort == 'none' else 'on' }}", "off on on on on on on"),
        ("{{ reasoning_effort }}", " ".join(EFFORTS)),
    ],
    ids=[
        "raises",
        "has a named default",
        "keeps none for its switch",
        "has a nameless default",
        "is a switch",
        "takes any",
    ],
)
def test_an_effort_becomes_the_nearest_level_that_the_template_has(source, expected):
    model = model_of(source)
    levels = [model.rendered(tools=(), template_kwargs={"reasoning_effort": level}) for level in EFFORTS]
    assert " ".join(levels) == expected


def test_an_effort_of_the_templates_own_is_passed_on():
    model = model_of(CHECKED.replace("LEVELS", "['low', 'ultra']") + "{{ reasoning_effort }}")
    assert model.rendered(tools=(), template_kwargs={"reasoning_effort": "ultra"}) == "ultra"
    with pytest.raises(KTransformersError, match=r"no$"):
        model.prompt(template_kwargs={"reasoning_effort": "hyper"})


# As in Qwen3.8, GLM-5.3, and DeepSeek-V3.2.
SWITCHED = (
    "{% if enable_thinking is false %}off{% elif reasoning_effort | default('low') not in ['low', 'xhigh'] %}"
    "{{ raise_exception('no') }}{% else %}{{ reasoning_effort | default('usual') }}{% endif %}"
)
ALWAYS_ON = "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}"
OFF_BY_DEFAULT = turns(opening="{{ '<think>' if thinking_mode == 'thinking' else '</think>' }}")
NONE, ON, OFF = {"reasoning_effort": "none"}, {"enable_thinking": True}, {"enable_thinking": False}


def rendered_with(source, defaults, options, **fields):
    tokenizer = tokenizer_for(source)
    processor = ChatProcessor(tokenizer, [], len(tokenizer), template_kwargs=defaults)
    return tokenizer.decode(processor.chat_prompt(Chat(QUESTION, template_kwargs=options, **fields)).ids)


@pytest.mark.parametrize(
    ("source", "defaults", "options", "expected"),
    [
        (SWITCHED, NONE, {}, "off"),
        (SWITCHED, NONE, ON, "usual"),
        (SWITCHED, ON, NONE, "off"),
        (SWITCHED, {}, NONE | ON, "usual"),
        (ALWAYS_ON, {}, {}, "max"),
        (ALWAYS_ON, {}, OFF, "low"),
        (ALWAYS_ON, {}, OFF | {"reasoning_effort": "high"}, "high"),
        (ALWAYS_ON, OFF, ON, "max"),
    ],
)
def test_the_effort_agrees_with_the_switch(source, defaults, options, expected):
    assert rendered_with(source, defaults, options) == expected


@pytest.mark.parametrize(
    ("defaults", "options", "expected"),
    [
        ({}, {}, "<think>"),
        (OFF, {}, "<think>"),
        ({}, {"thinking": False}, "</think>"),
        ({}, {"thinking_mode": "chat"}, "</think>"),
        ({}, NONE, "</think>"),
    ],
)
def test_force_think_uses_the_switch_of_a_template_that_closes_the_reasoning(defaults, options, expected):
    assert rendered_with(OFF_BY_DEFAULT, defaults, options, force_think=True).endswith(f"assistant:{expected}")


def test_a_chats_options_win_over_the_servers():
    assert rendered_with("{{ first }} {{ second }}", {"first": 1, "second": 2}, {"second": 3}) == "1 3"


@pytest.mark.parametrize(
    ("end", "style", "expected"),
    [
        ("<|end|>\n", "special", ["</s>", "<|end|>"]),
        (" <|end|>", "added", ["</s>", "<|end|>"]),
        ("<|end_of_content|></s>", "special", ["</s>"]),  # calls may come between the two
        ("\n### ", "special", ["</s>"]),
    ],
)
def test_the_tokenizers_eos_and_the_end_of_a_turn_stop_an_answer(end, style, expected):
    tokenizer = model_of(turns(end=end), style).tokenizer
    assert ChatProcessor(tokenizer, [7], len(tokenizer)).stop_token_ids == {
        7,
        *tokenizer.convert_tokens_to_ids(expected),
    }


def test_a_template_that_never_ends_is_tried_only_once(monkeypatch):
    monkeypatch.setattr("ktransformers.chat.template.MAX_SECONDS", 0.2)
    renders = []
    monkeypatch.setattr("ktransformers.chat.template.render_chat", lambda *a: renders.append(a) or render_chat(*a))
    model = model_of("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}")
    assert len(renders) == 1
    with pytest.raises(KTransformersError, match="takes more than the limit"):
        model.prompt()
