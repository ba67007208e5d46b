"""The families with sparse attention on the GPU, against stock transformers past every budget and window."""

import copy
from functools import cache

import pytest
import torch
from transformers import DynamicCache

from ktransformers.compat import CACHE_KEYWORD
from ktransformers.engine.scheduler import Scheduler
from ktransformers.errors import KTransformersWarning
from ktransformers.kernels.gpu.sparse import indexer
from ktransformers.speculation.proposer import Speculation
from ktransformers.speculation.speculator import Speculator
from tests.gpu.support.models import assert_close, assert_matches, in_pieces, loaded, saved_in_bf16
from tests.gpu.test_engine import assert_like_stock
from tests.gpu.test_launches import matches_packed
from tests.support import families, tiny
from tests.support.engine import ask, finish, prompt, start
from tests.support.proposers import Oracle

V4, QWEN, GLM_FLASH, M3 = "deepseek_v4", "qwen4_exp_text", "glm5_next_text", "minimax_m3_vl_text"
WITHIN_BUDGET = 8  # tokens, after which every indexer drops some
# Each token takes all experts, so none can tie. A selection still can, and so few layers follow one.
# test_near_ties.py has deeper models.
_SMALL = {"num_hidden_layers": 2, "num_experts_per_tok": 2}
_DEEPSEEK = _SMALL | {"n_routed_experts": 2, "n_group": 1, "topk_group": 1, "index_topk": 4}
_LAYERS = {"mlp_layer_types": ["dense", "sparse"]}
SPARSE = {
    "deepseek_v32": _DEEPSEEK,
    "glm_moe_dsa": _DEEPSEEK | _LAYERS | {"indexer_types": ["full", "shared"]},
    GLM_FLASH: _DEEPSEEK
    | _LAYERS
    | {"layer_types": families.CASES[GLM_FLASH]["layer_types"][:2], "linear_num_heads": 1, "index_topk": 3},
    V4: _SMALL
    | {"n_routed_experts": 2, "index_topk": 1, "o_lora_rank": 32, "mlp_layer_types": ["hash_moe", "moe"]}
    | {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"]}
    | {"compress_rates": {"heavily_compressed_attention": 6, "compressed_sparse_attention": 4}},
    QWEN: _SMALL
    | {"num_experts": 2, "layer_types": ["linear_attention", "full_attention"], "ple_layer_ids": [1]}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "indexer_budget": 4, "rms_norm_eps": 1e-3},
    M3: _SMALL
    | _LAYERS
    | {"num_local_experts": 2, "sparse_attention_config": {"sparse_attention_freq": [0, 1]}, "index_topk_blocks": 2},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda case: saved_in_bf16(families.config(case, **SPARSE[case]), tmp_path_factory.mktemp(case)))


def on_gpu(saved, **options):
    return loaded(saved, device="cuda", gpu_experts=0, gpu_prefill_threshold=0, max_context=256, **options)


def with_shuffled_indexers(stock):
    stock = copy.deepcopy(stock)
    for name, parameter in stock.named_parameters():
        if "indexer" in name and parameter.ndim == 2:
            parameter.data = parameter.data[torch.randperm(len(parameter))]
    return stock


@pytest.mark.full(but=["glm_moe_dsa"])
@pytest.mark.parametrize("case", SPARSE)
def test_each_family_matches_stock(saved, case, captures, gpu_runs):
    model, stock, ids, sizes = on_gpu(saved(case)), saved(case).stock, tiny.ids(19), [11, 3, 1, 1, 1, 1, 1]
    captures.clear()
    gpu_runs.clear()
    actual, expected = in_pieces(model, ids, sizes), tiny.logits(stock, ids)
    assert gpu_runs == [[0, 1]] * len(sizes) and captures == [5]
    for positions in (slice(WITHIN_BUDGET), slice(WITHIN_BUDGET, 14), slice(14, None)):
        assert_close(actual[:, positions], expected[:, positions])
    with pytest.raises(AssertionError):
        assert_close(actual[:, WITHIN_BUDGET:], tiny.logits(with_shuffled_indexers(stock), ids)[:, WITHIN_BUDGET:])


@pytest.mark.full
@pytest.mark.parametrize("case", [V4, QWEN, GLM_FLASH, M3])
def test_padding_and_chunks(saved, case, monkeypatch):
    monkeypatch.setattr("ktransformers.optimize.plan.vram._CHUNKS", (7,))
    ids, mask = tiny.ids(15, batch=2), torch.arange(15) >= torch.tensor([[0], [3]])
    logits = in_pieces(on_gpu(saved(case)), ids, [2, 11, 1, 1], mask=mask.long())
    # MiniMax-M3's stock blocks count the padding too, so each sequence is compared with its run alone.
    for actual, row, seen in zip(logits, ids, mask, strict=True):
        expected = tiny.logits(saved(case).stock, row[seen][None])[0]
        assert_close(actual[seen], expected)
        assert_close(actual[-5:], expected[-5:])


@pytest.mark.full
@pytest.mark.parametrize("case", [V4, QWEN, "glm_moe_dsa"])
def test_the_engine_batches_and_reuses_a_prefix(saved, case):
    scheduler = Scheduler(on_gpu(saved(case)), chunk_size=8)
    first = start(scheduler, prompt(10), 3)
    scheduler.step()
    other = start(scheduler, prompt(3, 3), 3)
    finish(scheduler)
    later = ask(scheduler, first.prompt + first.ids + prompt(2), 2)
    assert_like_stock(saved(case).stock, first, other, later)
    assert later.result.cached_tokens >= len(first.prompt) - 1


@pytest.mark.full
@pytest.mark.parametrize("case", [V4, QWEN, GLM_FLASH])
def test_rejected_drafts_leave_no_trace(gpu, saved, case, monkeypatch, captures):
    """A step of five tokens has a spare row too."""
    monkeypatch.setattr(Speculator, "record_step", lambda *_: None)
    stock, ids = saved(case).stock, tiny.ids(7)
    settings = {"max_new_tokens": 9, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    known = stock.generate(ids, **settings).sequences.tolist()
    model = on_gpu(saved(case))
    model.speculation = Speculation(proposer=Oracle(known, is_wrong=lambda place: place in (10, 13)))
    captures.clear()
    output = model.generate(ids.to(gpu.device), **settings)
    assert 0 < sum(captures) < 8
    assert_close(torch.stack(output.logits, 1).cpu(), tiny.logits(stock, output.sequences.cpu())[:, 6:-1])


@pytest.mark.full
@pytest.mark.parametrize("case", [V4, QWEN, GLM_FLASH])
def test_packed_weights(case, tmp_path):
    matches_packed(families.config(case, **SPARSE[case]), tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("case", [GLM_FLASH, M3])
def test_the_host_never_waits_inside_sparse_layers(gpu, saved, case, no_host_sync):
    model = on_gpu(saved(case))
    cache = DynamicCache(config=model.config)
    in_pieces(model, tiny.ids(9), [8, 1], cache)
    for tokens in (1, 2):
        embeddings = torch.randn(1, tokens, model.config.hidden_size).to(gpu.device, torch.bfloat16)
        with torch.no_grad(), no_host_sync():
            hidden = model.model(inputs_embeds=embeddings, **{CACHE_KEYWORD: cache}).last_hidden_state
        assert hidden.isfinite().all()


@pytest.mark.full
def test_layers_whose_sparse_kernels_are_wrong_run_as_modules(saved, monkeypatch, gpu_runs):
    """This indexer is right within its budget, where a layer's own self-check stays."""
    select, model = indexer.select, saved("deepseek_v32")

    def wrong_past_seven_tokens(gpu, queries, head_weights, keys, longest, out):
        select(gpu, queries, head_weights if longest <= 7 else -head_weights, keys, longest, out)

    monkeypatch.setattr(indexer, "select", wrong_past_seven_tokens)
    with pytest.warns(KTransformersWarning, match="will run as modules: the indexer's selection differs"):
        fallen_back = on_gpu(model)
    assert_matches(fallen_back, model.stock, (12, 1, 1, 1))
    assert not gpu_runs


@pytest.mark.full
@pytest.mark.parametrize("case", SPARSE)
def test_each_family_runs_as_modules(saved, case):
    assert_matches(on_gpu(saved(case), fuse=False), saved(case).stock, (12, 1, 1, 1))
