"""A table that stays on disk: its rows against other dequantizers, and files that change under it."""

import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ktransformers import KTransformersError
from ktransformers.kernels.cpu import native
from ktransformers.weights.disk_table import DiskTable, gguf_table, take_tables
from ktransformers.weights.files import LocalFile
from ktransformers.weights.gguf_file import read_gguf
from ktransformers.weights.safetensors_file import read_safetensors
from ktransformers.weights.types import TYPES
from tests.support import blocks
from tests.support.gguf_writer import Contents

CPU = native.Cpu(blocks.ISAS[0], 2)
PREFIX = "model.layers.1.ple.ple_embedding.ngram_embedding."
ROWS = torch.randint(50, (3, 401), generator=torch.Generator().manual_seed(0))  # more than are in flight at once


def from_safetensors(folder, *files):
    """Each file's tensors are given by their names below the module."""
    paths = [folder / f"{number}.safetensors" for number in range(len(files))]
    for path, tensors in zip(paths, files, strict=True):
        save_file({PREFIX + name: tensor.clone() for name, tensor in tensors.items()}, path)
    tables, others = take_tables(read_safetensors([LocalFile(path) for path in paths]).tensors)
    assert not others
    return tables[f"{PREFIX}weight"]


def sharded(values, count):
    return {f"shard_{number}.weight": shard for number, shard in enumerate(values.tensor_split(count))}


@pytest.mark.full(but=["BF16", "Q8_0", "IQ4_NL"])
@pytest.mark.parametrize("kind", [kind for kind in blocks.TYPES if kind in TYPES])
def test_rows_of_every_gguf_type(kind, tmp_path):
    stored = blocks.random_rows(kind, 50, {1: 40, 32: 160}.get(blocks.block_columns(kind), 512))
    header = 4 if kind == "NVFP4" else 0
    stored[:, :header] = stored[0, :header]  # one scale for all rows
    tensors = {"before": torch.ones(3)} | blocks.gguf_tensors("table.weight", kind, stored, (50,))
    file = read_gguf(LocalFile(Contents("any", {}, tensors).write(tmp_path / "table.gguf")))
    tensor, expected = gguf_table(file.tensors["table.weight"], None), torch.tensor(blocks.dequantize(stored, kind))
    for isa in blocks.ISAS:
        torch.testing.assert_close(DiskTable.open(native.Cpu(isa, 2), tensor).read(ROWS), expected[ROWS])


def test_shards_are_joined_by_their_numbers(tmp_path):
    values = torch.randn(50, 24).bfloat16()
    shards = list(sharded(values, 12).items())
    tensor = from_safetensors(tmp_path, dict(shards[1::2]), dict(shards[0::2]))
    assert torch.equal(DiskTable.open(CPU, tensor).read(ROWS), values[ROWS].float())
    assert torch.equal(tensor.to_torch(torch.bfloat16), values)


def test_every_fp8_code_is_multiplied_by_the_scale(tmp_path):
    codes = torch.arange(50 * 7).byte().view(50, 7).view(torch.float8_e4m3fn)
    scale = torch.tensor([0.0123]).bfloat16()
    tensor = from_safetensors(tmp_path, sharded(codes, 3), {"weight_scale": scale})
    for values in (DiskTable.open(CPU, tensor).read(torch.arange(50)), tensor.to_torch(torch.float32)):
        np.testing.assert_array_equal(values, codes.float() * scale.float())


FLOATS, CODES = torch.ones(4, 8), torch.ones(4, 8).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"shard_0.weight": FLOATS, "shard_2.weight": FLOATS}, "without .*shard_1.weight, which is missing"),
        ({"weight_scale": torch.ones(1)}, "without .*ngram_embedding.weight, which is missing"),
        ({"shard_0.weight": CODES}, "without .*weight_scale, which is missing"),
        ({"weight": CODES, "weight_scale": torch.ones(4, 1)}, "should be a single float"),
        ({"weight": CODES, "weight_scale": torch.tensor(torch.nan)}, "holds the scale nan"),
        ({"shard_0.weight": CODES, "shard_0.weight_scale": torch.ones(1)}, "or FP8 with one weight_scale"),
        ({"shard_0.weight": FLOATS, "shard_1.weight": FLOATS.half()}, "has the type F16, and .* has F32"),
        ({"shard_0.weight": FLOATS, "shard_1.weight": torch.ones(4, 9)}, "does not go with"),
        ({"weight": FLOATS.byte()}, "has the type U8"),
    ],
)
def test_a_table_that_cannot_be_read_is_named(tensors, message, tmp_path):
    with pytest.raises(KTransformersError, match=message):
        DiskTable.open(CPU, from_safetensors(tmp_path, tensors))


@pytest.fixture
def opened(tmp_path):
    values, path = torch.randn(50, 24), tmp_path / "0.safetensors"
    return DiskTable.open(CPU, from_safetensors(tmp_path, {"weight": values})), values, path


@pytest.mark.parametrize("row", [-1, 50])
def test_a_row_outside_the_table(row, opened):
    with pytest.raises(IndexError, match=f"row {row} is outside 0 to 49"):
        opened[0].read(torch.tensor([3, row]))


@pytest.mark.parametrize("row", [0, 49], ids=["before the cut", "after it"])
def test_a_truncated_file(row, opened):
    table, _, path = opened
    os.truncate(path, path.stat().st_size - 100)
    with pytest.raises(KTransformersError, match=f"{path} has been truncated since the model was loaded"):
        table.read(torch.tensor([row]))


def test_an_overwritten_file(opened):
    table, _, path = opened
    modified = path.stat().st_mtime_ns
    path.write_bytes(bytes(path.stat().st_size))
    os.utime(path, ns=(modified, modified + 10**9))  # which a coarse clock may not have shown
    with pytest.raises(KTransformersError, match="has been overwritten"):
        table.read(ROWS)


def test_a_file_that_another_takes_the_place_of_is_still_read(opened, tmp_path):
    table, values, path = opened
    (other := tmp_path / "other").write_bytes(bytes(path.stat().st_size))
    other.replace(path)
    assert torch.equal(table.read(ROWS), values[ROWS])


def test_a_file_that_cannot_be_read(tmp_path):
    with (path := tmp_path / "table").open("wb", buffering=0) as stream:
        stream.write(bytes(64))
        file = native.TableFile(bytes(path), stream.fileno())
    table = DiskTable(CPU, native.DiskTable("F32", 4, [native.TableShard(file, 0, 4)], 1))
    with pytest.raises(KTransformersError, match=f"cannot read the embedding table in {path}: Bad file descriptor"):
        table.read(torch.tensor([1]))
    with pytest.raises(ValueError, match="a shard lies outside its file"):
        native.DiskTable("F32", 4, [native.TableShard(file, 1, 4)], 1)
