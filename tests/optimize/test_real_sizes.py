"""Sizes that tiny models never reach, in sparse files."""

import json

import numpy as np
import psutil
import pytest
import torch

from ktransformers.cli.main import main
from ktransformers.kernels.cpu import native, select_cpu
from ktransformers.weights import views
from ktransformers.weights.packed import pack_by_columns, pack_by_rows
from ktransformers.weights.sources import open_weights
from tests.support import blocks, sparse


@pytest.mark.full
def test_deepseek_v3_is_planned_at_the_size_of_its_file(tmp_path, capsys, no_reads):
    path = sparse.write_deepseek_v3(tmp_path / "v3.gguf")
    with pytest.raises(SystemExit):
        main(["plan", str(path), "--json"])
    planned = json.loads(capsys.readouterr().out)["memory"]["cpu"]["bytes"]
    assert planned > 400e9
    assert planned == pytest.approx(path.stat().st_size, rel=1e-4)


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "shape", "by_columns"), [("BF16", (1, 300_001, 7168), False), ("Q8_0", (290, 2048, 7168), True)]
)
def test_a_tensor_past_4_gib_and_2_to_the_31_weights(kind, shape, by_columns, tmp_path):
    if psutil.virtual_memory().available < 6e9:
        pytest.skip("this machine has less than 6 GB of free memory")
    path, (count, rows, columns) = tmp_path / "large.gguf", shape
    offsets = sparse.write_gguf(path, "llama", {}, {"large": (sparse.Q[kind], shape), "after": (sparse.Q.F32, (8,))})
    last_rows = blocks.random_rows(kind, 20, columns)
    with path.open("r+b") as file:
        file.seek(offsets["after"] - last_rows.nbytes - -(count * rows * last_rows.shape[1]) % 32)
        file.write(last_rows)
        file.seek(offsets["after"])
        file.write(np.arange(8, dtype=np.float32))

    tensors = open_weights(path).tensors
    assert tensors["after"].to_torch(torch.float32).tolist() == list(range(8))
    pack, bounds = (pack_by_columns, [0, columns]) if by_columns else (pack_by_rows, [0, rows])
    [matrix] = pack(select_cpu(), views.Selected(tensors["large"], shape, lambda row: row), bounds, lambda _: None)
    expected = torch.tensor(blocks.dequantize(last_rows, kind))
    assert torch.equal(matrix.dequantize(torch.arange(rows - 20, rows), count - 1), expected)
    x = torch.randn(3, columns).sign()  # int8 holds these exactly
    for product in (matrix.linear(x, count - 1), matrix.linear(x[:1], count - 1)):
        torch.testing.assert_close(product[:, -20:], x[: len(product)] @ expected.T)
        assert not product[:, :-20].any()
    assert memoryview(matrix.native).nbytes == native.packed_bytes(kind, *shape)
