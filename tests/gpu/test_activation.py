from dataclasses import astuple

import pytest
import torch
from transformers.activations import ACT2FN

from ktransformers.kernels.gpu.activation import apply_gating
from ktransformers.runtime.experts.backend import Gating, mlp_gating


@pytest.mark.parametrize("width", [7, 1500])
def test_gating_overwrites_the_gate(gpu, width):
    gate, up = 3 * torch.randn(2, 3, width).bfloat16()
    result = gate.to(gpu.device, copy=True)
    apply_gating(gpu, result, up.to(gpu.device), astuple(Gating()))
    torch.testing.assert_close(result.cpu(), (torch.nn.functional.silu(gate.float()) * up).bfloat16())


@pytest.mark.parametrize("name", ["relu2", "gelu_pytorch_tanh"])
def test_without_a_gate_up_is_both_arguments(gpu, name):
    up = (torch.randn(4, 300) * torch.logspace(-3, 3, 300)).bfloat16()
    result = up.to(gpu.device, copy=True)
    apply_gating(gpu, result, result, astuple(mlp_gating(ACT2FN[name], has_gate=False)))
    torch.testing.assert_close(result.cpu(), ACT2FN[name](up.float()).bfloat16())
