"""Tokenizers from a GGUF's metadata and from tiktoken.model."""

import base64
import json
import pickle
import random
from pathlib import Path

import pytest
from gguf import TokenType
from transformers import AutoTokenizer, GemmaTokenizer, PreTrainedTokenizerFast, pipeline

from ktransformers import KTransformersError, load, load_tokenizer
from ktransformers.chat.detokenizer import Vocabulary
from ktransformers.errors import KTransformersWarning
from ktransformers.loading.tokenizer_gguf import stop_tokens
from ktransformers.loading.tokenizer_pipelines import PRE_TOKENIZERS
from ktransformers.weights.sources import open_weights
from tests.optimize.test_loading import FIXTURES
from tests.support import llama_cpp, vocabularies
from tests.support.vocabularies import byte_level, gemma4, sentencepiece

CONTROL, NORMAL, UNUSED, USER_DEFINED = TokenType.CONTROL, TokenType.NORMAL, TokenType.UNUSED, TokenType.USER_DEFINED
HELLO = [{"role": "user", "content": "abc"}]
TEMPLATE = "tokenizer.chat_template"


@pytest.fixture
def write(tmp_path):
    return lambda values: vocabularies.write(tmp_path / "vocabulary.gguf", values)


@pytest.fixture
def build(write):
    return lambda values: load_tokenizer(write(values))


def words(tokenizer, text):
    backend = tokenizer.backend_tokenizer
    return [text[start:stop] for _, (start, stop) in backend.pre_tokenizer.pre_tokenize_str(text)]


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("olmo", "It|'|S| camelCase| 12345| a天|\u0301.|\n|/"),
        ("refact", "It|'|S| camelCase| |1|2|3|4|5| a天|\u0301.|\n|/"),
        ("llama-bpe", "It|'S| camelCase| |123|45| a天|\u0301.\n|/"),
        ("qwen2", "It|'S| camelCase| |1|2|3|4|5| a天|\u0301.\n|/"),
        ("qwen35", "It|'S| camelCase| |1|2|3|4|5| a天\u0301|.\n|/"),
        ("gpt-4o", "It'S| camel|Case| |123|45| a天\u0301|.\n/"),
        ("tekken", "It|'S| camel|Case| |1|2|3|4|5| a天\u0301|.\n/"),
        ("kimi-k2", "It'S| camel|Case| |123|45| a|天|\u0301|.\n|/"),
        ("deepseek-llm", "It|'|S| camelCase| |12345| a|天|\u0301|.|\n|/"),
        ("deepseek-coder", "It|'|S| camelCase| |1|2|3|4|5| a|天|\u0301|.|\n|/"),
        ("deepseek-v3", "It|'S| camelCase| |123|45| a|天|\u0301|.\n|/"),
    ],
)
def test_each_family_cuts_words_its_own_way(build, pre, expected):
    assert words(build(byte_level(pre)), expected.replace("|", "")) == expected.split("|")


@pytest.mark.parametrize("pre", ["kimi-k2", "gpt-4o"])
def test_case_in_any_script_ends_a_word_as_in_the_original(build, pre):
    assert words(build(byte_level(pre)), "приветМир") == ["привет", "Мир"]


def test_only_some_families_take_a_word_whole_without_merges(build):
    assert [len(build(byte_level(pre)).tokenize("Unmerged")) > 1 for pre in ("glm4", "qwen2")] == [False, True]


def test_text_is_normalized_only_if_the_file_asks(build):
    for asks, expected in ((None, "e\u0301"), (True, "\xe9")):
        tokenizer = build(byte_level(**{"tokenizer.ggml.normalizer.nfc": asks}))
        assert tokenizer.decode(tokenizer.encode("e\u0301")) == expected


def test_sentencepiece_merges_by_score_and_falls_back_on_bytes(build):
    tokenizer = build(sentencepiece())
    assert tokenizer.tokenize("abc cabc é") == ["▁abc", "▁", "c", "a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert tokenizer.tokenize("a      b") == ["▁a", "▁▁▁▁", "▁▁", "b"]
    assert tokenizer.tokenize("a[INST]a</s>b") == ["▁a", "[INST]", "▁a", "</s>", "▁", "b"]
    assert build(sentencepiece(add_space_prefix=False)).tokenize("a[INST]a") == ["a", "[INST]", "a"]


def test_without_true_scores_the_order_of_the_ids_decides(build):
    for scores in (None, [-1000.0] * len(sentencepiece()["tokens"])):
        assert build(sentencepiece(scores=scores)).tokenize("cabc") == ["▁", "c", "a", "bc"]


def test_gemma4_merges_by_its_list_and_falls_back_on_bytes(build):
    assert build(gemma4()).tokenize("abc ab é") == ["a", "bc", "▁", "ab", "▁", "<0xC3>", "<0xA9>"]


@pytest.mark.parametrize("values", [byte_level, sentencepiece, gemma4])
def test_it_is_a_stock_tokenizer(values, build, tmp_path):
    tokenizer = build(values() | {TEMPLATE: "{{ messages[0].content }}", f"{TEMPLATE}.rag": "rag"})
    assert type(tokenizer) is PreTrainedTokenizerFast
    tokenizer.save_pretrained(tmp_path / "saved")
    texts = vocabularies.TEXTS
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    assert batch.attention_mask[:, -1].all()
    for same in (tokenizer, AutoTokenizer.from_pretrained(tmp_path / "saved"), pickle.loads(pickle.dumps(tokenizer))):
        assert same(texts, padding=True).input_ids == batch.input_ids.tolist()
        assert same.batch_decode(batch.input_ids, skip_special_tokens=True) == texts
        assert same.apply_chat_template(HELLO, chat_template="rag", tokenize=False).endswith("rag")


@pytest.mark.parametrize("named", ["LlamaTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer"])
def test_a_folders_own_pre_tokenizer_wins_over_the_class_that_it_names(named, build, tmp_path):
    original, folder = build(byte_level("deepseek-v3")), tmp_path / "folder"
    original.save_pretrained(folder)
    (folder / "config.json").write_text('{"model_type": "qwen3"}')
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": named, "eos_token": "<eos>"}))
    texts, tokenizer = vocabularies.shuffled_texts(20), load_tokenizer(folder)
    assert tokenizer(texts).input_ids == original(texts).input_ids
    assert tokenizer.batch_decode(tokenizer(texts).input_ids) == texts


def test_pipeline():
    model, tokenizer = load(FIXTURES / "mixtral.gguf")
    ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt").input_ids
    expected = tokenizer.decode(model.generate(ids, max_new_tokens=4)[0, ids.shape[1] :], skip_special_tokens=True)
    [output] = pipeline("text-generation", model, tokenizer=tokenizer)(HELLO, max_new_tokens=4, do_sample=False)
    assert output["generated_text"][-1]["content"] == expected


def test_control_and_user_defined_tokens_stay_whole(build):
    user, spaces = "<\uff5cUser\uff5c>", "   "
    tokenizer = build(byte_level(added=[(user, CONTROL), (spaces, USER_DEFINED), ("üü", USER_DEFINED)]))
    ids = tokenizer.encode(text := f"a{user}<think>{spaces}üü<eos>")
    assert tokenizer.convert_ids_to_tokens(ids) == ["a", user, "<think>", spaces, "üü", "<eos>"]
    assert tokenizer.decode(ids) == text
    assert tokenizer.decode(ids, skip_special_tokens=True) == f"a<think>{spaces}üü"


def test_the_end_of_the_reasoning_stays_visible_if_the_template_knows_it(build):
    for template, expected in (("</think>", "a</think>b"), ("other", "ab")):
        tokenizer = build(byte_level(added=[("</think>", CONTROL)], **{TEMPLATE: template}))
        assert tokenizer.decode(tokenizer.encode("a</think>b"), skip_special_tokens=True) == expected


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<bos>", "  {% if true %}\n{% endif %}"])
def test_a_chat_has_one_bos(build, start):
    tokenizer = build(byte_level("llama-bpe", **{TEMPLATE: start + "{{ messages[0].content }}"}))
    expected = [tokenizer.bos_token_id, *tokenizer.encode("abc", add_special_tokens=False)]
    assert tokenizer.apply_chat_template(HELLO).input_ids == tokenizer.encode("abc") == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (lambda: byte_level("qwen2"), "a"),
        (lambda: byte_level("qwen2", add_bos_token=True, add_eos_token=True), "<bos>a<eos>"),
        (lambda: byte_level("tekken"), "<bos>a"),
        (lambda: byte_level("llama-bpe", add_bos_token=False), "a"),
        (sentencepiece, "<s> a"),
        (lambda: sentencepiece(add_bos_token=False), "a"),
        (lambda: gemma4(add_bos_token=False), "<s>a"),
    ],
)
def test_what_is_added_by_default(build, values, expected):
    tokenizer = build(values())
    assert tokenizer.decode(tokenizer.encode("a")) == expected


def test_a_role_that_points_at_plain_text_or_nowhere_changes_nothing(build):
    plain = build(byte_level())
    tokenizer = build(byte_level(bos_token_id=plain.vocab["e"], padding_token_id=2**32 - 1, unknown_token_id=-1))
    assert (tokenizer.bos_token, tokenizer.unk_token, tokenizer.pad_token) == (None, None, "<eos>")
    assert tokenizer(vocabularies.TEXTS).input_ids == plain(vocabularies.TEXTS).input_ids


def test_old_files_without_token_types(build):
    tokenizer = build(byte_level(added=[("<|im_end|>", NORMAL)], token_type=None))
    assert tokenizer.tokenize("<bos><|im_end|><eos>") == ["<bos>", "<|im_end|>", "<eos>"]


def test_padding_repeated_and_empty_tokens_keep_their_ids(build, tmp_path):
    first = len(byte_level()["tokens"])
    added = [("<x>", CONTROL), ("", NORMAL), ("<x>", CONTROL), (f"[PAD{first + 3}]", USER_DEFINED), ("<u>", UNUSED)]
    values = byte_level(added=added)
    tokenizer = build(values | {"merges": [*values["merges"], values["merges"][0], "no such", "nospace"]})
    tokenizer.save_pretrained(tmp_path / "saved")
    for same in (tokenizer, AutoTokenizer.from_pretrained(tmp_path / "saved")):
        assert (len(same), same.encode("<x>")) == (first + 5, [first + 2])
        assert same.batch_decode([[first + offset] for offset in range(4)]) == ["<x>", "", "<x>", ""]
        assert max(same.encode(f"[PAD{first + 3}]<u>")) < first
        assert same(vocabularies.TEXTS).input_ids == build(byte_level())(vocabularies.TEXTS).input_ids


def test_a_token_that_is_no_utf8_does_not_take_the_place_of_the_replacement_character(write):
    path = write(sentencepiece())
    path.write_bytes(path.read_bytes().replace(b"\6" + bytes(7) + b"[INST]", b"\1" + bytes(7) + b"\xff") + bytes(5))
    tokenizer, index = load_tokenizer(path), sentencepiece()["tokens"].index("\ufffd")
    assert tokenizer.encode("\ufffd")[-1] == index
    assert tokenizer.decode([index + 1]) == "\ufffd"


@pytest.mark.parametrize(
    ("added", "values", "expected"),
    [
        (["<|im_end|>", "<|im_start|>", "<|file_sep|>"], {}, ["<eos>", "<|im_end|>", "<|file_sep|>"]),
        (
            ["<|user|>", "<|observation|>"],
            {"eot_token_id": 0, "eom_token_id": 1},
            ["<eos>", "<|user|>", "<|observation|>"],
        ),
        (["<|end|>"], {}, ["<eos>", "<|end|>"]),
        (["<|end|>", "<|return|>", "<|call|>"], {"eot_token_id": 0}, ["<eos>", "<|return|>", "<|call|>"]),
        (["</s>"], {"eot_token_id": 10**6}, ["<eos>", "</s>"]),
    ],
)
def test_stop_tokens(write, added, values, expected):
    first = len(byte_level()["tokens"])
    values = byte_level(added=[(text, CONTROL) for text in added], **{key: first + at for key, at in values.items()})
    assert [values["tokens"][index] for index in stop_tokens(open_weights(write(values)))] == expected


def test_the_html_tag_in_qwens_vocabulary_is_plain_text(write):
    path = write(values := byte_level(added=[("</s>", NORMAL)]))
    assert stop_tokens(open_weights(path)) == [values["eos_token_id"]]
    assert len(load_tokenizer(path).encode("</s>")) > 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"pre": "next-year"}, "unknown pre-tokenizer 'next-year' .* tokenizer.json .* beside the file"),
        ({"model": "bert"}, "unknown tokenizer model 'bert'"),
        ({"model": "no_vocab", "tokens": None}, "holds no tokenizer"),
        ({"model": None}, "required metadata key tokenizer.ggml.model"),
        ({"merges": None}, "required metadata key tokenizer.ggml.merges"),
        ({"model": "gemma4", "merges": None}, "required metadata key tokenizer.ggml.merges"),
        ({"pre": "llama-bpe", "bos_token_id": None}, "required metadata key tokenizer.ggml.bos_token_id"),
        ({"pre": "llama-bpe", "bos_token_id": 10**6}, "bos_token_id 1000000, which is no special token"),
        ({"tokens": [1, 2]}, "tokens is no array of str"),
        ({"token_type": [1, 1]}, "token_type has 2 items"),
        ({"model": "llama", "scores": "high"}, "scores is no array of float"),
    ],
    ids=str,
)
def test_bad_metadata(build, change, words):
    with pytest.raises(KTransformersError, match=f"vocabulary.gguf .*{words}"):
        build(byte_level() | change)


def test_a_file_from_before_pre_tokenizers_had_names_warns(build):
    with pytest.warns(KTransformersWarning, match="lacks the metadata key tokenizer.ggml.pre"):
        assert words(build(byte_level(None)), "it's 12345") == ["it", "'", "s", " ", "123", "45"]


class TestKimi:
    TOKENS = (*(bytes([byte]) for byte in range(256)), b"bc", b"ab", b"abc", b"cC", b"whole")

    @pytest.fixture
    def folder(self, tmp_path):
        lines = [b"%s %d\r\n" % (base64.b64encode(token), rank) for rank, token in enumerate(self.TOKENS)]
        (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
        (tmp_path / "config.json").write_text('{"model_type": "kimi_k2"}')
        (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit")
        settings = {
            "tokenizer_class": "TikTokenTokenizer",
            "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
            "added_tokens_decoder": {
                "261": {"content": "[BOS]", "special": True},
                "264": {"content": "<|tool_call_begin|>", "special": False},
            },
            "bos_token": "[BOS]",
            "chat_template": "old",
        }
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        return tmp_path

    def test_the_folder_needs_no_remote_code(self, folder):
        tokenizer = load_tokenizer(folder)
        ids = tokenizer.encode("[BOS]abcCab\nwhole<|tool_call_begin|>é")
        assert ids == [261, 258, ord("C"), 257, ord("\n"), 260, 264, 0xC3, 0xA9]
        assert tokenizer.decode(ids, skip_special_tokens=True) == "abcCab\nwhole<|tool_call_begin|>é"
        assert (tokenizer.bos_token_id, len(tokenizer), tokenizer.chat_template) == (261, 261 + 256, "old")
        (folder / "chat_template.jinja").write_text("new", encoding="utf-8-sig")
        assert load_tokenizer(folder).chat_template == "new"

    def test_a_gguf_needs_no_merges(self, build):
        tokenizer = build({"model": "gpt2", "pre": "kimi-k2", "tokens": ["a", "b", "c", "bc", "ab"]})
        assert tokenizer.tokenize("abcab") == ["a", "bc", "ab"]

    @pytest.mark.parametrize(
        ("name", "content", "words"),
        [
            ("tiktoken.model", "IQ== 0\nIg", "truncated or corrupt"),
            ("tiktoken.model", "version https://git-lfs.github.com/spec/v1", "git-lfs pointer"),
            ("tokenizer_config.json", '{"tokenizer_class": "QWenTokenizer"}', "only in its Python code"),
            ("tokenizer_config.json", '{"added_tokens_decoder": []}', "cannot load the tokenizer"),
        ],
    )
    def test_bad_files(self, folder, name, content, words):
        (folder / name).write_text(content)
        with pytest.raises(KTransformersError, match=words):
            load_tokenizer(folder)


def assert_same_ids_as_llama_cpp(path, texts):
    ours, theirs = load_tokenizer(path), llama_cpp.vocabulary(path)
    assert ours(texts).input_ids == [theirs.tokenize(text.encode(), special=True) for text in texts]


@pytest.mark.full
@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_byte_level_against_llama_cpp(write, pre):
    texts = [*vocabularies.TEXTS, "a<think> b<eos>\n"]
    # Where llama.cpp departs from these models' own tokenizers; see docs/models.md.
    if pre in ("deepseek-llm", "deepseek-coder"):
        texts = [text.replace("\u3000", "").replace("\xa0", "") for text in texts]
    elif pre == "kimi-k2":
        texts = [text.lower() for text in texts if not {"\u0301", "\u0e31", "\ufe0f"} & set(text)]
    whole_word = [] if pre == "kimi-k2" else ["Unmerged"]
    assert_same_ids_as_llama_cpp(write(byte_level(pre)), vocabularies.shuffled_texts(500, texts) + whole_word)


@pytest.mark.full
@pytest.mark.parametrize("add_space_prefix", [None, False])
def test_sentencepiece_against_llama_cpp(write, add_space_prefix):
    generator = random.Random(0)
    texts = ["".join(generator.choices([*"abc    \né", "[INST]", "</s>"], k=20)) for _ in range(500)]
    assert_same_ids_as_llama_cpp(write(sentencepiece(add_space_prefix=add_space_prefix)), texts)


# All of its byte-level and SentencePiece vocabularies that come with texts and their ids.
PUBLISHED = ["command-r", "deepseek-coder", "deepseek-llm", "falcon", "gpt-2", "llama-bpe", "llama-spm", "mpt"]
PUBLISHED += ["gemma-4", "phi-3", "qwen2", "qwen35", "refact", "starcoder"]


@llama_cpp.needs_source
@pytest.mark.full(but=["deepseek-coder", "llama-spm", "qwen2"])
@pytest.mark.parametrize("name", PUBLISHED)
def test_llama_cpps_published_ids(name):
    path = llama_cpp.SOURCE / f"models/ggml-vocab-{name}.gguf"
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    tokenizer = load_tokenizer(path)
    if name == "qwen35":  # we normalize to NFC as Qwen does, and llama.cpp's ids are for unnormalized accents
        assert tokenizer.encode("e\u0301") == tokenizer.encode("\xe9")
        tokenizer.backend_tokenizer.normalizer = None
    assert len(texts) > 40
    assert tokenizer(texts, add_special_tokens=False).input_ids == expected


@llama_cpp.needs_source
@pytest.mark.full
def test_gemma4_from_its_gguf_and_from_a_folder_is_transformers_own(tmp_path):
    path = llama_cpp.SOURCE / "models/ggml-vocab-gemma-4.gguf"
    file = open_weights(path)
    tokens, merges = (file.array(f"tokenizer.ggml.{key}", str) for key in ("tokens", "merges"))
    ids = {token: index for index, token in enumerate(tokens)}
    original = GemmaTokenizer(ids, [tuple(merge.split(" ")) for merge in merges])
    original.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "gemma4"}')
    texts = vocabularies.shuffled_texts(300, [*vocabularies.TEXTS, "\U00013000 <b>a</s>" + "\n" * 40 + " " * 40])
    expected = original(texts, add_special_tokens=False).input_ids
    assert any(tokens[token].startswith("<0x") for row in expected for token in row)
    for tokenizer in map(load_tokenizer, (path, tmp_path)):
        assert tokenizer(texts, add_special_tokens=False).input_ids == expected
        vocabulary = Vocabulary(tokenizer, len(tokens))
        assert [b"".join(map(vocabulary.bytes_of, row)).decode() for row in expected] == texts
    assert [tokens[index] for index in stop_tokens(file)] == ["<eos>", "<|tool_response>", "<turn|>"]


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "pre"),
    # Granite's tokenizer.json has GPT-2's pattern, though llama.cpp's converter writes "refact" for it.
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("ibm-granite/granite-3.1-1b-a400m-instruct", "gpt-2")],
)
def test_against_the_original_tokenizer(build, name, pre):
    original = PreTrainedTokenizerFast.from_pretrained(name)
    tokens, added = original.convert_ids_to_tokens(range(len(original))), original.added_tokens_decoder
    merges = json.loads(original.backend_tokenizer.to_str())["model"]["merges"]
    values = {"model": "gpt2", "pre": pre, "tokens": tokens, "merges": [" ".join(pair) for pair in merges]}
    values["token_type"] = [int(CONTROL if index in added else NORMAL) for index in range(len(tokens))]
    tokenizer = build(values | {"eos_token_id": original.eos_token_id, TEMPLATE: original.chat_template})
    texts = vocabularies.shuffled_texts(500)
    assert tokenizer(texts).input_ids == original(texts).input_ids
    assert tokenizer.apply_chat_template(HELLO).input_ids == original.apply_chat_template(HELLO).input_ids
