"""Deeper sparse models, where bf16 turns some selection or routing the other way and so moves that token's logits.

The GPU's choices are imposed on the stock model. Then every position has to agree, and not only most of them.
"""

from contextlib import ExitStack
from functools import partial

import pytest
import torch

from ktransformers.kernels.gpu.sparse import indexer
from ktransformers.runtime.gpu import steps
from tests.gpu.support.models import BF16_ERROR, in_pieces, loaded, saved_in_bf16
from tests.support import families, tiny

SIZES = [19, 1, 1, 3, 1, 1, 1]


@pytest.fixture
def choices(monkeypatch):
    """Of each indexer and router that runs outside a graph, as [tokens, budget or top k]."""
    made, select, route = [], indexer.select, steps.route

    def selecting(*arguments):
        select(*arguments)
        made.append(arguments[-1][:, 0].cpu().long())

    def routing(gpu, logits, bias, ids, *others, **config):
        route(gpu, logits, bias, ids, *others, **config)
        made.append(ids.cpu().long())

    monkeypatch.setattr(indexer, "select", selecting)
    monkeypatch.setattr(steps, "route", routing)
    return made


def impose(chosen, is_kept, module, arguments, output):
    """A forward hook. `is_kept` gets, for each of the module's own choices, whether it is among the imposed ones."""
    is_router = isinstance(output, tuple)
    own = output[2] if is_router else output[0]
    is_kept.append((own[:, :, None] == chosen[:, None]).any(2)[own >= 0])
    if not is_router:
        return chosen[None].to(output.dtype)
    weights = getattr(module, "score_fn", torch.sigmoid)(output[0]).gather(1, chosen)
    return output[0], weights / weights.sum(1, keepdim=True) * module.routed_scaling_factor, chosen


@pytest.mark.full
@pytest.mark.parametrize("case", ["deepseek_v32", "glm_moe_dsa", "deepseek_v4"])
def test_with_the_gpus_choices_every_position_matches_stock(case, choices, tmp_path):
    saved, ids = saved_in_bf16(families.config(case), tmp_path), tiny.ids(sum(SIZES))
    model = loaded(saved, device="cuda", gpu_experts=0, gpu_prefill_threshold=0, max_context=256, use_cuda_graph=False)
    choices.clear()
    actual, is_kept = in_pieces(model, ids, SIZES), []
    choosers = [each for name, each in saved.stock.named_modules() if name.endswith((".indexer", ".mlp.gate"))]
    with ExitStack() as hooks:
        for index, module in enumerate(choosers):
            chosen = torch.cat(choices[index :: len(choosers)])
            hooks.enter_context(module.register_forward_hook(partial(impose, chosen, is_kept)))
        expected = tiny.logits(saved.stock, ids)
    assert tiny.relative_errors(actual, expected).max() < BF16_ERROR
    assert all(each.float().mean() > 0.9 for each in is_kept)
