"""Rule files that were written for KTransformers, on the GPUs that they name."""

import pytest
import torch

from tests.gpu.support.models import SMALL, assert_matches, loaded, saved_in_bf16
from tests.gpu.test_placement import layer_devices, planned
from tests.legacy.test_legacy_rules import FILES
from tests.support import tiny

pytestmark = pytest.mark.full


def test_one_gpu(gpu, deepseek, captures):
    path = FILES / "deepseek_v3-serve.yaml"
    assert layer_devices(planned(deepseek, path)) == [gpu.device] * 2
    model = loaded(deepseek, path)
    captures.clear()
    assert_matches(model, deepseek.stock, (6, 1, 1, 1))
    assert captures == [3]


def test_two_gpus(two_gpus, tmp_path, captures):
    saved, path = saved_in_bf16(tiny.config("deepseek_v2", **SMALL), tmp_path), FILES / "deepseek_v2-two-gpus.yaml"
    first, second = (gpu.device for gpu in two_gpus)
    assert layer_devices(planned(saved, path)) == [first, second]
    model = loaded(saved, path)
    assert (model.model.embed_tokens.weight.device, model.lm_head.weight.device) == (torch.device("cpu"), second)
    captures.clear()
    assert_matches(model, saved.stock, (6, 1, 1, 1))
    assert captures == [3, 3]
