"""What a source can be, and which of its files win."""

import json
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import constants

from ktransformers import KTransformersError, load, load_config, load_tokenizer, optimize_and_load_gguf
from ktransformers.cli.main import main
from ktransformers.errors import KTransformersWarning
from ktransformers.weights import gguf_file
from ktransformers.weights.gguf_file import gguf_models, tags, with_tag
from ktransformers.weights.sources import open_weights
from tests.optimize.test_loading import FIXTURES, fixture_model
from tests.support import hub, tiny, vocabularies

MIXTRAL = FIXTURES / "mixtral.gguf"
SHARDS = sorted(FIXTURES.glob("qwen3_moe-*.gguf"))
HELLO = [{"role": "user", "content": "Hello"}]


def assert_is_fixture(model, family):
    expected = np.load(FIXTURES / f"{family}.npz")
    logits = tiny.logits(model, torch.tensor(expected["input_ids"]).view(1, -1))[0]
    assert tiny.relative_error(logits, torch.tensor(expected["logits"]).float()) < 0.03


def copy_shards(folder):
    folder.mkdir(parents=True)
    return [folder / shutil.copy(shard, folder) for shard in SHARDS]


@pytest.fixture
def file(tmp_path):
    return tmp_path / shutil.copy(MIXTRAL, tmp_path)


def save_own_files(folder):
    """A config and a tokenizer that fit the Mixtral file, and can be told from its metadata."""
    fixture_model("mixtral", max_position_embeddings=77).config.save_pretrained(folder)
    tokenizer = load_tokenizer(MIXTRAL)
    tokenizer.chat_template = "the folder's"
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": 5}')


@pytest.mark.parametrize("name", ["mixtral.gguf", "deepseek_v3.split_kv_b.gguf", "qwen3_moe-00004-of-00004.gguf"])
def test_a_lone_gguf_is_enough_and_its_headers_are_read_once(name, monkeypatch):
    read, read_header = [], gguf_file.read_header
    monkeypatch.setattr(gguf_file, "read_header", lambda file: read.append(file.name) or read_header(file))
    model, tokenizer = load(FIXTURES / name)
    assert len(read) == len(set(read))
    assert_is_fixture(model, name.replace("-", ".").partition(".")[0])
    assert tokenizer.apply_chat_template(HELLO, tokenize=False) == "<|im_start|>user\nHello<|im_end|>\n"
    assert tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id) == ["<|im_end|>", "<|endoftext|>"]


def test_a_config_leads_back_to_its_own_file(file, tmp_path):
    shutil.copy(FIXTURES / "deepseek_v3.kv_b.gguf", tmp_path)
    assert_is_fixture(optimize_and_load_gguf(tiny.empty(load_config(file))), "mixtral")
    save_own_files(tmp_path)
    assert_is_fixture(optimize_and_load_gguf(tiny.empty(load_config(file))), "mixtral")


def test_the_models_own_files_win(file, tmp_path):
    save_own_files(tmp_path)
    for source in (file, tmp_path):
        model, tokenizer = load(source)
        assert model.config.max_position_embeddings == 77
        assert (tokenizer.chat_template, model.generation_config.eos_token_id) == ("the folder's", [5, 378])


def test_what_the_folder_lacks_comes_from_the_metadata(file, tmp_path):
    save_own_files(tmp_path)
    for name in ("chat_template.jinja", "tokenizer_config.json", "generation_config.json"):
        (tmp_path / name).unlink()
    for source in (file, tmp_path):
        model, tokenizer = load(source)
        assert (tokenizer.eos_token, 378 in model.generation_config.eos_token_id) == ("<|im_end|>", True)
        assert tokenizer.apply_chat_template(HELLO, tokenize=False).startswith("<|im_start|>user")
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "chat_template.jinja").write_text("mended")
    assert load_tokenizer(tmp_path).get_vocab() == load_tokenizer(MIXTRAL).get_vocab()
    assert load_tokenizer(file).chat_template == "mended"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-8"])
def test_files_saved_with_a_bom_or_in_capitals(encoding, tmp_path):
    save_own_files(tmp_path)
    for path in list(tmp_path.iterdir()):
        text = path.read_text("utf-8")
        path.unlink()
        path.with_name(path.name.upper() if encoding == "utf-8" else path.name).write_text(text, encoding)
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.chat_template, tokenizer.eos_token) == ("the folder's", "<|im_end|>")
    assert tokenizer(vocabularies.TEXTS).input_ids == load_tokenizer(MIXTRAL)(vocabularies.TEXTS).input_ids


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("generation_config.json", '{"eos_token_id": "5"}', "eos_token_id is '5', and must be token ids"),
        ("generation_config.json", '{"do_sample": "false"}', "do_sample is 'false', and must be true or false"),
        ("tokenizer_config.json", '{"model_max_length": "many"}', "cannot load the tokenizer"),
        ("tokenizer_config.json", "{,}", "tokenizer_config.json is not valid JSON"),
    ],
)
def test_bad_settings(name, content, words, file, tmp_path, no_reads):
    save_own_files(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(KTransformersError, match=words):
        load(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "qwen3_moe"},
        {"model_type": "llama", "num_local_experts": None},
        {"model_type": "unheard_of"},
        {"hidden_size": 256},
        {"num_hidden_layers": 1},
        {"num_attention_heads": 8},
        {"num_local_experts": 4},
        {"vocab_size": 300},
    ],
    ids=str,
)
def test_another_models_files_beside_a_gguf_are_passed_over(change, file, tmp_path):
    save_own_files(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | change))
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.warns(KTransformersWarning, match="is not applied to mixtral.gguf, because the config.json there"):
        model, tokenizer = load(file)
    assert model.config.to_dict() == load_config(MIXTRAL).to_dict() | {"_name_or_path": str(file)}
    assert (tokenizer.eos_token, model.generation_config.eos_token_id) == ("<|im_end|>", [378, 376])


@pytest.mark.parametrize("stub", [{"model_type": "mixtral"}, {"model_type": "mixtral", "hidden_size": 128}, {}])
def test_a_stub_config_is_passed_over(stub, file, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(stub))
    assert load_config(tmp_path).num_hidden_layers == load_config(file).num_hidden_layers == 2


@pytest.mark.parametrize(("name", "read"), [("config.json", load_config), ("tokenizer.json", load_tokenizer)])
def test_a_broken_file_warns_beside_a_gguf_and_fails_in_a_named_folder(name, read, file, tmp_path):
    save_own_files(tmp_path)
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.warns(KTransformersWarning, match=f"{name} is a git-lfs pointer.*is ignored"):
        assert read(file).vocab_size == 384
    with pytest.raises(KTransformersError, match=f"{name} is a git-lfs pointer"):
        read(tmp_path)


def test_a_named_folders_tokenizer_wins_with_a_warning_if_it_differs(file, tmp_path):
    save_own_files(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.warns(KTransformersWarning, match="has other tokens"):
        assert load_tokenizer(tmp_path).eos_token == "<|end|>"
    assert load_tokenizer(file).eos_token == "<|im_end|>"


@pytest.mark.parametrize(
    "damage", [{"tokenizer.ggml.pre": "next-year"}, {"tokenizer.ggml.tokens": None}, {"llama.embedding_length": None}]
)
def test_the_original_files_mend_bad_metadata(damage, tmp_path):
    path = vocabularies.rewrite(MIXTRAL, tmp_path / "model.gguf", damage)
    with pytest.raises(KTransformersError, match=next(iter(damage))):
        load(path)
    save_own_files(tmp_path)
    model, tokenizer = load(path)
    assert_is_fixture(model, "mixtral")
    assert tokenizer.chat_template == "the folder's"


def test_odd_paths_links_and_subfolders(tmp_path, monkeypatch):
    shards = copy_shards(tmp_path / "mes modèles: 1" / "Q4_K_M")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "current.gguf").symlink_to(shards[2].relative_to(tmp_path))
    (tmp_path / shards[1].name).symlink_to(shards[1])
    (tmp_path / "folder").symlink_to(shards[0].parent)
    for source in (
        "~/mes modèles: 1",
        "~/mes modèles: 1:q4_k_m",
        "~/current.gguf",
        "~/folder",
        tmp_path / shards[1].name,
    ):
        assert [file.fetch().resolve() for file in open_weights(source).files] == [path.resolve() for path in shards]
        assert load_config(load_config(source).name_or_path).model_type == "qwen3_moe"
    shards[2].unlink()
    with pytest.raises(KTransformersError, match=r"current\.gguf is a link to .* which leads to no file"):
        load("~/current.gguf")


def test_a_file_selects_only_its_own_set(tmp_path):
    shards = copy_shards(tmp_path / "all")
    for shard in shards:
        (shard.parent / f"big-{shard.name}").write_bytes(b"not read")
    assert len(open_weights(shards[1]).files) == 4
    with pytest.raises(KTransformersError, match=f"these files: big-{shards[0].name}, {shards[0].name}.$"):
        load(tmp_path / "all")


def test_leftovers_of_the_other_format_are_no_second_model(moe, file, tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"x": "model-00001-of-00002.safetensors"}}')
    assert open_weights(tmp_path).architecture == "llama"
    folder = shutil.copytree(moe.folder, tmp_path / "checkpoint")
    copy_shards(folder / "gguf")
    assert str(open_weights(folder)).endswith("model.safetensors")


NAMES = [
    *("m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_M-imat.gguf", "m-UD-Q4_K_XL.gguf", "m.q4_0.GGUF", "m-IQ4_NL.gguf"),
    *("BF16/m-BF16-00001-of-00002.gguf", "BF16/m-BF16-00002-of-00002.gguf", "Q6_K/m-00001-of-00001.gguf"),
    *("small-Q8_0.gguf", "large-Q8_0.gguf", "m-imatrix-Q2_K.gguf"),
    *("mmproj-F16.gguf", "mtp-m-Q4_0.gguf", "m.imatrix.gguf", "imatrix_unsloth.gguf", "README.md"),
]


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("Q4_0", ["m.q4_0.GGUF"]),
        ("bf16", ["BF16/m-BF16-00001-of-00002.gguf"]),
        ("Q6_K", ["Q6_K/m-00001-of-00001.gguf"]),
        ("Q2_K", ["m-imatrix-Q2_K.gguf"]),
        ("Q8_0", ["small-Q8_0.gguf", "large-Q8_0.gguf"]),
        ("Large-Q8_0.gguf", ["large-Q8_0.gguf"]),
        *((tag, []) for tag in ("Q4_K", "F16", "Q4_NL", "Q4.0", "unsloth")),
    ],
)
def test_tags(tag, expected):
    assert with_tag(gguf_models(NAMES), tag) == expected


def test_every_listed_choice_selects_its_model():
    models = gguf_models(NAMES)
    assert len(models) == 11
    assert [with_tag(models, tag) for tag in tags(models)] == [[name] for name in models]


class TestHub:
    SET = tuple(f"UD-Q4_K_XL/{shard.name.replace('qwen3_moe', 'm-UD-Q4_K_XL')}" for shard in SHARDS)

    @pytest.fixture
    def server(self, tmp_path, monkeypatch):
        files = {name: shard.read_bytes() for name, shard in zip(self.SET, SHARDS, strict=True)}
        files |= dict.fromkeys(("m-BF16.gguf", "a-Q8_0.gguf", "b-Q8_0.gguf", "mmproj-F16.gguf"), MIXTRAL.read_bytes())
        with hub.serving(files | {"config.json": b'{"model_type": "qwen3_moe"}'}, tmp_path, monkeypatch) as server:
            yield server

    def test_a_tag_downloads_just_its_set_which_then_loads_offline(self, server, tmp_path, monkeypatch):
        assert_is_fixture(load(f"{hub.REPOSITORY}:q4_k_xl")[0], "qwen3_moe")
        assert server.downloaded == {*self.SET, "config.json"}
        server.files.clear()
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        [snapshot] = tmp_path.glob("*/snapshots/*")
        for source in (f"{hub.REPOSITORY}:UD-Q4_K_XL", snapshot, snapshot / self.SET[2]):
            assert_is_fixture(load(source)[0], "qwen3_moe")
        with pytest.raises(KTransformersError, match="cannot be reached, and the cache has no 'BF16'"):
            load(f"{hub.REPOSITORY}:BF16")

    def test_the_plan_the_config_and_the_tokenizer_need_only_headers(self, server, capsys):
        with pytest.raises(SystemExit) as exit_:
            main(["plan", f"{hub.REPOSITORY}:UD-Q4_K_XL"])
        assert (exit_.value.code, "Qwen3MoeForCausalLM" in capsys.readouterr().out) == (0, True)
        config = load_config(f"{hub.REPOSITORY}:bf16")
        assert load_tokenizer(f"{hub.REPOSITORY}:bf16").eos_token == "<|im_end|>"
        assert server.downloaded == {"config.json"}
        assert_is_fixture(optimize_and_load_gguf(tiny.empty(config)), "mixtral")
        assert server.downloaded == {"config.json", "m-BF16.gguf"}

    def test_a_rule_file_may_name_a_tag(self, server, rules, tmp_path):
        copy_shards(tmp_path / "local" / "Q4_K_M")
        for source in (f"{hub.REPOSITORY}:UD-Q4_K_XL", "local:Q4_K_M"):
            path = rules(f"weights: {source}\nrules: []")
            assert_is_fixture(optimize_and_load_gguf(fixture_model("qwen3_moe"), path), "qwen3_moe")

    @pytest.mark.parametrize(
        ("source", "words"),
        [
            (hub.REPOSITORY, "several models. Choose one, as in maker/model-GGUF:UD-Q4_K_XL, from: UD-Q4_K_XL, a-Q8_0"),
            (f"{hub.REPOSITORY}:F16", "has no 'F16'. Choose from: UD-Q4_K_XL, a-Q8_0.gguf, b-Q8_0.gguf, BF16."),
            (f"{hub.REPOSITORY}:Q8_0", "after the colon: a-Q8_0.gguf, b-Q8_0.gguf."),
            ("maker/other:Q8_0", "'maker/other' is neither a path on this machine nor a hub model"),
        ],
    )
    def test_an_unclear_choice_lists_the_choices(self, server, source, words):
        with pytest.raises(KTransformersError) as error:
            load(source)
        assert words in str(error.value)
        assert server.downloaded <= {"config.json"}


def test_shards_of_experts_that_come_from_elsewhere_are_not_needed(moe, tmp_path, monkeypatch):
    moe.stock.save_pretrained(tmp_path / "sharded", max_shard_size="50KB")
    files = {path.name: path.read_bytes() for path in (tmp_path / "sharded").iterdir()}
    shard_of = json.loads(files["model.safetensors.index.json"])["weight_map"]
    needless = set(shard_of.values()) - {shard for name, shard in shard_of.items() if ".experts." not in name}
    with hub.serving(files, tmp_path, monkeypatch) as server:
        for is_offline in (False, True):
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
            model = optimize_and_load_gguf(moe.empty(), None, hub.REPOSITORY, expert_weights=moe.folder)
            tiny.assert_same_logits(model, moe.stock)
    assert needless and not needless & server.downloaded


def test_a_failed_download_of_the_experts_leaves_the_model_as_it_was(tmp_path, monkeypatch):
    model = fixture_model("mixtral")
    stock = list(model.modules())
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: 1 / 0)
    files = {"m.gguf": MIXTRAL.read_bytes()}
    with hub.serving(files, tmp_path, monkeypatch), pytest.raises(KTransformersError, match="cannot download"):
        optimize_and_load_gguf(model, None, MIXTRAL, expert_weights=hub.REPOSITORY)
    assert list(model.modules()) == stock
