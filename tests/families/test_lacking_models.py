"""Models that transformers does not have are named, and never taken for their nearest family."""

import json

import pytest

from ktransformers import KTransformersError, load_config
from tests.support import families

_V41 = {"architectures": ["DeepseekV41ForCausalLM"]}


def written(case, architecture, folder):
    contents = families.contents(families.stock(case))
    contents.architecture = architecture
    return contents.write(folder / "model.gguf")


@pytest.mark.parametrize(
    ("architecture", "model"), [("deepseek41", "DeepSeek-V4.1"), ("kimi-k3", "Kimi-K3"), ("kimi-k31", "Kimi-K3.1")]
)
def test_a_gguf(architecture, model, tmp_path):
    with pytest.raises(KTransformersError, match=rf"is of {model}\. transformers \S+ has no such model"):
        load_config(written("llama", architecture, tmp_path))


@pytest.mark.parametrize(
    ("case", "wrap", "model"),
    [
        ("deepseek_v4", lambda text: {"model_type": "deepseek_v41", "text_config": text}, "DeepSeek-V4.1"),
        ("deepseek_v4", lambda text: text | {"model_type": "deepseek_v41_text"}, "DeepSeek-V4.1"),
        ("deepseek_v4", lambda text: text | _V41, "DeepSeek-V4.1"),
        ("kimi_linear", lambda text: {"model_type": "kimi_k3", "text_config": text}, "Kimi-K3"),
    ],
    ids=["v4.1", "its text config", "relabelled as v4", "k3"],
)
@pytest.mark.parametrize("has_gguf", [False, True], ids=["safetensors", "gguf"])
def test_a_folder(case, wrap, model, has_gguf, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(wrap(families.config(case).to_diff_dict())))
    if has_gguf:
        written(case, "kimi-k3" if case == "kimi_linear" else "deepseek41", tmp_path)
    with pytest.raises(KTransformersError, match=rf"is of {model}\. transformers \S+ has no such model"):
        load_config(tmp_path)
