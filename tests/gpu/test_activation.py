import pytest
import torch

from ktransformers.kernels.gpu.activation import apply_gating
from ktransformers.runtime.gpu.steps import SILU


@pytest.mark.parametrize("width", [7, 1500])
def test_gating_overwrites_the_gate(gpu, width):
    gate, up = 3 * torch.randn(2, 3, width).bfloat16()
    result = gate.to(gpu.device, copy=True)
    apply_gating(gpu, result, up.to(gpu.device), SILU)
    torch.testing.assert_close(result.cpu(), (torch.nn.functional.silu(gate.float()) * up).bfloat16())
