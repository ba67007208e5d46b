"""What programs may rely on. A line of fixtures/public_surface.txt that has been released stays for good."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path
from unittest.mock import Mock

import pytest
import typer

import ktransformers
from ktransformers.cli.main import app
from ktransformers.legacy.custom_operators import GGUFLoader
from ktransformers.legacy.models import MODULES as MODELING_MODULES
from ktransformers.optimize.options import Options
from ktransformers.optimize.rules.rule_file import DEVICE_KWARGS, load_rules, shipped_files
from ktransformers.server.app import make_app

ROOT = Path(__file__).parent.parent
PINNED = (ROOT / "tests/fixtures/public_surface.txt").read_text().splitlines()
MODULES = ["operators.attention", "operators.base_operator", "operators.embedding", "operators.experts"]
MODULES += ["operators.linear", "util.custom_gguf", "util.custom_loader", "util.utils"]


def described(name, value):
    """With its parameters and their defaults, which callers rely on, and without the annotations, which they don't."""
    if not inspect.isfunction(function := vars(value).get("__init__") if hasattr(value, "load") else value):
        return name  # of the classes, programs build only operators
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return f"{name}{inspect.Signature([each for each in parameters if each.name != 'self'])}"


def python_names():
    yield from (described(name, getattr(ktransformers, name)) for name in ktransformers.__all__)
    for path in MODULES:
        module = importlib.import_module(f"ktransformers.{path}")
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        for name in getattr(module, "__all__", [name for name in own if not name.startswith("_")]):
            yield described(f"{path}.{name}", getattr(module, name))
    loader = [name for name in vars(GGUFLoader) if not name.startswith("_")]
    yield from (described(f"gguf_loader.{name}", getattr(GGUFLoader, name)) for name in loader)


def rule_keys(folder):
    """As the complaint about an unknown one lists them."""
    places = {"": "zz: 1", "rule.": "- zz: 1", "match.": "- {match: {zz: 1}, replace: {}}"}
    places["replace."] = "- {match: {name: a}, replace: {zz: 1}}"
    for place, text in places.items():
        (folder / "rule.yaml").write_text(text)
        with pytest.raises(ktransformers.KTransformersError) as error:
            load_rules(folder / "rule.yaml")
        yield from (place + key for key in re.findall(r"\w+", str(error.value).partition("Choose from:")[2]))
    yield from (f"kwargs.{name}" for name in (*DEVICE_KWARGS, "transfer_map"))


def flags():
    for name, command in typer.main.get_group(app).commands.items():
        for parameter in command.params:
            yield from (f"{name} {flag}" for flag in parameter.opts + parameter.secondary_opts if flag[0] == "-")


def routes():
    paths = make_app(Mock(), Mock()).openapi()["paths"]
    return [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]


def surface(folder):
    kinds = {
        "python": python_names(),
        "module": MODELING_MODULES,
        "option": (f"{field.name}={field.default!r}" for field in dataclasses.fields(Options)),
        "key": rule_keys(folder),
        "rules": (Path(name).stem for name in shipped_files()),
        "command": flags(),
        "route": routes(),
    }
    return [f"{kind} {entry}" for kind, entries in kinds.items() for entry in sorted(entries)]


@pytest.mark.filterwarnings("ignore:Duplicate Operation ID")  # of the routes with two methods
def test_the_surface_is_the_pinned_one(tmp_path):
    assert surface(tmp_path) == PINNED


def test_all_of_it_is_in_the_manual():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md")).replace("_", "-")
    names = {
        re.split(r"[ .]", re.split(r"[(={]", line)[0])[-1].replace("_", "-")
        for line in PINNED
        if not line.startswith("module")
    }
    # A flag is its option's name with dashes, or the opposite of that.
    assert {name for name in names if name.removeprefix("--").removeprefix("no-") not in manual} == set()
