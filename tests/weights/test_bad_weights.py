"""Wrong files and options are refused, by name, before any weight is read."""

import os
import re
import shutil
import struct

import pytest
from safetensors.torch import load_file, save_file

from ktransformers import KTransformersError, load, optimize_and_load_gguf
from ktransformers.errors import KTransformersWarning
from ktransformers.weights.sources import open_weights
from tests.optimize.test_loading import FIXTURES, fixture_model
from tests.support import tiny, vocabularies

pytestmark = pytest.mark.usefixtures("no_reads")
MIXTRAL = (FIXTURES / "mixtral.gguf").read_bytes()
SECOND = "qwen3_moe-00002-of-00004.gguf"


def refusal(model, source=None, **options):
    with pytest.raises(KTransformersError) as error:
        optimize_and_load_gguf(model, gguf_path=source, **options)
    assert all(parameter.is_meta for parameter in model.parameters())
    return str(error.value)


def with_count(key, count):
    """The Mixtral file, with another length on an array."""
    place = MIXTRAL.index(key) + len(key) + 2 * 4
    return MIXTRAL[:place] + struct.pack("<Q", count) + MIXTRAL[place + 8 :]


def with_type(name, number):
    """The Mixtral file, with another type number on a two-dimensional tensor."""
    place = MIXTRAL.index(name) + len(name) + 4 + 2 * 8
    return MIXTRAL[:place] + struct.pack("<I", number) + MIXTRAL[place + 4 :]


def shifted(name):
    """The Mixtral file, with a two-dimensional tensor said to start a byte later."""
    place = MIXTRAL.index(name) + len(name) + 4 + 2 * 8 + 4
    return MIXTRAL[:place] + bytes([MIXTRAL[place] + 1]) + MIXTRAL[place + 1 :]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"hidden_size": 256}, ["token_embd.weight", "[384, 128]", "[384, 256]"]),
        ({"num_local_experts": 4}, ["blk.0.ffn_gate_inp.weight", "[8, 128]", "[4, 128]"]),
        ({"intermediate_size": 32}, ["blk.0.ffn_gate_exps.weight", "[8, 128, 128]", "[8, 64, 128]"]),
        ({"num_key_value_heads": 1}, ["blk.0.attn_k.weight", "[64, 128]", "[32, 128]"]),
        ({"num_hidden_layers": 3}, ["lacks the tensor blk.2.attn_q.weight", "model.layers.2.self_attn.q_proj.weight"]),
        ({"num_attention_heads": 8, "num_key_value_heads": 4}, ["head_count is 4, and the model's is 8"]),
        ({"num_experts_per_tok": 20}, ["would choose 20 of 8 experts"]),
        ({"num_hidden_layers": 1}, ["another model", "blk.1.", "1 layers"]),
    ],
    ids=str,
)
def test_weights_from_another_model(overrides, words):
    message = refusal(fixture_model("mixtral", **overrides), FIXTURES / "mixtral.gguf")
    assert all(word in message for word in words), message


def test_a_config_that_routes_differently_warns():
    with pytest.raises(KTransformersWarning, match="expert_used_count is 2, and the model's is 3"):
        optimize_and_load_gguf(fixture_model("mixtral", num_experts_per_tok=3), gguf_path=FIXTURES / "mixtral.gguf")


def test_another_architecture_with_the_same_shapes():
    model = fixture_model("qwen3_moe", head_dim=32)
    assert "its architecture is 'llama'" in refusal(model, FIXTURES / "mixtral.gguf")


def test_a_model_with_no_gguf_family():
    assert "from safetensors, but not from GGUF" in refusal(
        tiny.empty(tiny.config("phimoe")), FIXTURES / "mixtral.gguf"
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (MIXTRAL[:-100], "is truncated"),
        (MIXTRAL[:3000], "truncated or corrupt"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git-lfs pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"PK\3\4" + bytes(100), "not a GGUF file"),
        (b"GGUF\0\0\0\3" + MIXTRAL[8:], "big-endian"),
        (MIXTRAL[:8] + struct.pack("<Q", 2**60) + MIXTRAL[16:], "tensors, more than"),
        (MIXTRAL[:16] + struct.pack("<Q", 2**60) + MIXTRAL[24:], "metadata keys, more than"),
        (MIXTRAL[:24] + struct.pack("<Q", 2**63) + MIXTRAL[32:], "header runs past"),
        (with_count(b"tokenizer.ggml.tokens", 2**40), "1,099,511,627,776 array items, more than"),
        (with_count(b"tokenizer.ggml.tokens", 1000), "header runs past"),
        (with_count(b"tokenizer.ggml.token_type", 2**62), "array items, more than"),
        (MIXTRAL.replace(b"ggml.bos_token_id", b"ggml.eos_token_id"), "the key 'tokenizer.ggml.eos_token_id' twice"),
        (with_type(b"blk.0.attn_q.weight", 0), "blk.0.attn_q.weight, as F32 of its shape, runs into"),
        (shifted(b"blk.0.attn_q.weight"), "which is no multiple of 32"),
        (with_type(b"blk.1.attn_q.weight", 139), "blk.1.attn_q.weight has the type IQ4_K, which only ik_llama.cpp"),
        (with_type(b"blk.1.attn_q.weight", 144), "blk.1.attn_q.weight has the type IQ4_KS, which only ik_llama.cpp"),
        (with_type(b"blk.1.attn_q.weight", 153), "blk.1.attn_q.weight has the type IQ2_KT, which only ik_llama.cpp"),
        (with_type(b"blk.1.attn_q.weight", 212), "blk.1.attn_q.weight has the type Q4_K_R4, which only ik_llama.cpp"),
        (with_type(b"blk.1.attn_q.weight", 36), "I2_S of ik_llama.cpp and BitNet, or IQ4_NL_4_4"),
        (with_type(b"blk.1.attn_q.weight", 31), "Q4_0_4_4, which llama.cpp has dropped"),
        (with_type(b"blk.1.attn_q.weight", 9999), "blk.1.attn_q.weight has the type number 9999"),
        (with_type(b"blk.1.attn_q.weight", 9), "blk.1.attn_q.weight in"),
        (with_type(b"blk.1.attn_q.weight", 12), "no whole number of Q4_K blocks"),
        (MIXTRAL.replace(b"blk.1.ffn_up_exps", b"blk.1.ffn_xx_exps"), "lacks the tensor blk.1.ffn_up_exps.weight"),
        (MIXTRAL.replace(b"blk.1.attn_q.", b"blk.0.attn_q."), "twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_gguf(content, words, tmp_path):
    (tmp_path / "model.gguf").write_bytes(content)
    message = refusal(fixture_model("mixtral"), tmp_path / "model.gguf")
    assert words in message
    assert "model.gguf" in message
    with pytest.raises(KTransformersError, match=re.escape(words)):
        load(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("header", "words"),
    [
        (with_count(b"tokenizer.ggml.token_type", 2**29), "more than the 100,000,000 bytes that a header may have"),
        (MIXTRAL[:24] + struct.pack("<Q", 2**31), "runs past the 100,000,000 bytes"),
        (MIXTRAL[:16] + struct.pack("<Q", 10**4), "the key '' twice"),
    ],
    ids=["array", "string", "zeros"],
)
def test_a_wrong_count_that_a_huge_file_could_hold(header, words, tmp_path):
    (tmp_path / "model.gguf").write_bytes(header)
    os.truncate(tmp_path / "model.gguf", 2**32)
    assert words in refusal(fixture_model("mixtral"), tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"general.architecture": None}, "lacks the required metadata key general.architecture"),
        ({"general.architecture": "lama"}, "unknown architecture 'lama'"),
        ({"llama.block_count": None}, "lacks the required metadata key llama.block_count"),
        ({"llama.expert_used_count": None}, "lacks the required metadata key llama.expert_used_count"),
        ({"tokenizer.ggml.pre": "qwen9"}, "unknown pre-tokenizer 'qwen9'"),
        ({"tokenizer.ggml.tokens": None}, "holds no tokenizer"),
        ({"split.count": 3}, "is one of 3 shards, but is not named like"),
    ],
    ids=str,
)
def test_bad_metadata_in_a_lone_gguf(change, words, tmp_path):
    with pytest.raises(KTransformersError, match=f"model.gguf.* {words}"):
        load(vocabularies.rewrite(FIXTURES / "mixtral.gguf", tmp_path / "model.gguf", change))


def test_pieces_that_were_never_joined(tmp_path):
    (tmp_path / "model.gguf.part1of2").write_bytes(MIXTRAL[:50_000])
    for source in (tmp_path, tmp_path / "model.gguf.part1of2"):
        assert "Join the pieces with `cat`" in refusal(fixture_model("mixtral"), source)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: os.truncate(path, 50_000), "00003-of-00004.gguf is truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com"), "00003-of-00004.gguf is a git-lfs"),
        (lambda path: path.write_bytes(MIXTRAL), "00003-of-00004.gguf is from another set: its split.no is missing"),
        (lambda path: vocabularies.rewrite(FIXTURES / path.name, path, {"split.tensors.count": 99}), "is 99, not 27"),
        (lambda path: vocabularies.rewrite(FIXTURES / SECOND, path, {"split.no": 2}), "are from different sets"),
    ],
)
def test_a_bad_shard_is_named_from_any_other(damage, words, tmp_path):
    for shard in FIXTURES.glob("qwen3_moe-*.gguf"):
        shutil.copyfile(shard, tmp_path / shard.name)
    damage(tmp_path / "qwen3_moe-00003-of-00004.gguf")
    assert words in refusal(fixture_model("qwen3_moe"), tmp_path / SECOND)


def test_a_missing_or_misplaced_shard(tmp_path):
    shards = [shutil.copy(shard, tmp_path) for shard in sorted(FIXTURES.glob("qwen3_moe-*.gguf"))]
    shutil.move(shards[2], shards[3])
    assert "qwen3_moe-00003-of-00004.gguf is missing" in refusal(fixture_model("qwen3_moe"), shards[0])
    shutil.copy(shards[3], shards[2])
    assert "00004-of-00004.gguf is from another set" in refusal(fixture_model("qwen3_moe"), shards[0])


def test_a_folder_must_hold_one_model(tmp_path):
    assert "holds no .gguf or .safetensors" in refusal(fixture_model("mixtral"), tmp_path)
    for name in ("A.GGUF", "mmproj-F16.gguf", "._A.GGUF"):
        (tmp_path / name).write_bytes(MIXTRAL)
    assert str(open_weights(tmp_path)).endswith("/A.GGUF")
    (tmp_path / "b.gguf").write_bytes(MIXTRAL)
    assert "Name one of these files: A.GGUF, b.gguf." in refusal(fixture_model("mixtral"), tmp_path)


@pytest.mark.parametrize(
    ("missing", "words"),
    [
        ("model.norm.weight", "lacks the tensor model.norm.weight"),
        ("model.layers.1.mlp.experts.3.up_proj.weight", "experts.3.up_proj.weight"),
        ("model.layers.1.mlp.experts.7.down_proj.weight", "experts.7.down_proj.weight"),
    ],
)
def test_a_missing_safetensors_tensor(moe, tmp_path, missing, words):
    tensors = load_file(moe.folder / "model.safetensors")
    del tensors[missing]
    save_file(tensors, tmp_path / "model.safetensors")
    assert words in refusal(moe.empty(), tmp_path)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda content: content[:-1], "is truncated"),
        (lambda content: content[:100], "claims a header"),
        (lambda content: content.replace(b'"shape"', b'"shapy"', 1), "corrupt safetensors header"),
        (lambda content: content.replace(b'"F32"', b'"F16"', 1), "but its shape needs"),
        (lambda content: content.replace(b'"F32"', b'"X32"', 1), "has the type X32"),
    ],
)
def test_damaged_safetensors(moe, tmp_path, damage, words):
    (tmp_path / "model.safetensors").write_bytes(damage((moe.folder / "model.safetensors").read_bytes()))
    assert words in refusal(moe.empty(), tmp_path)


def test_weights_that_the_model_would_leave_out_warn(tmp_path):
    tiny.saved("llama", tmp_path, attention_bias=True)
    with pytest.raises(KTransformersWarning, match=r"k_proj\.bias and 15 more"):  # warnings are errors in these tests
        optimize_and_load_gguf(tiny.empty(tiny.config("llama")), gguf_path=tmp_path)


def test_a_model_too_large_for_memory(moe, monkeypatch):
    monkeypatch.setattr("ktransformers.machine.available_memory", lambda: 500_000)
    assert "needs 1.1 MB of memory on cpu, and 500.0 kB is available" in refusal(moe.empty())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"thread": 2}, "Did you mean 'threads'"),
        ({"threads": 0}, "at least 1"),
        ({"threads": "2"}, "whole number"),
        ({"quantize": "q4_k"}, "Did you mean 'q4_0'"),
        ({"default_device": "cuda:63"}, 'default_device="cpu"'),
        ({"device": "gpu"}, "unknown device 'gpu'"),
        ({"device": "cuda", "default_device": "cpu"}, "disagree"),
        ({"source": "nowhere/model.gguf"}, "no such file"),
        ({"source": 7}, "expected a path"),
    ],
    ids=str,
)
def test_bad_options(moe, options, words):
    assert words in refusal(moe.empty(), **options)


def test_no_weights_are_named():
    assert "Pass gguf_path" in refusal(fixture_model("mixtral"))
