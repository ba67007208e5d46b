"""Reading calls, from scripted output."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import ast
import json
import random

import pytest

from ktransformers.chat.messages import ArgumentsDelta, Tool, ToolCallStart
from tests.chat.support import ARGUMENTS, BARE_VALUES, MARKER, STYLES, TAGGED, TEMPLATES, ParsedOutput, fake_model, read

CALLS = [("weather", ARGUMENTS), ("weather_now", {})]
OSLO = [("weather", {"city": "Oslo"})]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", TAGGED)
def test_what_the_template_writes_is_parsed_back(name, style):
    model = fake_model(name, style)
    answer = model.parse(model.output_for("Let me look.", CALLS, "Hm."))
    assert (answer.reasoning, answer.content, answer.decoded) == ("Hm.", "Let me look.", CALLS)


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize("after", ["", "</think>", "\n</think>\n\n"])
def test_a_call_before_the_reasoning_is_closed(name, after):
    model = fake_model(name)
    answer = model.parse("Hm.\n" + model.output_for(calls=OSLO) + after, force_think=True)
    assert (answer.reasoning, answer.content, answer.decoded) == ("Hm.", "", OSLO)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_cut_off_anywhere_leaks_no_marker_and_is_whole_or_visibly_not(name):
    model, arguments = fake_model(name), {"city": "Oslo", "days": 31}
    prompt, ids = model.prompt(), model.encode(model.output_for(calls=[("weather", arguments)]))
    for end in range(len(ids) + 1):
        said, answer = model.tokenizer.decode(ids[:end]), read(prompt, ids[:end])
        everything = answer.content + "".join(name + text for name, text in answer.calls)
        assert not MARKER.search(everything.replace("｜DSML｜", ""))
        assert all(word in everything for word in ("weather", "Os", "Oslo", "31") if word in said)
        for _, text in answer.calls:
            assert not text.endswith("}") or json.loads(text) == arguments


@pytest.mark.full(but=["hermes", "qwen-xml", "deepseek-v3", "harmony"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_scrambled_output_never_raises_and_does_not_depend_on_its_tokens(name):
    model, generator = fake_model(name), random.Random(0)
    said = model.output_for("" if name == "harmony" else "Look.", CALLS, "Hm.")
    for _ in range(60):
        text = said
        for _ in range(generator.randint(1, 4)):
            start, source = generator.randrange(len(text)), generator.randrange(len(said))
            inserted = said[source : source + generator.choice([0, 1, 20])]
            text = text[:start] + inserted + text[start + generator.choice([0, 1, 12]) :]
        model.parse(text)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("arguments", [{"city": "a line\n" * 300}, {"hours": [{"at": "noon"}] * 150}])
def test_long_arguments_stream_and_little_is_kept(name, arguments):
    model = fake_model(name)
    detokenizer, deltas = model.prompt().new_detokenizer(), []
    for token in model.encode(model.output_for(calls=[("weather", arguments)])):
        deltas += detokenizer.feed(token)
        assert len(detokenizer._scanner._text) < 100  # which is why the time is linear
    assert ParsedOutput.of(deltas + detokenizer.finish()).decoded == [("weather", arguments)]
    assert max(len(delta.text) for delta in deltas if isinstance(delta, ArgumentsDelta)) < 50


@pytest.mark.parametrize("name", TAGGED)
def test_one_call_ends_the_answer_unless_calls_may_be_parallel(name):
    model = fake_model(name)
    detokenizer = model.prompt(parallel_tool_calls=False).new_detokenizer()
    deltas = [delta for token in model.encode(model.output_for(calls=CALLS)) for delta in detokenizer.feed(token)]
    assert detokenizer.is_stopped
    assert ParsedOutput.of(deltas + detokenizer.finish()).decoded == CALLS[:1]


@pytest.mark.parametrize("name", TAGGED)
def test_a_result_that_the_model_makes_up_ends_the_answer(name):
    model, invention = fake_model(name), "<tool_response>Sunny"
    answer = model.parse(f"{model.output_for(calls=OSLO)}\n{invention}")
    assert (answer.content, answer.decoded) == ("", OSLO)
    assert model.parse(invention).content == invention


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_call_is_reported_when_none_is_wanted(name):
    model = fake_model(name)
    answer = model.parse(model.output_for(calls=OSLO), tool_choice="none")
    assert not answer.calls
    assert "Oslo" in answer.content
    assert not MARKER.search(answer.content)


def test_ids_differ_between_calls_and_choices():
    model = fake_model("kimi")
    prompt, ids = model.prompt(), model.encode(model.output_for(calls=CALLS))
    deltas = [
        delta
        for detokenizer in (prompt.new_detokenizer(), prompt.new_detokenizer())
        for token in ids
        for delta in detokenizer.feed(token)
    ]
    assert len({delta.id for delta in deltas if isinstance(delta, ToolCallStart)}) == 4


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("hermes", '<tool_call>{"arguments":{"city":"Oslo"},"name":"weather"}</tool_call>'),
        ("hermes", '<tool_call>\n{\n "id": 1, "name" : "weather",\n "parameters": {"city": "Oslo"}\n}\n</tool_call>\n'),
        ("hermes", '<tool_call>{"name": "weather", "arguments": "{\\"city\\": \\"Oslo\\"}"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}\n</tool_call>'),
        ("hermes", '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}'),
        ("granite", '<|tool_call|> [\n  {"arguments": {"city": "Oslo"}, "name": "weather"}\n]'),
        ("granite", '<|tool_call|>{"name": "weather", "arguments": {"city": "Oslo"}}'),
        ("granite", '<tool_call>[{"arguments": {"city": "Oslo"}, "name": "weather"}]'),
        ("qwen-xml", "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"),
        ("qwen-xml", "<tool_call><function=weather><parameter=city>Oslo</parameter></function></tool_call>"),
        ("qwen-xml", "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</function>\n</tool_call>"),
        ("glm-4.7", "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>"),
        ("kimi", '<|tool_call_begin|> weather:12 <|tool_call_argument_begin|> {"city": "Oslo"} <|tool_call_end|>'),
        ("gemma", '<|tool_call>call:weather{ <|"|>city<|"|>: <|"|>Oslo<|"|>, }<tool_call|>'),
        ("gemma", '<|tool_call>call:weather{"city": "Oslo"}<tool_call|>'),
        ("gemma", "<|tool_call>call:weather{city:Oslo}"),
        ("lfm", '<|tool_call_start|>[\n weather(city = "Oslo",),\n]<|tool_call_end|>'),
        ("lfm", "<|tool_call_start|>weather(city='''Oslo''')<|tool_call_end|>"),
        ("lfm", '<|tool_call_start|>[{"name": "weather", "arguments": {"city": "Oslo"}}]<|tool_call_end|>'),
        ("harmony", '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslo"}'),
        ("harmony", '<|channel|>analysis to=functions.weather code<|message|>{"city":"Oslo"}'),
    ],
)
def test_other_ways_in_which_models_write_a_call(name, said):
    answer = fake_model(name).parse(said)
    assert (answer.content, answer.decoded) == ("", OSLO)


@pytest.mark.parametrize(
    ("name", "said", "expected"),
    [
        ("hermes", "<tool_call>\nweather(Oslo)\n</tool_call>", ParsedOutput("weather(Oslo)")),
        ("hermes", '<tool_call>{"city": "Oslo"}</tool_call> Done.', ParsedOutput('{"city": "Oslo"} Done.')),
        ("hermes", '<tool_call>{"name": "other"}</tool_call>', ParsedOutput(calls=[("other", "{}")])),
        ("hermes", '<tool_call>{"name": "a", "arguments": {"b": c</tool_call>', ParsedOutput(calls=[("a", '{"b": c')])),
        ("hermes", '<tool_call>{"name": "a", "arguments": {"b}}</tool_call>\n', ParsedOutput(calls=[("a", '{"b}}')])),
        ("hermes", '<tool_call>{"name": "a", "arguments": "\\ud83c"}', ParsedOutput(calls=[("a", "\ufffd")])),
        ("glm-4.5", "The <tool_call> tag opens a call.", ParsedOutput("The  tag opens a call.")),
        (
            "minimax",
            'In XML: <parameter name="a">1</parameter>',
            ParsedOutput('In XML: <parameter name="a">1</parameter>'),
        ),
        ("gemma", '<|tool_call>call:a{b:<|"|>c}<tool_call|>', ParsedOutput(calls=[("a", '{"b": "c}')])),
        ("gemma", "<|tool_call>call:a{b:,c:1}<tool_call|>", ParsedOutput(calls=[("a", '{"b": ,c:1}')])),
        ("lfm", "<|tool_call_start|>[a('b')]<|tool_call_end|>", ParsedOutput(calls=[("a", '{"b")]')])),
        ("lfm", "<|tool_call_start|>I cannot.<|tool_call_end|>", ParsedOutput("I cannot.")),
        ("harmony", "No header.", ParsedOutput("No header.")),
        ("harmony", "<|channel|>final Hello", ParsedOutput("Hello")),
        (
            "harmony",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>fin",
            ParsedOutput("", "Hm."),
        ),
    ],
)
def test_malformed_output_is_kept_without_its_markers(name, said, expected):
    assert fake_model(name).parse(said) == expected


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name != "minimax-m3"])  # which has no JSON
def test_a_string_in_json_may_hold_the_formats_own_markers(name):
    model = fake_model(name)
    markers = model.output_for(calls=OSLO).replace('<|"|>', "")  # Gemma has no escape for its quote
    calls = [("weather", {"hours": [{"at": markers + "</think><|end|>"}]})]
    assert model.parse(model.output_for(calls=calls)).decoded == calls


def test_harmony_has_reasoning_and_content_before_a_call():
    model = fake_model("harmony")
    said = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>analysis<|message|>So.<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>Let me look.<|end|><|start|>assistant"
    )
    answer = model.parse(said + model.output_for(calls=[CALLS[0]]))
    assert (answer.reasoning, answer.content, answer.decoded) == ("Hm.\n\nSo.", "Let me look.", CALLS[:1])
    assert model.parse(model.output_for("Hi!", reasoning="Hm."), tools=()) == ParsedOutput("Hi!", "Hm.")


@pytest.mark.parametrize(
    "literal",
    [
        r"'it\'s \"a\\b\"\n\t\x41\u00e9\U0001f30d'",
        '"""two\n"lines" """',
        "''",
        "[1, -2.5e-07, (True, None), [], {'a': {\"b\": 'c'}},]",
    ],
)
def test_a_python_literal_is_read_as_python_does(literal):
    answer = fake_model("lfm").parse(f"<|tool_call_start|>[set(a={literal}, b={literal})]<|tool_call_end|>")
    expected = json.loads(json.dumps(ast.literal_eval(literal)))
    assert answer.decoded == [("set", {"a": expected, "b": expected})]


@pytest.mark.parametrize("text", ["it's", "print('a', 'b')", "d['a']", "two\nlines", r"\d+\xz\U99999999"])
def test_a_python_string_that_lacks_its_escapes_is_taken_as_it_is(text):
    answer = fake_model("lfm").parse(f"<|tool_call_start|>[set(a='{text}', b='{text}')]<|tool_call_end|>")
    assert answer.decoded == [("set", {"a": text, "b": text})]


def test_literals_may_be_nested_to_any_depth():
    model, lists = fake_model("gemma"), "[" * 2000 + "]" * 2000
    answer = read(model.prompt(), model.encode(f"<|tool_call>call:set{{a:{lists}}}<tool_call|>"))
    assert answer.calls == [("set", f'{{"a": {lists}}}')]


LONG = "long " * 20
NULLABLE = {"anyOf": [{"type": "string"}, {"type": "null"}]}


@pytest.mark.parametrize("name", BARE_VALUES)
@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, f'["{LONG}"]', f'["{LONG}"]'),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/text"}, "1", "1"),
        ({"$ref": "#/$defs/loop"}, "1", 1),
        ({"type": "number"}, "-1.5e3", -1500.0),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, LONG, LONG),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, f"{{'a': ['{LONG}', None]}}", {"a": [LONG, None]}),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "array"]}, f"[{LONG}", f"[{LONG}"),
        ({"type": ["string", "array"]}, f'["{LONG}"]', [LONG]),
        (NULLABLE, "null", None),
        (NULLABLE, "12", "12"),
        (NULLABLE, f"null {LONG}", f"null {LONG}"),
        ({}, "12", 12),
        ({"type": {"not": "a type"}, "anyOf": 3}, "twelve", "twelve"),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(name, schema, text, expected):
    model = fake_model(name)
    definitions = {"text": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}
    tool = Tool("set", parameters={"properties": {"value": schema}, "$defs": definitions})
    assert model.parse(model.output_for(calls=[("set", {"value": text})]), tools=[tool]).decoded == [
        ("set", {"value": expected})
    ]
