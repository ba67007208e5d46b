"""DeepSeek-V4's grouped projection, as a module on the GPU."""

import pytest
import torch

from tests.gpu.support.models import loaded, saved_in_bf16
from tests.support import tiny

_SIZES = {"num_hidden_layers": 1, "head_dim": 64, "o_groups": 2, "o_lora_rank": 40}  # a group is no whole panels


@pytest.mark.full
@torch.no_grad()
def test_it_multiplies_by_its_packed_weight(tmp_path, monkeypatch):
    saved = saved_in_bf16(tiny.config("deepseek_v4", **_SIZES), tmp_path)
    model = loaded(saved, quantize="q8_0", fuse=False)
    ours, stock = (each.model.layers[0].self_attn.o_a_proj for each in (model, saved.stock))
    assert ours.weight.device.type != "cpu"
    assert tiny.relative_error((ours.weight + 0).cpu().float(), stock.weight) < 0.01

    monkeypatch.delattr(type(ours.weight.matrix.multiplier), "dequantize")
    for tokens in (1, 5):
        x = torch.randn(1, tokens, 2, stock.in_features).bfloat16()
        assert tiny.relative_errors(ours(x.to(model.device)).cpu().float(), stock(x.float())).max() < 0.02
