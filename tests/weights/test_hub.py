"""A repository that changes, stalls or is gated: the real hub client against a mock server."""

import json
import threading

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from transformers import AutoConfig, AutoModelForCausalLM

from ktransformers import KTransformersError, load, load_config, load_tokenizer, optimize_and_load_gguf
from ktransformers.cli.main import main
from ktransformers.convert.conversion import convert
from ktransformers.errors import KTransformersWarning
from tests.optimize.test_loading import FIXTURES
from tests.support import hub, tiny

NAME = hub.REPOSITORY


class Upload:
    """Its weights, its config, its template and its generation defaults each tell it from another."""

    def __init__(self, folder, number):
        self.number = number
        self.stock = tiny.stock(tiny.config("qwen3_moe", num_hidden_layers=1, rms_norm_eps=number / 10))
        for parameter in self.stock.parameters():
            parameter.data += number * 0.05 * torch.randn_like(parameter)
        self.stock.generation_config.max_new_tokens = number
        self.stock.save_pretrained(folder, max_shard_size="150KB")
        tokenizer = tiny.tokenizer()
        tokenizer.chat_template = f"template {number}"
        tokenizer.save_pretrained(folder)
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.shards = sorted(name for name in self.files if name.endswith(".safetensors"))

    def assert_is(self, model, tokenizer):
        tiny.assert_same_logits(model, self.stock)
        assert model.generation_config.max_new_tokens == self.number
        assert tokenizer.chat_template == f"template {self.number}"


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return Upload(tmp_path_factory.mktemp("old"), 1)


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return Upload(tmp_path_factory.mktemp("new"), 2)


@pytest.fixture
def server(old, tmp_path, monkeypatch):
    with hub.serving(old.files, tmp_path / "cache", monkeypatch) as server:
        yield server


def load_offline(source=NAME, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        return load(source, **options)


def run(*arguments):
    with pytest.raises(SystemExit) as exit_:
        main(list(map(str, arguments)))
    return exit_.value.code


def interrupt_at(server, shard):
    def refuse_its_download(method, path):
        return 410 if method == "HEAD" and path.endswith(shard) else None

    server.before_answering = refuse_its_download


def test_a_push_in_the_middle_of_loading_changes_nothing_and_arrives_next_time(server, old, new):
    def push_after_the_first_answer(method, path):
        if "/tree/" in path and len(server.commits) == 1:
            server.push(new.files)

    server.before_answering = push_after_the_first_answer
    old.assert_is(*load(NAME))
    new.assert_is(*load(NAME))
    new.assert_is(*load_offline())


def test_a_download_that_resumes_after_a_push_does_not_mix(server, old, new):
    interrupt_at(server, old.shards[-1])
    with pytest.raises(KTransformersError, match="cannot download"):
        load(NAME)
    assert old.shards[0] in server.downloaded
    server.push(new.files)
    server.before_answering = lambda *_: None
    new.assert_is(*load(NAME))


def test_a_readme_edit_downloads_nothing_and_leaves_the_model_whole_offline(server, old):
    load(NAME)
    server.push(old.files | {"README.md": b"Cite us."})
    server.downloaded.clear()
    assert run("plan", NAME) == 0
    old.assert_is(*load_offline())
    old.assert_is(*load(NAME))
    assert not server.downloaded
    tiny.assert_same_logits(AutoModelForCausalLM.from_pretrained(NAME, local_files_only=True), old.stock)
    assert not huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).warnings


def test_offline_the_last_whole_commit_is_used(server, old, new):
    first = server.refs["main"]
    load(NAME)
    server.push(new.files)
    assert load_config(NAME).rms_norm_eps == 0.2
    old.assert_is(*load_offline())
    AutoConfig.from_pretrained(NAME)  # which moves the cache's `main`
    interrupt_at(server, new.shards[-1])
    with pytest.raises(KTransformersError, match="cannot download"):
        load(NAME)
    with pytest.warns(KTransformersWarning, match=f"those of commit {first} are used"):
        old.assert_is(*load_offline())


def test_tags_that_were_downloaded_at_different_commits_both_load_offline(server):
    files = {"m-F16.gguf": FIXTURES / "mixtral.gguf", "m-Q8_0.gguf": FIXTURES / "deepseek_v3.kv_b.gguf"}
    for tag in ("F16", "Q8_0"):
        server.push({name: path.read_bytes() for name, path in files.items()} | {"README.md": tag.encode()})
        optimize_and_load_gguf(tiny.empty(load_config(f"{NAME}:{tag}")))
    kinds = [load_offline(f"{NAME}:{tag}")[0].config.model_type for tag in ("F16", "Q8_0")]
    assert kinds == ["mixtral", "deepseek_v3"]


def test_a_revision_selects_every_file(server, old, new):
    commit = server.push(new.files, "refs/pr/1")
    for revision in ("refs/pr/1", commit):
        new.assert_is(*load(NAME, revision=revision))
        new.assert_is(*load_offline(revision=revision))
    with pytest.raises(KTransformersError, match="nor a hub model that can be reached"):
        load_offline()
    tokenizer = load_tokenizer(NAME, revision="refs/pr/1")
    new.assert_is(optimize_and_load_gguf(tiny.empty(load_config(NAME, revision="refs/pr/1"))), tokenizer)
    config = AutoConfig.from_pretrained(NAME, revision=commit)
    new.assert_is(optimize_and_load_gguf(tiny.empty(config), revision=commit), tokenizer)
    old.assert_is(*load(NAME))
    del server.commits[commit]
    new.assert_is(*load(NAME, revision=commit))


@pytest.mark.parametrize(
    "command",
    ["plan", "bench", "chat --prompt Hi", "serve --port 0", f"profile {__file__} -o p", "convert out --to w4a16"],
    ids=lambda command: command.split()[0],
)
def test_every_command_takes_a_revision(server, command, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, *rest = command.split()
    assert run(name, NAME, *rest, "--revision", "v9") == 1
    assert f"{NAME} has no branch, tag or commit 'v9'" in capsys.readouterr().err


def test_a_revision_that_cannot_apply_is_refused(moe):
    with pytest.raises(KTransformersError, match="is on this machine"):
        load(moe.folder, revision="main")
    with pytest.raises(KTransformersError, match="must name a branch, a tag or a commit, not 3"):
        load_config(NAME, revision=3)


def test_a_conversion_resumes_after_a_readme_edit_but_not_after_new_weights(server, old, new, tmp_path):
    def run_conversion():
        return convert(NAME, str(tmp_path / "out"), "w8a16", None, False)

    interrupt_at(server, old.shards[-1])
    with pytest.raises(KTransformersError, match="cannot download"):
        run_conversion()
    server.before_answering = lambda *_: None
    server.push(old.files | {name: new.files[name] for name in new.shards})
    with pytest.raises(KTransformersError, match="from other files"):
        run_conversion()
    server.push(old.files | {"README.md": b"Cite us."})
    run_conversion()
    assert json.loads((tmp_path / "out" / "config.json").read_text())["rms_norm_eps"] == 0.1


def test_a_stalled_hub_is_asked_once_and_then_the_cache_is_used(server, old, monkeypatch):
    load(NAME)
    monkeypatch.setattr("ktransformers.weights.hub._LIMIT_IF_CACHED", 0.5)
    monkeypatch.setattr("ktransformers.weights.hub._LIMIT", 0.2)
    asked, is_over = [], threading.Event()
    server.before_answering = lambda method, path: asked.append(path) or (is_over.wait(30) and 410)
    try:
        old.assert_is(*load(NAME))
        assert len(asked) == 1
        with pytest.raises(KTransformersError, match=r"no answer in 0\.2 seconds|timed out"):  # ours or the client's
            load(NAME, revision="other")
    finally:
        is_over.set()


@pytest.mark.parametrize("stalls", [True, False])
def test_the_cache_is_used_if_a_new_commit_is_listed_but_its_files_do_not_come(server, old, new, stalls, monkeypatch):
    load(NAME)
    server.push(new.files)
    monkeypatch.setattr("ktransformers.weights.hub._LIMIT_IF_CACHED", 3)
    is_over = threading.Event()
    server.before_answering = lambda method, path: "/resolve/" in path and (is_over.wait(30 * stalls) or 1) and 403
    try:
        with pytest.warns(KTransformersWarning, match="its new files are out of reach"):
            old.assert_is(*load(NAME))
    finally:
        is_over.set()
    server.before_answering = lambda method, path: None
    new.assert_is(*load(NAME))


def test_held_weights_keep_the_generation_config_of_their_own_revision(server, old):
    server.push(old.files, "v1")
    server.push(old.files | {"generation_config.json": b'{"repetition_penalty": 1.7}'})
    model = optimize_and_load_gguf(AutoModelForCausalLM.from_pretrained(NAME, revision="v1"))
    assert (model.generation_config.repetition_penalty, model.generation_config.max_new_tokens) == (None, 1)


def test_a_gated_repository_says_how_to_get_access(server, old, monkeypatch):
    server.token = "hf_granted"
    with pytest.raises(KTransformersError, match=f"Ask for access at http://.*/{NAME}, .*hf auth login.*HF_TOKEN"):
        load(NAME)
    with monkeypatch.context() as patch:
        patch.setenv("HF_TOKEN", server.token)
        old.assert_is(*load(NAME))
    server.push(old.files | {"README.md": b"Cite us."})
    old.assert_is(*load(NAME))  # from the cache
