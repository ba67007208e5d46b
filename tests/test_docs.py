"""The manual's links lead somewhere, and its examples run, on tiny models under the names that it uses."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt
from tokenizers import pre_tokenizers

import ktransformers
from ktransformers.kernels.cpu import native
from ktransformers.operators.base_operator import BaseInjectedModule
from tests.support import gguf_writer, tiny

ROOT = Path(__file__).parent.parent
PAGES = {
    path: MarkdownIt().enable("table").parse(path.read_text()) for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}

FOLDERS = {
    "granitemoe": ["ibm-granite/granite-3.1-1b-a400m-instruct"],
    "qwen3_moe": ["Qwen3-30B-A3B", "Qwen/Qwen3-30B-A3B"],
    "deepseek_v3": ["DeepSeek-V3"],
    "llama": ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"],
}
FILES = {
    "granitemoe": ["granite-Q4_K_M.gguf", "model.gguf"],
    "qwen3_moe": ["Qwen3-30B-A3B-Q4_K_M.gguf", "Qwen/Qwen3-30B-A3B-GGUF/Qwen3-30B-A3B-Q4_K_M.gguf"],
    "deepseek_v3": ["DeepSeek-V3-Q4_K_M.gguf"],
}


def examples(language):
    return [
        pytest.param(token.content, id=f"{path.name}:{token.map[0] + 1}")
        for path, tokens in sorted(PAGES.items())
        for token in tokens
        if token.type == "fence" and token.info == language
    ]


def saved_files():
    """The examples that follow a paragraph like "Save this as `rule.yaml`", by that name."""
    return {
        match[1]: tokens[index].content
        for tokens in PAGES.values()
        for index in range(2, len(tokens))
        if tokens[index].type == "fence" and (match := re.search(r"Save .*as `(.+?)`", tokens[index - 2].content))
    }


def anchors(page):
    tokens = PAGES[page]
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    children = [child for token in PAGES[page] for child in token.children or ()]
    links = {link for child in children if (link := child.attrs.get("href") or child.attrs.get("src"))}
    for link in links - {link for link in links if "://" in link}:
        name, _, anchor = link.partition("#")
        target = (page.parent / name).resolve() if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert set(re.findall(r"^\| \[.*?\]\((.*?)\)", (ROOT / "README.md").read_text(), re.MULTILINE)) == {
        f"docs/{page.name}" for page in PAGES if page.parent.name == "docs"
    }


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("home")
    tokens = ["<|pad|>", "<|start|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    tokens += [f"<{number}>" for number in range(len(tokens), tiny.VOCABULARY)]
    keys = gguf_writer.byte_level_keys(tokens, ["a b"], range(3), "qwen2")
    sizes = {"num_hidden_layers": 2, "max_position_embeddings": 65536}
    (root / "Qwen/Qwen3-30B-A3B-GGUF").mkdir(parents=True)
    (root / "README.md").write_text("A text to profile.")
    for name, text in saved_files().items():
        (root / name).write_text(text)
    for family, names in FOLDERS.items():
        for name in names:
            stock = tiny.saved(family, root / name, with_tokenizer=True, **sizes).stock
        for name in FILES.get(family, ()):
            gguf_writer.contents(stock, keys | {"tokenizer.chat_template": tiny.CHAT_TEMPLATE}).write(root / name)
    return root


@pytest.fixture
def home(models, monkeypatch):
    monkeypatch.chdir(models)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return models


@pytest.mark.parametrize("text", examples("yaml"))
def test_a_rule_file_replaces_something(text, home):
    (home / "example.yaml").write_text(text)
    model, _ = ktransformers.load(FOLDERS["granitemoe"][0], rules="example.yaml")
    assert any(isinstance(module, BaseInjectedModule) for module in model.modules())


def serving(*arguments, **keywords):
    from tests.server.support import Server  # tests/gpu imports this file where the server's packages may be missing

    return Server(*arguments, **keywords)


@pytest.mark.full
@pytest.mark.parametrize("code", examples("python"))
def test_python_runs(code, home, tmp_path, capsys):
    """What an example takes from the text around it is given."""
    names = {"model_path": "DeepSeek-V3", "gguf_path": FILES["deepseek_v3"][0], "rule_path": "default"}
    names |= {"input_ids": tiny.ids(), "ktransformers": ktransformers}
    if "base_url" in code:
        with serving(tmp_path, home / "model.gguf", "--max-context", 1024) as server:
            exec(code.replace("10002", server.port), names)
    else:
        exec(code, names)
    if "print(" in code or "prefill_and_generate(" in code:
        assert capsys.readouterr().out
    elif "class Scaled" in code:
        assert names["Scaled"]("key", None, None, torch.nn.Identity(), "cpu", "cpu", factor=2.0)(3.0) == 6.0
    else:
        assert any(isinstance(module, BaseInjectedModule) for module in names["model"].modules())


@pytest.mark.full
@pytest.mark.parametrize("script", [each for each in examples("sh") if "ktransformers " in each.values[0]])
def test_commands_run(script, home, tmp_path):
    script = script.replace("\\\n", "").replace("-00001-of-00009", "").replace("0.0.0.0", "127.0.0.1")
    script = script.replace("ISA=avx512", f"ISA={native.supported_isas()[0]}")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    for line in re.findall(r".*ktransformers .*", script):
        words = re.sub(r"#.*|--port \d+", "", line).split()
        if words[:2] == ["ktransformers", "serve"]:
            key = words[words.index("--api-key") + 1] if "--api-key" in words else None
            with serving(tmp_path, *words[2:], key=key) as server:
                assert server.chat(max_tokens=1).usage.completion_tokens == 1
        else:
            command = line.replace("ktransformers ", f"{sys.executable} -m ktransformers ")
            result = subprocess.run(command, shell=True, env=environment, input="Hello", capture_output=True, text=True)
            assert result.returncode == 0, result.stderr
