"""The kernels of residual streams, against DeepSeek-V4's stock modules and torch."""

import pytest
import torch
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek

from ktransformers.kernels.gpu.residual_streams import hyper_connection, mean_of_streams, update_streams
from tests.gpu.test_steps import part_of_wider

SIZES = pytest.mark.parametrize(("count", "width"), [(3, 48), (4, 4096)])


def random_module(kind, count, width):
    module = kind(DeepseekV4Config(hidden_size=width, hc_mult=count, hc_eps=1e-3, rms_norm_eps=0.1))
    for parameter in module.requires_grad_(False).parameters():
        parameter.normal_(0, 1 if parameter.ndim == 1 else (count * width) ** -0.5)
    return module


@SIZES
def test_hyper_connection(gpu, count, width):
    module, streams = random_module(deepseek.DeepseekV4HyperConnection, count, width), torch.randn(2, count, width)
    mixes, out = (torch.empty(2, 1, each, device=gpu.device) for each in (count + count * count, width))
    tensors = (each.to(gpu.device) for each in (streams, module.fn, module.base, module.scale))
    hyper_connection(gpu, *tensors, 0.1, 1e-3, module.hc_sinkhorn_iters, mixes, out)
    weights, mix, blended = module(streams[:, None])
    torch.testing.assert_close(out.cpu(), blended)
    torch.testing.assert_close(mixes.cpu(), torch.cat([weights, mix.flatten(2)], 2))


def test_a_hyper_connection_that_only_collapses(gpu):
    module, streams = random_module(deepseek.DeepseekV4HyperHead, 4, 48), torch.randn(2, 4, 48)
    out = torch.empty(2, 1, 48, device=gpu.device)
    tensors = (each.to(gpu.device) for each in (streams, module.hc_fn, module.hc_base, module.hc_scale))
    hyper_connection(gpu, *tensors, 0.1, 1e-3, 0, None, out)
    torch.testing.assert_close(out.cpu(), module(streams[:, None]))


def test_mean_of_streams(gpu):
    streams, out = torch.randn(2, 3, 300), torch.empty(2, 1, 300, device=gpu.device)
    mean_of_streams(gpu, part_of_wider(streams, gpu)[0], out)
    torch.testing.assert_close(out.cpu(), streams.mean(1, keepdim=True))


@pytest.mark.parametrize("has_mix", [False, True])
def test_update_streams(gpu, has_mix):
    streams, update, mixes = torch.randn(2, 3, 300), torch.randn(2, 1, 300).bfloat16(), torch.randn(2, 1, 12)
    (view, whole), (weights, mix) = part_of_wider(streams, gpu), mixes.to(gpu.device).split([3, 9], 2)
    update_streams(gpu, view, update.to(gpu.device), weights, mix if has_mix else None)
    kept = mixes[:, 0, 3:].view(2, 3, 3).mT @ streams if has_mix else streams
    torch.testing.assert_close(view.cpu(), kept + mixes[:, 0, :3, None] * update)
    assert (whole[..., :8] == 7).all() and (whole[..., -8:] == 7).all()
