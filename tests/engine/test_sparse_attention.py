"""Models with indexers and compressors under the scheduler, with prompts that pass their top-k and their windows."""

import pytest
from transformers import CONFIG_MAPPING

from ktransformers import optimize_and_load_gguf
from ktransformers.engine.scheduler import Scheduler
from tests.support import odd_models, tiny
from tests.support.engine import ask, assert_as_stock, finish, prompt, start
from tests.support.specimens import SPARSE, assert_answer_within, specimen

IN_CI = {"deepseek_v32", "deepseek_v4", "glm_moe_dsa"}
MODEL_TYPES = IN_CI | {"axk2", "glm5_next_text", "hy_v4", "minimax_m3_vl_text", "qwen4_exp_text"}
MODEL_TYPES |= {name for name in ("dots3_note_text", "kolibri1_1", "qwen4_moe_text") if name in CONFIG_MAPPING}  # newer
AS_MODULES = ("modules", "mixed")


@pytest.fixture(scope="module", params=odd_models.marked(MODEL_TYPES, IN_CI))
def saved(request, tmp_path_factory):
    return tiny.saved(request.param, tmp_path_factory.mktemp("sparse"), is_sparse=True)


@pytest.fixture(scope="module", params=["native", *(pytest.param(each, marks=pytest.mark.full) for each in AS_MODULES)])
def pair(request, saved):
    """A model without a family runs as modules in any case."""
    model = optimize_and_load_gguf(saved.empty(), fuse=request.param != "modules")
    if request.param == "mixed":
        model.base_model.layers[-1].register_forward_hook(lambda *_: None)
    return model, saved.stock


def test_overlapping_requests_match_stock(pair):
    """Chunks end inside compressed groups. The shortest prompt passes the top-k and the window while it decodes."""
    model, stock = pair
    scheduler, answers = Scheduler(model, chunk_size=23), []
    for seed, length in enumerate([tiny.PAST_SPANS, 3, 28]):
        answers.append(start(scheduler, prompt(length, seed), 14 if length == 3 else 6))
        scheduler.step()
    finish(scheduler)
    assert_as_stock(stock, *answers)


def test_requests_that_share_a_prefix_match_stock(pair):
    """One continues an earlier answer, and one leaves its prompt inside a compressed group."""
    model, stock = pair
    scheduler = Scheduler(model, chunk_size=23)
    first = ask(scheduler, prompt(tiny.PAST_SPANS), 3)
    continued = ask(scheduler, first.prompt + first.ids + prompt(9, seed=1), 3)
    branched = ask(scheduler, first.prompt[:53] + prompt(9, seed=2), 3)
    assert_as_stock(stock, first, continued, branched)
    if stock.config.model_type != "qwen4_exp_text":  # whose cache is not reused with older versions of transformers
        assert continued.result.cached_tokens == tiny.PAST_SPANS + 2


@pytest.mark.full(but=["deepseek_v32"])
def test_modules_get_snapshots_only_of_what_cannot_be_cut_back(saved):
    """So they have the same size at any length, and an indexer with a row for each token needs none."""
    scheduler = Scheduler(optimize_and_load_gguf(saved.empty(), fuse=False), chunk_size=64)
    first = ask(scheduler, prompt(192), 1)
    sizes = {snapshot.bytes for snapshot in scheduler._cache._snapshots()}
    assert len(sizes) <= (saved.stock.config.model_type not in ("deepseek_v32", "glm_moe_dsa", "minimax_m3_vl_text"))
    branched = ask(scheduler, first.prompt[:141] + prompt(9, seed=1), 3)
    assert_as_stock(saved.stock, branched)
    assert branched.result.cached_tokens == (128 if scheduler._probe.longest_reused else 0)


@pytest.mark.parametrize("case", [pytest.param(each, marks=pytest.mark.full) for each in SPARSE])
def test_native_layers_reuse_a_prefix_that_ends_inside_an_entry_in_the_memory_that_was_counted(case, tmp_path):
    """V4's entries of 128 tokens span two blocks, so its branch at 192 has half of one in the tail."""
    made = specimen(case, "fp32", tmp_path)
    scheduler = Scheduler(made.load(speculation="off"), max_context=512)
    pools = scheduler._kv_cache.pools.values()
    assert sum(cache.nbytes for pool in pools for cache in pool.caches.values()) == scheduler.limits.cache_bytes

    settings = {"max_tokens": 3, "logprobs": tiny.VOCABULARY}
    first = ask(scheduler, prompt(203), **settings)
    continued = ask(scheduler, first.prompt + first.ids + prompt(70, seed=1), **settings)
    branched = ask(scheduler, first.prompt[:197] + prompt(70, seed=2), **settings)
    again = ask(scheduler, branched.prompt, **settings)
    answers = continued, branched, again
    expected = [205, 192, 256 if scheduler._kv_cache.needs_snapshots else 266]
    assert [each.result.cached_tokens for each in answers] == expected
    assert scheduler._kv_cache.needs_snapshots == (case in ("deepseek_v4", "glm5_next_text", "qwen4_exp_text"))
    for answer in answers:
        assert_answer_within(made, answer)
