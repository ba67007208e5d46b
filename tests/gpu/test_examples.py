"""The manual's Python and the examples run on a GPU without a warning."""

import runpy
import warnings

import pytest
import torch
from transformers import GenerationMixin

import ktransformers
from tests.support import tiny
from tests.test_docs import FILES, ROOT, examples, home, models  # noqa: F401


@pytest.fixture(autouse=True)
def short_answers(monkeypatch):
    generate = GenerationMixin.generate

    def briefly(model, *args, **kwargs):
        devices = {each.device for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)}
        assert devices == {model.device}, "transformers 5.17 warns of inputs on another device"
        return generate(model, *args, **kwargs | {"max_new_tokens": 2})

    monkeypatch.setattr(GenerationMixin, "generate", briefly)


@pytest.fixture(autouse=True)
def no_warnings(home, launched):  # noqa: F811
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always", UserWarning)
        yield
    assert [str(each.message) for each in shown] == []
    assert launched, "it did not use the GPU"


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(*each.values, id=each.id, marks=() if each.id.startswith("README") else pytest.mark.full)
        for each in examples("python")
        if "generate(" in each.values[0]
    ],
)
def test_the_manual(code):
    """What an example takes from the text around it is given."""
    names = {"model_path": "DeepSeek-V3", "gguf_path": FILES["deepseek_v3"][0], "rule_path": "default"}
    exec(code, names | {"input_ids": tiny.ids(), "ktransformers": ktransformers})


@pytest.mark.full
def test_the_example_of_an_operator(monkeypatch):
    monkeypatch.setattr("sys.argv", ["example"])
    runpy.run_path(ROOT / "examples/expert_counter.py", run_name="__main__")
