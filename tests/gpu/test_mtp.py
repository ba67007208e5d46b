"""The MTP head of a model on a GPU: its layer runs on the CPU, and its logits come from the model's output matrix."""

import pytest
import torch

from ktransformers.engine.scheduler import Scheduler
from ktransformers.kernels.devices import CPU
from tests.gpu.support.models import BF16_ERROR
from tests.support import mtp, sparse_mtp, tiny
from tests.support.engine import ask, prompt


@pytest.mark.full
@pytest.mark.parametrize("through", ["engine", "generate"])
def test_the_head_drafts_from_the_gpus_states(through, tmp_path):
    published = mtp.Published("glm4_moe", with_own_ends=True)
    published.output = published.stock.lm_head.weight
    model = mtp.load(published.save(tmp_path), device="cuda", gpu_experts=0, max_context=128)
    assert model.lm_head.weight.device != CPU and model.speculation.proposer._head.lm_head is None
    passes = mtp.record_passes(model)
    if through == "engine":
        answer = ask(Scheduler(model), prompt(12), 4)
        assert answer.result.error is None
        tokens = answer.prompt + answer.ids
    else:
        tokens = model.generate(tiny.ids(12).to(model.device), min_new_tokens=4, max_new_tokens=4)[0].tolist()

    rows, logits = passes[0]
    text = tokens[: rows.start + len(rows.tokens)]
    assert tiny.relative_error(logits, published.draft_logits(text, 1)[0]) < 2 * BF16_ERROR


@pytest.mark.full
@pytest.mark.parametrize("through", ["engine", "generate"])
def test_a_head_that_takes_the_residual_streams(through, tmp_path, monkeypatch):
    """In bf16, routing near-ties move some tokens' streams. So the head is compared on the streams that it got."""
    published, tokens, given = sparse_mtp.Published("deepseek_v4"), tiny.ids(12)[0].tolist(), []
    model = mtp.load(published.save(tmp_path), device="cuda", gpu_experts=0, max_context=128)
    proposer, passes = model.speculation.proposer, mtp.record_passes(model)
    propose = proposer.propose
    monkeypatch.setattr(proposer, "propose", lambda requests: given.append(requests[0]) or propose(requests))
    if through == "engine":
        assert ask(Scheduler(model), tokens, 3).result.error is None
    else:
        model.generate(torch.tensor([tokens], device=model.device), min_new_tokens=3, max_new_tokens=3)

    rows, logits = passes[0]
    text = [token for request in given for token in request.tokens][: rows.start + len(rows.tokens)]
    streams = torch.cat([request.hidden_states.cpu().float() for request in given])[1 : len(text)]
    assert tiny.relative_error(streams, published.hidden_states(text[:-1])) < BF16_ERROR
    assert tiny.relative_error(logits, published.draft_logits(text, 1, streams)[0]) < BF16_ERROR
