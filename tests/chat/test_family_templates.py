"""The templates that we bring for DeepSeek-V3.2 and V4, whose maker publishes Python encoders instead.

To compare them with those, put the maker's encoding_dsv32.py and encoding_dsv4.py (of V4-Flash-0731 or later) into a
folder, with the first V4's as encoding_dsv4_preview.py, and name that folder in DEEPSEEK_ENCODERS. vLLM's and SGLang's
copies of V3.2's will not do: they have lost the blank lines of its description of tools.
"""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import hashlib
import json
import os
import random
import runpy
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np
import pytest
from jinja2 import TemplateError
from tokenizers import AddedToken

from ktransformers import KTransformersError, load_tokenizer
from ktransformers.chat.messages import Chat, Message, ToolCall
from ktransformers.chat.processor import ChatProcessor
from ktransformers.chat.reasoning import EFFORTS, thinking_kwargs
from ktransformers.loading.tokenizer import read_tokenizer
from ktransformers.weights.sources import ModelSource
from tests.chat.support import ARGUMENTS, QUESTION, TOOLS, FakeModel, ParsedOutput, tokenizer_for
from tests.chat.test_constraints import allows
from tests.chat.test_control_tokens import added_in, chat_with

BOS, EOS, USER, ASSISTANT = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"
CONFIGS = {  # by the name of the maker's encoder
    "dsv32": {"model_type": "deepseek_v32"},
    "dsv4": {"model_type": "deepseek_v4", "dspark_block_size": 5},
    "dsv4_preview": {"model_type": "deepseek_v4"},
}
# Of the prompts that the maker's encoders give for `conversations`.
DIGESTS = {"dsv32": "7d1be6775cff6976", "dsv4": "1e2f08b24ca6e796", "dsv4_preview": "a5a5b18bc97d4bae"}
TEXTS = ["Hi", " Zürich 🌍\n\n", '北京 "a\\b" {c} <d> & {{ e }}', "", "1"]
VALUES = [*TEXTS, 3, -2.5e-7, True, None, [], ["é", {"<a>": [None]}], {"b": 1, "a": "'"}]
FUNCTIONS = [
    {"name": "weather", "description": "Météo <b>", "parameters": TOOLS[0].parameters},
    {"name": "weather_now"},
]
THINKING = {"enable_thinking": True}
both = pytest.mark.parametrize("name", ["dsv32", "dsv4"])


def write_folder(folder, config, template=None):
    tokenizer = tokenizer_for(template, "plain")
    tokenizer.add_special_tokens({"bos_token": BOS, "eos_token": EOS})
    tokenizer.add_tokens([AddedToken(tag) for tag in (USER, ASSISTANT, "<think>", "</think>", "｜DSML｜")])
    tokenizer.save_pretrained(folder)
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


@cache
def tokenizer_of(name):
    with TemporaryDirectory() as folder:
        return load_tokenizer(write_folder(folder, CONFIGS[name]))


@cache
def model_of(name):
    return FakeModel(tokenizer_of(name))


def rendered(name, messages, add_generation_prompt=True, **options):
    apply = tokenizer_of(name).apply_chat_template
    return apply(messages, tokenize=False, add_generation_prompt=add_generation_prompt, **options).removeprefix(BOS)


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def conversations(name):
    """Messages, and the options of `apply_chat_template`."""
    generator, is_v4 = random.Random(0), name != "dsv32"

    def pick(*choices):  # only `random` gives the same numbers in every version of Python
        return choices[int(generator.random() * len(choices))]

    def offers():
        tools = [{"type": "function", "function": function} for function in FUNCTIONS[: pick(0, 0, 1, 2)]]
        return {"tools": tools or None, "response_format": pick(None, None, {"title": "Ü", "type": "object"})}

    def question(follows_results):
        developer = says("developer", "Search.", **offers())
        if pick(0, 0, 0, 0, 0, 1):
            return [developer]
        first = pick(*[[]] * 7, [says("user", pick(*TEXTS))], [developer])
        task = pick(*[None] * 9, "action", "query") if is_v4 and not (first or follows_results) else None
        return [*first, says("user", pick(*TEXTS), task=task)]

    def calls_and_results():
        functions = [
            {"name": "weather", "arguments": {key: pick(*VALUES) for key in "cüa"[: pick(0, 1, 3)]}}
            for _ in range(pick(1, 1, 2, 3))
        ]
        calls = [{"id": f"id{index}", "type": "function", "function": each} for index, each in enumerate(functions)]
        results = [says("tool", call["id"] + pick(*TEXTS), tool_call_id=call["id"]) for call in calls]
        answer = says("assistant", pick(None, *TEXTS), reasoning_content=pick(None, *TEXTS), tool_calls=calls)
        return [answer, *results[:: pick(1, -1)]]

    for _ in range(400):
        messages = [says("system", pick(*TEXTS))] * pick(0, 1) + [says("latest_reminder", "May")] * pick(0, 0, is_v4)
        for turns_left in reversed(range(pick(1, 2, 3))):
            messages += question(bool(messages) and messages[-1]["role"] == "tool")
            for _ in range(pick(0, 0, 1, 2)):
                messages += calls_and_results()
            # A user may also break in after the results.
            if pick(1, 1, messages[-1]["role"] != "tool") if turns_left else pick(0, 0, 1):
                messages.append(says("assistant", pick(*TEXTS), reasoning_content="Hm.\n"))
                messages += [says("system", "Later.")] * pick(0, 0, bool(turns_left))
        options = {"thinking_mode": pick("chat", "thinking"), "drop_thinking": pick(True, True, False), **offers()}
        if is_v4:
            options["reasoning_effort"] = pick(None, "high", "max")
        if any(message["role"] == "developer" for message in messages[:-1]):
            options["drop_thinking"] = False  # or the encoders would drop that message too, which we never do
        yield messages, options | {"add_generation_prompt": messages[-1]["role"] != "assistant"}


def digest(prompts):
    return hashlib.sha256(json.dumps(list(prompts)).encode()).hexdigest()[:16]


@pytest.mark.parametrize("name", CONFIGS)
def test_the_prompts_are_those_recorded_from_the_makers_encoder(name):
    assert digest(rendered(name, messages, **options) for messages, options in conversations(name)) == DIGESTS[name]


@pytest.mark.full
@pytest.mark.skipif("DEEPSEEK_ENCODERS" not in os.environ, reason="needs the maker's encoders in DEEPSEEK_ENCODERS")
@pytest.mark.parametrize("name", CONFIGS)
def test_the_prompts_are_those_of_the_makers_encoder(name):
    encode = runpy.run_path(f"{os.environ['DEEPSEEK_ENCODERS']}/encoding_{name}.py")["encode_messages"]

    def makers(messages, tools, response_format, add_generation_prompt, **options):
        """It takes tools and the schema in a system message, and arguments as text."""
        messages = json.loads(json.dumps(messages))
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        if messages[0]["role"] != "system":
            messages.insert(0, says("system", ""))
        messages[0] |= {"tools": tools, "response_format": response_format}
        return encode(messages, **options).removeprefix(BOS)

    prompts = []
    for messages, options in conversations(name):
        prompts.append(makers(messages, **options))
        assert rendered(name, messages, **options) == prompts[-1], (messages, options)
    assert digest(prompts) == DIGESTS[name]


@both
def test_earlier_reasoning_is_dropped_and_thinking_is_off_by_default(name):
    chat = [says("system", "S"), says("user", "Q"), says("assistant", "A", reasoning_content="R"), says("user", "Z")]
    start = f"S{USER}Q{ASSISTANT}</think>A{EOS}{USER}Z"
    assert rendered(name, chat) == f"{start}{ASSISTANT}</think>"
    assert rendered(name, chat, add_generation_prompt=False) == start
    for switch in ({"thinking": True}, THINKING, {"thinking_mode": "thinking"}):
        assert rendered(name, chat, **switch) == f"{start}{ASSISTANT}<think>"
    assert rendered(name, chat[:3], False, continue_final_message=True, **THINKING).endswith("<think>R</think>A")


@both
def test_a_chat_that_the_encoder_would_garble_keeps_its_turns(name):
    parts = [{"type": "text", "text": "Q"}, {"type": "text", "text": "R"}]
    chat = [says("system", "S"), says("system", "T"), says("user", parts), says("system", "U")]
    chat += [says("assistant", "A"), says("assistant", "B")]
    opening = f"{ASSISTANT}</think>"
    assert rendered(name, chat) == f"S\n\nT\n\nU{USER}Q\n\nR{opening}A{EOS}{opening}B{EOS}{opening}"


@both
def test_an_earlier_developer_message_is_kept(name):
    assert "Search." in rendered(name, [says("developer", "Search."), says("user", "Q")], **THINKING)


@both
@pytest.mark.parametrize(
    ("message", "options", "cause"),
    [
        (says("root", "Q"), {}, "has no role root"),
        (says("user", [{"type": "image"}]), {}, "only text, not image"),
        (says("user", "Q"), {"thinking_mode": "on"}, "must be thinking or chat, not on"),
        (says("assistant", "", tool_calls=[{"function": {"name": "f", "arguments": "{}"}}]), {}, "json.loads"),
    ],
)
def test_bad_input_is_named(name, message, options, cause):
    with pytest.raises(TemplateError, match=cause):
        rendered(name, [message], **options)


@pytest.mark.full(but=["dsv4"])
@both
def test_calls_are_parsed_enforced_and_kept_as_the_model_wrote_them(name):
    model, calls = model_of(name), [("weather", ARGUMENTS), ("weather_now", {})]
    tool_calls = [{"name": tool, "arguments": arguments} for tool, arguments in calls]
    message = says("assistant", "", reasoning_content="Hm.", tool_calls=tool_calls)
    said = rendered(name, [says("user", "Q"), message], False, **THINKING).partition("<think>")[2].removesuffix(EOS)
    answer = model.parse(said, template_kwargs=THINKING)
    assert (answer.reasoning, answer.content, answer.decoded) == ("Hm.", "", calls)
    strict = [replace(tool, is_strict=True) for tool in TOOLS]
    assert allows(model, model.prompt(tools=strict, tool_choice="required", template_kwargs=THINKING), said)

    made = [ToolCall(f"id{index}", *call) for index, call in enumerate(answer.calls)]
    results = [Message("tool", call.name, call_id=call.id) for call in reversed(made)]
    history = [*QUESTION, Message("assistant", reasoning="Hm.", tool_calls=made), *results]
    first, second = (model.rendered(chat, template_kwargs=THINKING) for chat in (QUESTION, history))
    assert second.removeprefix(first + said + EOS) == {
        "dsv32": "\n\n<function_results>\n<result>weather</result>\n<result>weather_now</result>\n"
        "</function_results>\n\n<think>",
        "dsv4": f"{USER}<tool_result>weather</tool_result>\n\n<tool_result>weather_now</tool_result>{ASSISTANT}<think>",
    }[name]  # fmt: skip
    assert model.parse("Sun.", tools=()) == ParsedOutput("Sun.")


@pytest.mark.full(but=["dsv4"])
@both
def test_text_stays_text(name):
    model, text = model_of(name), "".join(tokenizer_of(name).get_added_vocab())

    def tokens(**fields):
        return added_in(model, model.prompt(**fields).ids)

    for place in ("result", "description"):
        assert tokens(**chat_with(text, place)) == tokens(**chat_with("x", place))
    assert tokens(**chat_with(BOS + EOS + USER + ASSISTANT, "user")) == tokens(**chat_with("x", "user"))
    assert tokens(schema={"title": text}) == tokens()
    assert f'schema to reply:\n{{"title": "{text}"}}{USER}' in model.rendered(schema={"title": text})


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "expected"),
    [("dsv4", "- - - Absolute Absolute Beyond Beyond"), ("dsv4_preview", "- - - - - Absolute Absolute")],
)
def test_an_effort_becomes_one_of_the_checkpoints_own(name, expected):
    prompts = [model_of(name).rendered(tools=(), template_kwargs=thinking_kwargs(level)) for level in EFFORTS]
    assert " ".join(prompt.partition("Effort: ")[2].partition(" ")[0] or "-" for prompt in prompts) == expected
    assert [prompt.endswith("</think>") for prompt in prompts] == [level == "none" for level in EFFORTS]


@pytest.mark.full
def test_a_schema_that_is_too_deep_to_show_is_named():
    schema = {}
    for _ in range(900):
        schema = {"items": schema}
    with pytest.raises(KTransformersError, match="the response's schema: it is nested more deeply"):
        model_of("dsv4").prompt(schema=schema)


@pytest.mark.full
@pytest.mark.parametrize("default", [{"thinking": True}, THINKING, {"thinking_mode": "thinking"}])
def test_a_requests_switch_wins_over_the_servers_under_any_name(default):
    tokenizer = tokenizer_of("dsv32")
    processor = ChatProcessor(tokenizer, (), len(tokenizer), template_kwargs=default)
    switches = [{}, {"thinking": False}, {"enable_thinking": False}, {"thinking_mode": "chat"}]
    ends = [processor.chat_prompt(Chat(QUESTION, template_kwargs=switch)).ids[-1] for switch in switches]
    assert tokenizer.convert_ids_to_tokens(ends) == ["<think>", *["</think>"] * 3]


@pytest.mark.full
@pytest.mark.parametrize(("architecture", "name"), [("deepseek32", "dsv32"), ("deepseek4", "dsv4")])
def test_a_lone_gguf_gets_it_by_its_architecture(tmp_path, architecture, name):
    writer = gguf.GGUFWriter(path := tmp_path / "model.gguf", architecture)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", BOS, EOS, "a"])
    writer.add_token_types([gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, gguf.TokenType.NORMAL])
    writer.add_tensor("token_embd.weight", np.zeros((4, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for source in (path, tmp_path):
        assert load_tokenizer(source).chat_template == tokenizer_of(name).chat_template


def test_it_is_only_for_a_source_of_its_family_that_has_no_template(tmp_path):
    own = write_folder(tmp_path / "own", CONFIGS["dsv4"], "own")
    assert load_tokenizer(own).chat_template == "own"
    assert load_tokenizer(write_folder(tmp_path / "other", {"model_type": "deepseek_v3"})).chat_template is None
    bare = ModelSource(str(write_folder(tmp_path / "bare", CONFIGS["dsv4"])))
    assert read_tokenizer(bare, chat_template="user's").chat_template == "user's"
