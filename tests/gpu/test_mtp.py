"""The MTP head of a model on a GPU: its layer runs on the CPU, and its logits come from the model's output matrix."""

import pytest

from ktransformers.engine.scheduler import Scheduler
from ktransformers.kernels.devices import CPU
from tests.gpu.support.models import BF16_ERROR
from tests.support import mtp, sparse_mtp, tiny
from tests.support.engine import ask, prompt


@pytest.mark.full
@pytest.mark.parametrize("through", ["engine", "generate"])
@pytest.mark.parametrize("case", ["glm4_moe", "deepseek_v4"])  # whose head takes the residual streams
def test_the_head_drafts_from_the_gpus_states(case, through, tmp_path):
    published = mtp.Published(case, with_own_ends=True) if case in mtp.CASES else sparse_mtp.Published(case)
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
