"""What a converter left out of a GGUF comes back where the file identifies the model."""

import json

import pytest
import torch
from gguf import TokenType
from transformers import (
    GPTNeoXTokenizer,
    MiMoV2FlashConfig,
    MistralConfig,
    PreTrainedTokenizerFast,
    Qwen2Tokenizer,
    Qwen3_5Tokenizer,
)

from ktransformers import load_config, load_tokenizer
from ktransformers.errors import KTransformersWarning
from tests.loading.test_tokenizer import words
from tests.support import families, vocabularies


def config_of(case, keys, folder, vocabulary=None):
    contents = families.contents(families.stock(case))
    contents.keys = {key: value for key, value in (contents.keys | keys).items() if value is not None}
    if vocabulary:
        contents.tensors["token_embd.weight"] = torch.zeros(vocabulary, 1)
    return load_config(contents.write(folder / "model.gguf"))


def tokenizer_of(values, folder):
    return load_tokenizer(vocabularies.write(folder / "vocabulary.gguf", values))


KIMI = {"expert_count": 384, "expert_used_count": 8, "expert_group_count": None}
KIMI |= {"rope.scaling.yarn_beta_fast": None, "rope.scaling.yarn_beta_slow": None}


def test_kimi_k2_gets_its_betas(tmp_path):
    with pytest.warns(KTransformersWarning, match="those of Kimi-K2"):
        rope = config_of("deepseek_v3", KIMI, tmp_path).rope_parameters
    assert (rope["beta_fast"], rope["beta_slow"]) == (1, 1)


@pytest.mark.parametrize(
    ("keys", "beta"),
    [
        ({"tokenizer.ggml.tokens": ["a", "<|media_pad|>"]}, 32),
        ({"expert_count": 256, "expert_group_count": 8}, 32),
        ({"rope.scaling.yarn_beta_fast": 6.0}, 6),
    ],
    ids=["K2.5", "V3", "stated"],
)
def test_other_files_keep_their_betas(keys, beta, tmp_path):
    assert config_of("deepseek_v3", KIMI | keys, tmp_path).rope_parameters["beta_fast"] == beta


def test_only_mimo_v2_flash_gets_a_value_scale(tmp_path):
    flash, absent = MiMoV2FlashConfig(), {"attention.value_scale": None}
    keys = {"embedding_length": flash.hidden_size, "attention.head_count": flash.num_attention_heads}
    keys |= {"expert_count": flash.n_routed_experts, "expert_group_count": 1}
    with pytest.warns(KTransformersWarning, match="MiMo-V2-Flash's"):
        assert config_of("mimo_v2_flash", keys | absent, tmp_path).attention_value_scale == flash.attention_value_scale
    assert config_of("mimo_v2_flash", keys, tmp_path).attention_value_scale == 0.6
    assert config_of("mimo_v2_flash", absent, tmp_path).attention_value_scale == 1


def test_only_the_first_mistral_gets_a_window(tmp_path):
    first = MistralConfig()  # whose defaults are those of Mistral-7B-v0.1
    keys = {
        "embedding_length": first.hidden_size,
        "feed_forward_length": first.intermediate_size,
        "attention.head_count": first.num_attention_heads,
        "attention.head_count_kv": first.num_key_value_heads,
        "rope.freq_base": first.rope_parameters["rope_theta"],
        "rope.scaling.factor": None,
    }
    with pytest.warns(KTransformersWarning, match="those of Mistral-7B-v0.1"):
        config = config_of("llama", keys, tmp_path, first.vocab_size + 2)
    assert (config.model_type, config.sliding_window) == ("mistral", first.sliding_window)
    for change in ({"rope.freq_base": 1e6}, {"feed_forward_length": 11008}, {"attention.sliding_window": 0}):
        assert config_of("llama", keys | change, tmp_path, first.vocab_size).model_type == "llama"
    assert config_of("llama", keys, tmp_path, 128256).model_type == "llama"


@pytest.mark.parametrize(
    ("architecture", "pre", "original"),
    [
        ("qwen2", "deepseek-r1-qwen", Qwen2Tokenizer),
        ("qwen3moe", "qwen2", Qwen2Tokenizer),
        ("qwen35moe", "qwen35", Qwen3_5Tokenizer),
        ("olmoe", "olmo", GPTNeoXTokenizer),
    ],
)
def test_text_is_normalized_as_in_the_original(architecture, pre, original, tmp_path):
    values = vocabularies.byte_level(pre) | {"general.architecture": architecture}
    ids = {token: index for index, token in enumerate(values["tokens"])}
    theirs = original(vocab=ids, merges=[tuple(merge.split(" ")) for merge in values["merges"]])
    texts = ["cafe\u0301 \u1112\u1161\u11ab \u212b \uf900", *vocabularies.TEXTS]
    assert tokenizer_of(values, tmp_path)(texts).input_ids == theirs(texts, add_special_tokens=False).input_ids


@pytest.mark.parametrize(
    "values",
    [
        {"general.architecture": "llama"},
        {"general.architecture": "qwen2", "pre": "llama-bpe"},
        {"general.architecture": "qwen2", "tokenizer.ggml.normalizer.nfc": False},
    ],
)
def test_other_tokenizers_keep_the_text(values, tmp_path):
    tokenizer = tokenizer_of(vocabularies.byte_level("qwen2") | values, tmp_path)
    assert tokenizer.decode(tokenizer.encode("e\u0301", add_special_tokens=False)) == "e\u0301"


@pytest.mark.parametrize(
    ("index", "token", "expected"),
    [
        (151643, "<|endoftext|>", "It|'S| |1|2|3|4"),
        pytest.param(128000, "<|begin_of_text|>", "It|'S| |123|4", marks=pytest.mark.full),
    ],
    ids=["Qwen1.5", "Llama 3"],
)
def test_an_early_file_is_known_by_its_vocabulary(index, token, expected, tmp_path):
    filler = [(f"x{n}", TokenType.NORMAL) for n in range(len(vocabularies.byte_level()["tokens"]), index)]
    tokenizer = tokenizer_of(vocabularies.byte_level(None, [*filler, (token, TokenType.CONTROL)]), tmp_path)
    assert words(tokenizer, "It'S 1234") == expected.split("|")


@pytest.mark.download
def test_granite_3_1_splits_text_as_its_original_does(tmp_path):
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    original, config = PreTrainedTokenizerFast.from_pretrained(name), load_config(name)
    merges = json.loads(original.backend_tokenizer.to_str())["model"]["merges"]
    values = {
        "general.architecture": "granitemoe",
        "granitemoe.embedding_length": config.hidden_size,
        "granitemoe.context_length": config.max_position_embeddings,
        "model": "gpt2",
        "pre": "refact",
        "tokens": original.convert_ids_to_tokens(range(len(original))),
        "merges": [" ".join(pair) for pair in merges],
    }
    text = "total =    12\n        345"
    assert tokenizer_of(values, tmp_path).encode(text) == original.encode(text)
    assert tokenizer_of(values | {"granitemoe.context_length": 4096}, tmp_path).encode(text) != original.encode(text)
