"""What a batch may ask of the model runner, against the stock model."""

import pytest
import torch

from ktransformers import optimize_and_load_gguf
from ktransformers.runtime import cpu_program
from ktransformers.runtime.forward_batch import BatchEntry, ForwardBatch
from tests.runtime.test_model_runner import assert_close
from tests.support import tiny
from tests.support.steps import Steps

KINDS = {
    "native": ("qwen3_moe", {}, True),
    "sliding": ("gpt_oss", {"sliding_window": 8}, True),
    "latent": ("deepseek_v3", {}, True),
    "modules": ("qwen3_moe", {}, False),
    "recurrent": ("qwen3_next", {}, True),
    "no family": ("gemma2", {}, True),
}


@pytest.fixture(scope="module", params=KINDS)
def models(request, tmp_path_factory):
    model_type, overrides, fuse = KINDS[request.param]
    saved = tiny.saved(model_type, tmp_path_factory.mktemp("model"), **overrides)
    return optimize_and_load_gguf(saved.empty(), fuse=fuse), saved.stock


def run(steps, parts, **inputs):
    if steps.runner.is_batched:
        return steps.run(parts, **inputs)
    return torch.cat([steps.run([part], **inputs) for part in parts])


def test_a_sequence_gets_the_outputs_of_any_of_its_positions(models, monkeypatch):
    monkeypatch.setattr(cpu_program, "CHUNK_TOKENS", 32)
    model, stock = models
    steps, ids = Steps(model), tiny.ids(100, batch=3)
    expected = tiny.logits(stock, ids)
    first = run(steps, [(0, ids[0, :70], [0, 31, 32, 68]), (1, ids[1, :9], []), (2, ids[2, :3], None)])
    assert_close(first, torch.cat([expected[0, [0, 31, 32, 68]], expected[2, :3]]))
    assert run(steps, [(1, ids[1, 9:20], [])]).shape == (0, tiny.VOCABULARY)
    second = run(steps, [(2, ids[2, 3:4], [0]), (1, ids[1, 20:], [3, 79]), (0, ids[0, 70:75], range(1, 5))])
    assert_close(second, torch.cat([expected[2, 3:4], expected[1, [23, 99]], expected[0, 71:75]]))


@torch.no_grad()
def test_a_step_carries_embeddings_and_a_later_one_ids(models):
    model, stock = models
    steps, ids, embeddings = Steps(model), tiny.ids(5, batch=2), torch.randn(2, 12, 64)
    expected = stock(inputs_embeds=torch.cat([embeddings, stock.get_input_embeddings()(ids)], dim=1)).logits
    assert_close(run(steps, [(row, embeddings[row], None) for row in range(2)]), expected[:, :12].flatten(0, 1))
    assert_close(run(steps, [(row, ids[row], None) for row in range(2)]), expected[:, 12:].flatten(0, 1))


@torch.no_grad()
def test_a_step_carries_its_own_positions(models):
    model, stock = models
    ids, positions = tiny.ids(12), 7 * torch.arange(12)
    expected = stock(ids, position_ids=positions[None], attention_mask=torch.ones_like(ids)).logits[0]
    assert_close(Steps(model).run([(0, ids[0], None)], positions=positions), expected)
    assert not torch.allclose(expected, tiny.logits(stock, ids)[0], atol=1e-3)


@torch.no_grad()
def test_a_step_gives_the_hidden_states_of_all_its_tokens(models):
    model, stock = models
    steps, ids = Steps(model), tiny.ids(12, batch=2)
    if not steps.runner.is_batched:
        with pytest.raises(ValueError, match="does not give its hidden states"):
            steps.runner.execute_with_hidden_states(ForwardBatch([], ids[0]))
        return
    entries = [BatchEntry(steps.manager.new_sequence(), 0, 12, outputs) for outputs in ([3, 11], [])]
    for table in (table for entry in entries for table in entry.cache.block_tables.values()):
        table.allocate(0, 12)
    logits, hidden = steps.runner.execute_with_hidden_states(ForwardBatch(entries, ids.flatten()))
    assert_close(logits, tiny.logits(stock, ids)[0, [3, 11]])
    assert_close(hidden, stock.model(ids).last_hidden_state.flatten(0, 1))
