"""The table in docs/models.md says what the code does."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest
import transformers
from transformers import CONFIG_MAPPING

from ktransformers import compat, load_config
from ktransformers.chat.tool_formats import FORMATS
from ktransformers.families import all_families, architectures_of
from ktransformers.optimize.optimize import plan_model
from ktransformers.optimize.options import Options
from tests.support import families, moe_models, tiny

MANUAL = (Path(__file__).parents[2] / "docs/models.md").read_text()
VERSION = ".".join(transformers.__version__.split(".")[:2])


class Row(NamedTuple):
    models: str
    types: str
    gguf: str
    layers: str
    tools: str
    checked: str


def names(cell):
    return set(re.findall(r"`([\w-]+)`", cell))


def text_type(model_type):
    aliases = {alias: name for name, family in all_families().items() for alias in vars(family).get("aliases", ())}
    return ({"qwen3_vl": "qwen3_vl_text", "qwen4": "qwen4_text"} | aliases | moe_models.MULTIMODAL).get(
        model_type, model_type
    )


def installed_types(row):
    return {text_type(name) for name in names(row.types)} & set(CONFIG_MAPPING)


TABLE = MANUAL[MANUAL.index("| Models |") :].partition("\n\n")[0]
ROWS = [Row(*line.strip("| ").split(" | ")) for line in TABLE.splitlines()[2:]]
LISTED = [name for row in ROWS for name in names(row.types)]


def test_it_lists_each_published_type_once():
    aliases = {alias for family in all_families().values() for alias in family.aliases}
    assert len(LISTED) == len(set(LISTED))
    assert {*moe_models.MULTIMODAL, *moe_models.REFUSED, *aliases} <= set(LISTED)
    found = {text_type(name) for name in LISTED if name not in compat.NEWER_MODELS or name in CONFIG_MAPPING}
    assert found == {*moe_models.TEXT_TYPES, *{*all_families(), *moe_models.REFUSED} & set(CONFIG_MAPPING)}


def test_it_marks_what_the_oldest_transformers_lacks():
    marked = set(re.findall(r"`(\w+)`†", TABLE))
    assert marked == compat.NEWER_MODELS
    if VERSION in ("5.17", compat.NEWER_MODELS_VERSION):
        assert marked - set(CONFIG_MAPPING) == (marked if VERSION == "5.17" else set())


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.models)
def test_a_row_is_true(row):
    types = installed_types(row)
    own = [all_families()[name] for name in types if name in all_families()]
    assert names(row.gguf) == {architecture for family in own for architecture in architectures_of(family)}
    assert ("llama.cpp" in row.checked) == (bool(types) and types <= families.CASES.keys())
    stock_experts = moe_models.STOCK_EXPERTS
    if VERSION == "5.17":
        excepted = names(re.search(r"On transformers 5\.17, that also applies to (.*)", MANUAL)[1])
        stock_experts = stock_experts - set(map(text_type, excepted))
    for name in types:
        kinds = {"Native": all_families(), "Refused": moe_models.REFUSED, "Stock experts": stock_experts}
        assert row.layers == next((kind for kind, members in kinds.items() if name in members), "Modules"), name


def test_it_names_every_tool_call_format():
    named = {name for row in ROWS for name in row.tools.split(", ")} - {"By template", "None"}
    assert named == {each.name for each in FORMATS}


@pytest.mark.parametrize("case", families.cases(default=("qwen3_vl_moe_text",)))
def test_every_layer_of_a_family_is_native(case, tmp_path):
    path = families.contents(families.stock(case)).write(tmp_path / "model.gguf")
    model = tiny.empty(load_config(path))
    assert plan_model(model, None, path, Options()).tiers.obstacles == (None,) * model.config.num_hidden_layers
