"""Recording expert profiles, and reading them."""

import json
import os

import pytest
import torch
from tokenizers import processors

from ktransformers import KTransformersError
from ktransformers.cli.main import main
from ktransformers.diagnostics.expert_usage import routed_experts, split_text
from ktransformers.optimize.plan import expert_profile
from ktransformers.optimize.plan.expert_profile import format_expert_profile, read_expert_profile
from tests.support import tiny

TEXTS = ["Grüße from a first text,\nin two lines. " * 2, "def second(): return 2"]
EXPERTS = {"layers.1.experts": 4, "layers.2.experts": 3}
# As version 1 was first written. It has to stay readable.
VERSION_1 = """{
  "version": 1,
  "counts": {
    "layers.1.experts": [5, 9, 0, 9],
    "layers.2.experts": [0, 0, 1]
  }
}
"""
COUNTS = {"layers.1.experts": [5, 9, 0, 9], "layers.2.experts": [0, 0, 1]}


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """In a folder with a.txt and b.txt."""

    def call(model, *arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main(["profile", str(model), *map(str, arguments), "--threads", "1"])
        return exit_.value.code, *capsys.readouterr()

    (folder := tmp_path / "texts").mkdir()
    monkeypatch.chdir(folder)
    (folder / "a.txt").write_bytes(TEXTS[0].replace("\n", "\r\n").encode("utf-8-sig"))
    (folder / "b.txt").write_text(TEXTS[1])
    return call


@torch.no_grad()
def routers_choices(stock, size):
    """From what the stock routers return."""
    counts, hooks = {}, []
    for key, count in routed_experts(stock).items():
        block, tally = stock.get_submodule(key.rpartition(".")[0]), counts.setdefault(key, [0] * count)

        def record(router, args, outputs, tally=tally):
            for expert in next(x for x in outputs if not x.is_floating_point()).flatten().tolist():
                tally[expert] += 1

        hooks.append((block.gate if hasattr(block, "gate") else block.router).register_forward_hook(record))
    for text in TEXTS:
        for ids in tiny.tokenizer()(text, return_tensors="pt").input_ids.split(size, dim=1):
            stock(ids)
    for hook in hooks:
        hook.remove()
    return counts


@pytest.mark.parametrize(
    ("model_type", "flags", "size"),
    [("qwen3_moe", [], 50), ("deepseek_v3", ["--chunk-size", 30], 30), ("gpt_oss", ["--rules", "reference"], 2048)],
)
def test_the_counts_are_the_stock_routers(run, tmp_path, model_type, flags, size):
    saved = tiny.saved(model_type, tmp_path / "model", with_tokenizer=True, max_position_embeddings=50)
    code, out, err = run(saved.folder, "a.txt", "b.txt", "--output", "p.json", *flags)
    assert (code, f"over {len(''.join(TEXTS).encode())} tokens" in out) == (0, True), err
    expected = routers_choices(saved.stock, size)
    assert json.loads((tmp_path / "texts/p.json").read_text()) == {"version": 1, "counts": expected}
    assert read_expert_profile("p.json", routed_experts(saved.stock)) == expected
    assert sorted(os.listdir()) == ["a.txt", "b.txt", "p.json"]


def test_every_piece_of_a_text_starts_as_the_text_does():
    tokenizer = tiny.tokenizer()
    a, b, c = tokenizer("abc").input_ids
    assert split_text(tokenizer, "abc", 2) == [[a, b], [c]]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<|start|> $A", None, [("<|start|>", 1)])
    assert split_text(tokenizer, "abc", 3) == [[1, a, b], [1, c]]
    assert split_text(tokenizer, "ab", 1) == [[1], [a], [b]]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("a.txt -o nowhere/p.json", "cannot write nowhere/p.json: No such file"),
        ("a.txt -o b.txt/p.json", "cannot write b.txt/p.json: Not a directory"),
        ("a.txt -o .", "is not a plain file"),
        ("a.txt b.txt -o ./b.txt", "is one of the inputs"),
        ("a.txt c.txt -o p.json", "cannot read c.txt"),
        ("empty.txt -o p.json", "empty.txt is empty"),
        ("picture.png -o p.json", "picture.png is not UTF-8"),
    ],
)
def test_mistakes_are_found_before_loading(run, moe, no_reads, tmp_path, arguments, words):
    (tmp_path / "texts/empty.txt").write_text("\n")
    (tmp_path / "texts/picture.png").write_bytes(b"\x89PNG\0\0")
    code, out, err = run(moe.folder, *arguments.split())
    assert (code, out, err.count("\n"), words in err) == (1, "", 1, True), err
    assert len(os.listdir()) == 4


def test_a_dense_model_is_refused_before_loading(run, tmp_path, no_reads):
    code, _, err = run(tiny.saved("llama", tmp_path / "model").folder, "a.txt", "-o", "p.json")
    assert (code, "LlamaForCausalLM has no routed experts" in err) == (1, True)


def test_a_full_disk_leaves_the_old_profile(run, moe, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    (old := tmp_path / "texts/p.json").write_text(VERSION_1)
    monkeypatch.setattr(os, "fsync", fail)
    assert run(moe.folder, "b.txt", "-o", "p.json") == (1, "", "error: cannot write p.json: No space left on device.\n")
    assert (old.read_text(), len(os.listdir())) == (VERSION_1, 3)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_is_read_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "p.json").write_text(VERSION_1, encoding, newline=newline)
    assert read_expert_profile(tmp_path / "p.json", EXPERTS) == COUNTS


def test_the_format_has_not_changed():
    assert format_expert_profile(json.loads(VERSION_1)["counts"]) == VERSION_1


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"version": 2', "has format version 2, and this ktransformers reads up to 1"),
        *[('"version": 1', text, 'should have "version": 1') for text in ('"version": true', '"version": 0', '"a": 1')],
        ('"version": 1', '"version": 1.0', 'should have "version": 1, not 1.0'),
        (VERSION_1, "[1, 2]", 'should have "version": 1'),
        ('"counts"', '"count"', 'an object of "counts"'),
        *[("5,", f"{count},", "for expert 0 of layers.1.experts") for count in ("-5", "5.5", '"5"', "true", "NaN")],
        ("[0, 0, 1]", "7", "has 7 for layers.2.experts, where a list"),
        ("layers.2", "layers.1", "has 'layers.1.experts' twice"),
        ("[0, 0, 1]", "[0, 0]", "another model: it has 2 experts at layers.2.experts, and this one has 3"),
        ("layers.2", "layers.3", "another model: it has no experts at layers.2.experts"),
        ("1]", '1], "more": [1]', "another model: it has 1 experts at more, and this one has none"),
        ("1]\n  }\n}\n", "", "is damaged, or is not JSON (Expecting value: line 5"),
        (VERSION_1, "", "is damaged"),
        pytest.param(VERSION_1, "[" * 100_000, "is damaged", id="deep"),
    ],
)
def test_a_bad_profile_is_explained(tmp_path, old, new, words):
    (tmp_path / "p.json").write_text(VERSION_1.replace(old, new))
    with pytest.raises(KTransformersError, match=r"^the expert profile .*p\.json ") as raised:
        read_expert_profile(tmp_path / "p.json", EXPERTS)
    assert words in str(raised.value)


def test_what_is_no_profile_at_all(tmp_path, moe, monkeypatch):
    monkeypatch.setattr(expert_profile, "_MAX_BYTES", 1000)
    for path, words in [
        (tmp_path / "missing.json", "No such file"),
        (tmp_path, "Is a directory"),
        (moe.folder / "model.safetensors", "far too large"),
        ({"layers.1.experts": [1]}, "must be a path"),
    ]:
        with pytest.raises(KTransformersError, match=words):
            read_expert_profile(path, EXPERTS)
