"""A GPU's entries and tails in a stock cache, which the modules take in bf16."""

import pytest
import torch
from transformers import DynamicCache

from tests.gpu.support.models import assert_close, in_pieces, saved_in_bf16
from tests.gpu.test_sparse_layers import QWEN, SPARSE, V4, on_gpu
from tests.support import families, tiny


@pytest.mark.full
@pytest.mark.parametrize("case", [V4, QWEN])
def test_native_calls_and_the_modules_take_turns_on_a_padded_batch(case, tmp_path):
    saved = saved_in_bf16(families.config(case, **SPARSE[case]), tmp_path)
    model, ids, mask = on_gpu(saved), tiny.ids(19, batch=2), torch.arange(19) >= torch.tensor([[0], [3]])
    cache, pieces = DynamicCache(config=model.config), []
    for piece, as_modules in zip(ids.split([10, 5, 4], dim=1), [False, True, False], strict=True):
        model.config.output_hidden_states = as_modules
        pieces.append(in_pieces(model, piece, piece.shape[1], cache, mask.long()))
    for actual, row, seen in zip(torch.cat(pieces, dim=1), ids, mask, strict=True):
        expected = tiny.logits(saved.stock, row[seen][None])[0]
        assert_close(actual[-9:-4], expected[-9:-4])
        assert_close(actual[-4:], expected[-4:])
