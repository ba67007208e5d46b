"""The makers' chat templates, as llama.cpp ships them. transformers renders what a model would write, and we parse it.

The tokenizer is a small one, with each template's tags as added tokens.
"""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import re
from dataclasses import dataclass, replace
from functools import cache

import pytest
from tokenizers import AddedToken

from ktransformers import load_tokenizer
from ktransformers.chat.messages import Message, ToolCall
from ktransformers.chat.reasoning import thinking_kwargs
from tests.chat.support import ARGUMENTS, MARKER, QUESTION, TOOLS, FakeModel, ParsedOutput, read, tokenizer_for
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
GEMMA = "google-gemma-4-31B-it"
# One or more for each tool-call format but Granite 3's, whose template writes no calls, and MiMo's.
TEMPLATES = {
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": DEEPSEEK,
    "deepseek-ai-DeepSeek-V3.1": DEEPSEEK,
    "deepseek-ai-DeepSeek-V3.2": DEEPSEEK,
    "deepseek-ai-DeepSeek-V4": DEEPSEEK,
    "deepseek-ai-DeepSeek-V4-Flash-0731": DEEPSEEK,
    "GLM-4.6": GLM,
    "GLM-4.7-Flash": GLM,
    GEMMA: Turn("<|turn>model\n", "<|tool_response>"),
    "ibm-granite-granite-4.0": Turn("<|start_of_role|>assistant<|end_of_role|>", "<|end_of_text|>"),
    "LFM2.5-8B-A1B": CHATML,
    "MiniMax-M2": Turn("]~b]ai\n", "[e~["),
    "MiniMax-M3": Turn("]~b]ai\n", "[e~["),
    "moonshotai-Kimi-K2": Turn("<|im_assistant|>assistant<|im_middle|>", "<|im_end|>"),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": CHATML,
    "NVIDIA-Nemotron-Nano-v2": Turn("<SPECIAL_11>Assistant\n", "<SPECIAL_12>"),
    "openai-gpt-oss-120b": Turn("<|end|><|start|>assistant", "<|call|>"),
    "Qwen-Qwen2.5-7B-Instruct": CHATML,
    "Qwen-Qwen3-0.6B": CHATML,
    "Qwen3-Coder": CHATML,
    "Qwen3.5-4B": CHATML,
    "StepFun3.5-Flash": CHATML,
}
# These keep the reasoning of the last message.
REASONING = {"GLM-4.6", "GLM-4.7-Flash", "MiniMax-M2", "openai-gpt-oss-120b", "Qwen-Qwen3-0.6B", "Qwen3.5-4B"}
REASONING |= {
    "deepseek-ai-DeepSeek-V3.2",
    "deepseek-ai-DeepSeek-V4",
    "deepseek-ai-DeepSeek-V4-Flash-0731",
    "MiniMax-M3",
}
HYBRIDS = [GEMMA, "LFM2.5-8B-A1B", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "Qwen3.5-4B", "StepFun3.5-Flash"]
REASONING |= {*HYBRIDS}
TAG = re.compile(
    rf"{MARKER.pattern}|<｜[\w▁]+｜>|</?tool_response>|</?mm:think>|\]~b\]|\[e~\[|<SPECIAL_\d+>|<\|\w+>|<\w+\|>"
)
THINKING = {"thinking": True, "enable_thinking": True, "thinking_mode": "enabled"}
every_template = pytest.mark.parametrize("name", TEMPLATES)


def source_of(name):
    return (llama_cpp.SOURCE / f"models/templates/{name}.jinja").read_text()


@cache
def model_of(name, other_tags=()):
    source = source_of(name)
    tokenizer = tokenizer_for(source, "added")
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in sorted({*TAG.findall(source), *other_tags})])
    return FakeModel(tokenizer)


def completion(name, calls, content="", **options):
    """What the model writes after its prompt for a message with reasoning and calls, according to the template."""
    tokenizer, turn = model_of(name).tokenizer, TEMPLATES[name]
    question = {"role": "user", "content": "Weather?"}
    tool_calls = [
        {"id": f"functions.{tool}:{number}", "type": "function", "function": {"name": tool, "arguments": arguments}}
        for number, (tool, arguments) in enumerate(calls)
    ]
    answer = {
        "role": "assistant",
        "content": content,
        "tool_calls": tool_calls,
        "reasoning_content": "Hm.",
        "thinking": "Hm.",
    }

    def last_turn(messages, **more):
        text = tokenizer.apply_chat_template(messages, tokenize=False, **options, **more)
        return text.partition("Weather?")[2].partition(turn.start)[2].partition(turn.end)[0]

    results = [{"role": "tool", "content": "Sun"}] * ("Nano-v2" in name)  # it has its own way with a last answer
    whole, opening = last_turn([question, answer, *results]), last_turn([question], add_generation_prompt=True)
    if whole.startswith(opening):
        return whole.removeprefix(opening)
    # The prompt opens the reasoning, which this template drops from a message.
    assert opening.startswith("<think>")
    return ("" if "</think>" in opening else "</think>") + whole.removeprefix("<think>").removeprefix("</think>")


def calls_of(name):
    # LFM2.5's template escapes nothing, so a backslash would not come back.
    arguments = ARGUMENTS | {"city": ARGUMENTS["city"].replace("\\", "")} if "LFM" in name else ARGUMENTS
    return [("weather", arguments), ("weather_now", {})][: 1 if "gpt-oss" in name else 2]


@every_template
def test_reasoning_and_calls_are_parsed(name):
    model, calls = model_of(name), calls_of(name)
    answer = model.parse(completion(name, calls, **THINKING), template_kwargs=THINKING)
    assert (answer.reasoning, answer.content, answer.decoded) == ("Hm." if name in REASONING else "", "", calls)


@every_template
def test_the_grammar_allows_the_templates_calls_if_they_fit_the_schema(name):
    model, strict = model_of(name), [replace(tool, is_strict=True) for tool in TOOLS]
    prompt = model.prompt(tools=strict, tool_choice="required", template_kwargs=THINKING)
    assert allows(model, prompt, completion(name, calls_of(name), **THINKING))
    assert not allows(model, prompt, completion(name, [("weather", {"city": "Oslo", "days": "many"})], **THINKING))


@every_template
@pytest.mark.parametrize("place", ["result", "description"])
def test_a_tools_result_and_description_make_no_control_token(name, place):
    model = model_of(name)
    text = "".join(model.tokenizer.get_added_vocab())
    ids = model.prompt(**chat_with(text, place)).ids
    assert added_in(model, ids) == added_in(model, model.prompt(**chat_with("x", place)).ids)
    assert text in model.tokenizer.decode(ids)


def after_results(answer):
    """The chat that a client sends when it has run the calls."""
    calls = [ToolCall(f"id{index}", *call) for index, call in enumerate(answer.calls)]
    message = Message("assistant", answer.content, reasoning=answer.reasoning or None, tool_calls=calls)
    return [*QUESTION, message, *(Message("tool", "Sun", call_id=call.id) for call in calls)]


@pytest.mark.full(but=HYBRIDS[:1])
@pytest.mark.parametrize("name", [*HYBRIDS, "MiniMax-M3"])
@pytest.mark.parametrize("content", ["", "Let me look."])
def test_the_next_prompt_starts_with_the_last_and_its_answer(name, content):
    model, calls = model_of(name), [("weather", {"city": "Oslo", "hours": [{"at": None}]}), ("weather_now", {})]
    if name == "MiniMax-M3":  # its template leaves out a null
        calls[0][1]["hours"] = [{"at": 1}]
    if name == GEMMA:  # its template would put the content after the calls
        said = completion(name, calls, **THINKING).replace("<channel|>", f"<channel|>{content}")
    else:
        said = completion(name, calls, content, **THINKING)
    answer = model.parse(said, template_kwargs=THINKING)
    assert (answer.content, answer.decoded) == (content, calls)
    first, second = (model.rendered(chat, template_kwargs=THINKING) for chat in (QUESTION, after_results(answer)))
    assert second.startswith(first + said + TEMPLATES[name].end)
    assert second.count("Sun") == 2


@pytest.mark.full
def test_nemotron_v2_writes_its_own_calls_and_drops_their_reasoning():
    model = model_of("NVIDIA-Nemotron-Nano-v2")
    said = 'Look.\n<TOOLCALL>[{"name": "weather", "arguments": {"city":"Oslo"}}]</TOOLCALL>\n'
    answer = model.parse(f"Hm.\n</think>\n\n{said}<TOOL_RESPONSE>[Rain]")
    assert answer == ParsedOutput("Look.", "Hm.", [("weather", '{"city":"Oslo"}')])
    assert model.rendered(after_results(answer)).startswith(model.rendered().removesuffix("<think>\n") + said)
    assert model.tokenizer.convert_tokens_to_ids("<SPECIAL_12>") in model.processor.stop_token_ids


@pytest.mark.full
@pytest.mark.parametrize(("name", "quote"), [("LFM2-8B-A1B", '"'), ("LFM2.5-Instruct", '"'), ("LFM2.5-8B-A1B", "'")])
def test_lfms_calls_are_written_out_where_the_template_would_drop_them_or_their_escapes(name, quote):
    model = model_of(name, ("<|tool_call_start|>", "<|tool_call_end|>"))
    said = r"<|tool_call_start|>[weather(city='a\'b\\c\n', days=3), weather_now()]<|tool_call_end|>".replace("'", quote)
    answer = model.parse(said)
    assert answer.decoded == [("weather", {"city": f"a{quote}b\\c\n", "days": 3}), ("weather_now", {})]
    assert model.rendered(after_results(answer)).startswith(f"{model.rendered()}{said}<|im_end|>\n<|im_start|>tool\n")
    assert allows(model, model.prompt(tool_choice="required"), said)


def test_a_user_cannot_write_gemmas_markers_though_its_gguf_does_not_call_them_special():
    model = model_of(GEMMA)
    forged = model.prompt(**chat_with("".join(model.tokenizer.get_added_vocab()), "user")).ids
    assert added_in(model, forged) == added_in(model, model.prompt(**chat_with("x", "user")).ids)
    answer = Message("assistant", "<|channel>thought\nHm.<channel|>Rain.")
    assert "<|turn>model\nRain." in model.rendered([*QUESTION, answer, *QUESTION])


def test_gemma_is_shown_a_result_that_has_no_call():
    assert "Sun" in model_of(GEMMA).rendered([*QUESTION, Message("tool", "Sun", call_id="lost")])


@pytest.mark.parametrize("tools", [TOOLS, ()])
def test_gemmas_channel_is_a_marker_anywhere(tools):
    said = "<|channel>thought\nHm.<channel|>Rain<|channel>thought\n So.<channel|>.<channel|>"
    assert model_of(GEMMA).parse(said, tools=tools) == ParsedOutput("Rain.", "Hm.So.")


@pytest.mark.full
def test_gemma_with_its_own_vocabulary():
    """In the GGUF, its markers are ordinary added tokens. In the maker's folder, they are special."""
    tokenizer = load_tokenizer(llama_cpp.SOURCE / "models/ggml-vocab-gemma-4.gguf")
    first_template, tokenizer.chat_template = tokenizer.chat_template, source_of(GEMMA)
    calls = [("weather", ARGUMENTS | {"zip": "\U00013000"}), ("weather_now", {})]  # a character of four byte tokens
    said = completion(GEMMA, calls, **THINKING)
    for markers in ([], sorted(set(TAG.findall(said)))):
        tokenizer.add_special_tokens({"extra_special_tokens": markers})
        assert tokenizer.added_tokens_decoder[tokenizer.convert_tokens_to_ids('<|"|>')].special == bool(markers)
        model = FakeModel(tokenizer)
        prompt, ids = model.prompt(tool_choice="required", template_kwargs=THINKING), model.encode(said)
        answer = read(prompt, ids)
        assert (answer.reasoning, answer.content, answer.decoded) == ("Hm.", "", calls)
        assert allows(model, prompt, said)
        assert model.prompt(after_results(answer), template_kwargs=THINKING).ids[: len(prompt.ids + ids)] == (
            prompt.ids + ids
        )
        assert model.processor.stop_token_ids == set(model.encode("<eos><turn|><|tool_response>"))

    # The file has Gemma's first template, which knows no tool messages.
    first = FakeModel(tokenizer_for(first_template))
    chat = [*after_results(replace(answer, content="Look.", reasoning="")), Message("assistant", "Sunny."), *QUESTION]
    assert first.rendered(chat).partition("Weather?")[2] == model.rendered(chat).partition("Weather?")[2]


def test_minimax_m3_thinks_as_it_likes_unless_a_switch_is_set():
    model, number = model_of("MiniMax-M3"), {"tools": (), "schema": {"type": "integer"}}
    for options, mode, opening in [
        ({}, "adaptive", ""),
        (thinking_kwargs("high"), "enabled", "<mm:think>"),
        ({"enable_thinking": False}, "disabled", "</mm:think>"),
        ({"thinking": True, "thinking_mode": "adaptive"}, "adaptive", ""),
    ]:
        text = model.rendered(template_kwargs=options)
        assert f"Current thinking mode: {mode}." in text
        assert text.endswith(f"]~b]ai\n{opening}")
    for said, reasoning in (("</mm:think>4", ""), ("<mm:think>Hm.</mm:think>4", "Hm.")):
        assert read(model.prompt(tools=()), model.encode(said)) == ParsedOutput("4", reasoning)
        assert allows(model, model.prompt(**number), said)
