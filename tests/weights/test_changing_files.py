"""Files that change while they are read give an error, never a mix of two models."""

import os
import resource
import shutil

import pytest
import torch
from safetensors.torch import load_file

from ktransformers import KTransformersError, load, optimize_and_load_gguf
from ktransformers.convert.conversion import convert
from ktransformers.loading.tokenizer import read_tokenizer
from ktransformers.optimize.optimize import plan_pretrained
from ktransformers.optimize.options import Options
from ktransformers.weights.sources import ModelSource
from ktransformers.weights.tensor import FileTensor
from tests.optimize.test_loading import FIXTURES
from tests.support import tiny

CHANGED = "has been changed or replaced since the model was opened"


def other_bytes(path):
    content = path.read_bytes()
    return content[:-64] + bytes(64)


def replace(path):
    (draft := path.with_name("draft")).write_bytes(other_bytes(path))
    shutil.copystat(path, draft)
    draft.replace(path)


def rewrite(path):
    """As `cp -p` does: the same inode, size and time."""
    status = path.stat()
    path.write_bytes(other_bytes(path))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def swap_the_folder(path):
    shutil.copytree(path.parent.rename(path.parent.with_name("old")), path.parent)
    path.write_bytes(other_bytes(path))


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    tiny.stock(tiny.config("qwen3_moe", num_hidden_layers=2)).save_pretrained(folder, max_shard_size="200KB")
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def folder(sharded, tmp_path):
    return shutil.copytree(sharded, tmp_path / "model")


@pytest.fixture
def after_the_first_read(monkeypatch):
    def arrange(change, path):
        def read(tensor, *arguments, real=FileTensor._read_runs):
            rows = real(tensor, *arguments)
            if pending and tensor.file.name == path.name:
                pending.pop()(path)
            return rows

        pending = [change]
        monkeypatch.setattr(FileTensor, "_read_runs", read)

    return arrange


@pytest.mark.parametrize("change", [replace, rewrite, truncate, swap_the_folder])
def test_a_shard_that_changes_while_loading(folder, change, after_the_first_read):
    after_the_first_read(change, sorted(folder.glob("*.safetensors"))[1])
    with pytest.raises(KTransformersError, match=CHANGED):
        load(folder)


def test_a_split_gguf_behind_a_link(tmp_path, after_the_first_read):
    (tmp_path / "set").mkdir()
    shards = [tmp_path / shutil.copy(shard, tmp_path / "set") for shard in sorted(FIXTURES.glob("qwen3_moe-*.gguf"))]
    (tmp_path / "current.gguf").symlink_to(shards[0])
    after_the_first_read(replace, shards[-1])
    with pytest.raises(KTransformersError, match=f"{shards[-1].name} {CHANGED}"):
        load(tmp_path / "current.gguf")
    load(tmp_path / "current.gguf")


def test_a_conversion_publishes_nothing(folder, tmp_path, after_the_first_read):
    after_the_first_read(replace, sorted(folder.glob("*.safetensors"))[1])
    with pytest.raises(KTransformersError, match=CHANGED):
        convert(str(folder), str(tmp_path / "out"), "w8a16", None, False)
    with pytest.raises(KTransformersError, match="from other files"):
        convert(str(folder), str(tmp_path / "out"), "w8a16", None, False)
    assert os.listdir(tmp_path / "out") == ["unfinished"]


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors.index.json", "tokenizer.json", "chat_template.jinja"]
)
def test_side_files_go_with_the_weights(folder, name):
    source = ModelSource(folder)
    assert source.repository.find(name)
    (folder / name).write_bytes((folder / name).read_bytes() + b" ")
    with pytest.raises(KTransformersError, match=f"{name} {CHANGED}"):
        read_tokenizer(source, plan_pretrained(source, None, None, Options())[1].checkpoint.stored)


def test_reads_after_loading(moe, tmp_path):
    file = shutil.copytree(moe.folder, tmp_path / "model") / "model.safetensors"
    model = optimize_and_load_gguf(moe.empty(), None, file)
    name = "model.norm.weight"
    expected, raw = load_file(file)[name].clone(), model.gguf_loader.get_mmap_tensor(name)
    file.write_bytes(bytes(file.stat().st_size))
    assert torch.equal(torch.tensor(raw).view(torch.float32), expected)
    for read in (model.gguf_loader.get_mmap_tensor, model.gguf_loader.load_gguf_tensor):
        with pytest.raises(KTransformersError, match=CHANGED):
            read(name)
    tiny.assert_same_logits(model, moe.stock)


def test_more_shards_than_the_process_may_open(moe, tmp_path):
    moe.stock.save_pretrained(tmp_path, max_shard_size="1KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 32
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 16, limits[1]))
    try:
        model = optimize_and_load_gguf(moe.empty(), None, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    tiny.assert_same_logits(model, moe.stock)
