"""MiniMax-M3's arguments are nested elements, whose types only the schema tells. jsonschema judges the grammar."""

import jsonschema
import pytest

from ktransformers import KTransformersError
from ktransformers.chat.messages import Tool
from tests.chat.support import NS, fake_model, read
from tests.chat.test_constraints import allows, random_output
from tests.chat.test_literal_grammars import CASES, INTEGER, prompt_for
from tests.chat.test_schema_limits import LARGE, TEXT, Task, fields

NAME = "minimax-m3"
LIST, OBJECT = {"type": "array"}, {"type": "object"}
# In each, some text could be read as a value of another type, which would not fit.
AMBIGUOUS = {
    "empty": ({"anyOf": [TEXT | {"minLength": 1}, LIST | {"items": INTEGER}]}, ["a", [1]]),
    "item": ({"anyOf": [fields({"item": INTEGER}), LIST | {"items": {"type": "boolean"}}]}, [[True], []]),
    "branches": (
        {"anyOf": [fields({"a": TEXT, "b": {"const": 1}}), fields({"a": {"enum": [5, True]}, "b": {"const": 2}})]},
        [{"a": "x", "b": 1}, {"a": 5, "b": 2}, {"a": "x", "b": 2}],
    ),
    "nulls": (LIST | {"items": {"type": ["integer", "null"]}}, [[1, None], ["a"]]),
    "tags as keys": (fields({"invoke": fields({"tool_call": TEXT, "item": TEXT})}), []),
}


def parsed(body, schema):
    said = f'NS<tool_call>\nNS<invoke name="set">{body}NS</invoke>\nNS</tool_call>'.replace("NS", NS)
    answer = fake_model(NAME).parse(said, tools=[Tool("set", parameters={"properties": {"a": schema}})])
    assert not answer.content
    return answer.decoded[0][1]


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        (LIST | {"items": TEXT}, "NS<item>1NS</item>NS<item> NS</item>", ["1", " "]),
        (LIST | {"prefixItems": [TEXT], "items": INTEGER}, "NS<item>1NS</item>NS<item>1NS</item>", ["1", 1]),
        (LIST | {"items": fields({"zip": TEXT})}, "\n NS<item>\n NS<zip>1NS</zip>\nNS</item>\n", [{"zip": "1"}]),
        (OBJECT | {"additionalProperties": TEXT}, "NS<a b>trueNS</a b>", {"a b": "true"}),
        (OBJECT, "NS<item>1NS</item>", {"item": 1}),
        (OBJECT, "NS<invoke>NS<a>1NS</a>NS</invoke>", {"invoke": {"a": 1}}),
        ({}, "NS<item>NS<item>1NS</item>NS</item>NS<item>xNS</item>", [[1], "x"]),
        ({}, "NS<item>milkNS</item>NS<count>2NS</count>", {"item": "milk", "count": 2}),
        (LIST, "", []),
        (OBJECT, "\n", {}),
        ({"type": ["integer", "null"]}, "", None),
        ({}, "", ""),
        (TEXT, "<b>]</b></a>]<", "<b>]</b></a>]<"),
    ],
)
def test_the_schema_types_a_value_at_any_depth(schema, text, expected):
    assert parsed(f"NS<a>{text}NS</a>", schema) == {"a": expected}


def test_end_tags_may_be_missing():
    assert parsed("NS<b>1NS<a>NS<item>2", LIST) == {"b": 1, "a": [2]}


def test_elements_may_be_nested_to_any_depth():
    model = fake_model(NAME)
    said = f'{NS}<invoke name="set">' + f"{NS}<a>" * 2000 + f"1{NS}</invoke>"
    assert read(model.prompt(), model.encode(said)).calls == [("set", '{"a": ' * 2000 + "1" + "}" * 2000)]


@pytest.mark.full(but=["branches"])
@pytest.mark.parametrize("case", [*CASES, *AMBIGUOUS])
def test_what_the_grammar_allows_is_read_as_a_value_that_fits(case):
    model, (value_schema, values) = fake_model(NAME), (CASES | AMBIGUOUS)[case]
    schema = fields({"value": value_schema})
    prompt, judge = prompt_for(NAME, schema), jsonschema.Draft202012Validator(schema)
    for arguments in ({"value": value} for value in values):
        said = model.output_for("", [("set", arguments)])
        [(_, understood)] = read(prompt, model.encode(said)).decoded
        if allows(model, prompt, said):
            judge.validate(understood)
        else:
            assert understood != arguments or not judge.is_valid(arguments)
    for seed in range(8):
        [(_, arguments)] = random_output(model, prompt, seed).decoded
        judge.validate(arguments)


@pytest.mark.full
@pytest.mark.parametrize("case", ["chain", "optional keys", "constants"])
def test_a_large_schema_is_enforced_to_the_end(case):
    model, (schema, *values) = fake_model(NAME), LARGE[case]
    calls = (model.output_for("", [("set", {"a": True, "b": value})]) for value in values)
    prompt = prompt_for(NAME, schema)
    assert [allows(model, prompt, call) for call in calls] == [True, False]


@pytest.mark.full
def test_a_recursive_model_from_pydantic():
    model, prompt = fake_model(NAME), prompt_for(NAME, Task.model_json_schema(), is_strict=False)
    task = {"id": "0" * 8 + "-0000" * 3 + "-" + "0" * 12, "owner": "a@b.org"}
    calls = [("set", task | {"parts": [task | {"parts": []}]})]
    assert allows(model, prompt, said := model.output_for("", calls))
    assert read(prompt, model.encode(said)).decoded == calls
    assert not allows(model, prompt, model.output_for("", [("set", task | {"parts": [{"owner": "a@b.org"}]})]))


@pytest.mark.full
def test_a_key_that_cannot_be_a_tag():
    with pytest.raises(KTransformersError, match="cannot express 'a>b'"):
        prompt_for(NAME, fields({"a>b": INTEGER}))
