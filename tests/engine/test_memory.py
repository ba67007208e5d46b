"""The context that the engine offers is one that it has the memory to read."""

import json
import re
import resource
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate

import psutil
import pytest
from torch.profiler import profile

from ktransformers import KTransformersError, optimize_and_load_gguf
from ktransformers.cli.main import main
from ktransformers.engine.engine import Engine
from ktransformers.engine.limits import Sizer, check_request
from ktransformers.engine.memory import Footprint, PassCost
from ktransformers.engine.scheduler import Scheduler
from ktransformers.kernels.devices import CPU
from ktransformers.optimize.optimize import plan_pretrained
from ktransformers.optimize.options import Options
from ktransformers.runtime.kv_cache.spec import PagedSpec
from tests.support import odd_models, tiny
from tests.support.engine import ask, assert_as_stock, prompt

MB, GB = 10**6, 10**9
LONG = {"max_position_embeddings": 131072}


@pytest.fixture
def free_memory(monkeypatch):
    return lambda size: monkeypatch.setattr("ktransformers.machine.available_memory", lambda: size)


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    """Its cache takes 8 kB a token."""
    return tiny.saved("qwen3_moe", tmp_path_factory.mktemp("long"), head_dim=128, **LONG)


def peak_bytes(work):
    """Of torch's own allocations."""
    with profile(profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


MODULES = {"deepseek_v3", "deepseek_v32", "deepseek_v4", "doge", "gemma4_text", "glm_moe_dsa", "gpt_oss", "jamba"}
MODULES |= {"granitemoehybrid", "kimi_linear", "lfm2_moe", "llama4_text", "minimax", "nemotron_h", "qwen3_next"}


@pytest.mark.parametrize("model_type", odd_models.marked(MODULES, in_ci={"minimax"}))
def test_the_longest_prompt_is_read_within_the_memory_that_was_counted(model_type, tmp_path, free_memory):
    config = odd_models.config(model_type, max_position_embeddings=1024, vocab_size_per_layer_input=tiny.VOCABULARY)
    stock = tiny.stock(config)
    stock.save_pretrained(tmp_path)
    model = optimize_and_load_gguf(tiny.empty(config), gguf_path=tmp_path, fuse=False)
    free_memory(free := 40 * MB)
    scheduler = Scheduler(model, max_running=1)
    limits, answers = scheduler.limits, []
    peak = peak_bytes(lambda: answers.append(ask(scheduler, prompt(limits.context - 2), 2)))
    assert answers[0].result.finish_reason == "length"
    assert peak <= limits.cache_bytes + limits.working_bytes + limits.snapshot_bytes <= free
    assert peak > free / 40  # or the estimate would cost users their context for nothing


@pytest.mark.full(but=["falcon"])
@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        pytest.param("xlstm", {"vocab_size": 50304}, id="xlstm"),
        pytest.param(
            "falcon", {"num_attention_heads": 32, "alibi": True, "max_position_embeddings": 4096}, id="falcon"
        ),
        pytest.param("bloom", {"n_head": 32}, id="bloom"),
    ],
)
def test_logits_of_every_position_and_biases_for_each_head_are_counted(model_type, sizes):
    scheduler = Scheduler(tiny.stock(odd_models.config(model_type, **sizes)), max_context=2050, max_running=1)
    peak = peak_bytes(lambda: ask(scheduler, prompt(2048), 1))
    assert peak < scheduler.limits.cache_bytes + scheduler.limits.working_bytes


def test_chunks_shrink_as_scores_grow_and_the_answer_stays(tmp_path, free_memory):
    saved = tiny.saved("gpt_oss", tmp_path)
    model, chunks = optimize_and_load_gguf(saved.empty(), fuse=False), []
    free_memory(16 * MB)
    scheduler = Scheduler(model)
    with model.model.embed_tokens.register_forward_pre_hook(lambda _, args: chunks.append(args[0].shape[1])):
        answer = ask(scheduler, prompt(500), 1)
    assert chunks[0] >= 128 and max(chunks[-3:]) <= 64
    assert_as_stock(saved.stock, answer)


def default_limits(weights, token_bytes, context, free, **asked):
    paged = [PagedSpec(1, token_bytes // 8, token_bytes // 8, is_latent=True)]
    footprint = Footprint(CPU, weights, {CPU: free}, paged, 0, 0, None, PassCost(100_000), float("inf"))
    model = tiny.empty(tiny.config("qwen3_moe", max_position_embeddings=context))
    return Sizer(model, footprint).limits(asked.get("max_context"), None)


@pytest.mark.parametrize(
    ("weights", "token_bytes", "context", "free", "expected"),
    [
        pytest.param(800 * MB, 49152, 131072, 20 * GB, 32768, id="a small model still suits coding agents"),
        pytest.param(18 * GB, 98304, 262144, 100 * GB, 182272, id="no more cache than weights"),
        pytest.param(400 * GB, 70272, 163840, 100 * GB, 163840, id="a large model's whole context"),
        pytest.param(18 * GB, 98304, 262144, 2 * GB, 14720, id="little memory"),
    ],
)
def test_the_default_context(weights, token_bytes, context, free, expected):
    limits = default_limits(weights, token_bytes, context, free)
    assert (limits.context, limits.total_tokens) == (expected, expected)


@pytest.mark.full
@pytest.mark.parametrize(
    ("free", "max_context", "spare_slots"), [(100 * GB, None, 17), (10 * GB, None, 2), (10 * GB, 90_000, 2)]
)
def test_the_state_slots_for_drafts_take_only_memory_that_is_left(free, max_context, spare_slots):
    """As in `chat`, which runs one sequence."""
    paged, model = [PagedSpec(1, 12288, 12288)], tiny.empty(tiny.config("qwen3_moe", max_position_embeddings=262144))
    footprint = Footprint(CPU, 18 * GB, {CPU: free}, paged, 0, 75 * MB, None, PassCost(100_000), float("inf"))
    plain, drafting = (
        Sizer(model, replace(footprint, draft_bytes=size), running=1).checked_limits(max_context, None)
        for size in (0, 1)
    )
    assert (drafting.context, drafting.total_tokens) == (plain.context, plain.total_tokens)
    assert (drafting.snapshot_bytes, drafting.capacity.spare_slots) == (
        pytest.approx(plain.snapshot_bytes),
        spare_slots,
    )


def test_the_cache_shrinks_with_max_context():
    limits = [default_limits(800 * MB, 49152, 131072, 20 * GB, max_context=n) for n in (65536, None, 8192, 2048, 128)]
    assert [each.total_tokens for each in limits] == [65536, 32768, 16384, 8192, 2048]


def test_the_cache_takes_memory_as_it_is_used(long_model):
    model = optimize_and_load_gguf(long_model.empty())
    before = psutil.Process().memory_info().rss
    engine = Engine(model)
    grown = psutil.Process().memory_info().rss - before
    engine.close()
    assert grown < engine.limits.cache_bytes / 10 > 100 * MB


def advised(error):
    found = re.findall(r"--(max-context|max-total-tokens) (\d+)", str(error))
    return {flag.replace("-", "_"): int(value) for flag, value in found}


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("asked", [(100_000, None), (None, 100_000), (100_000, 120_000), (1000, 120_000)])
def test_what_does_not_fit_is_refused_before_loading_and_the_advice_works(asked, fuse, long_model, free_memory):
    free_memory(200 * MB)
    empty, plan = plan_pretrained(long_model.folder, None, None, Options(fuse=fuse))
    with pytest.raises(KTransformersError, match=r"of working memory.*It fits with") as refusal:
        check_request(empty, *asked, plan)
    settings = dict(zip(("max_context", "max_total_tokens"), asked, strict=True)) | advised(refusal.value)
    check_request(empty, *settings.values(), plan)
    limits = Scheduler(optimize_and_load_gguf(long_model.empty(), fuse=fuse), **settings).limits
    assert 100 * MB < limits.cache_bytes + limits.working_bytes <= 200 * MB


@contextmanager
def address_space(more):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + more, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize("asked", [{}, {"max_total_tokens": 131072}])
def test_the_advice_works_when_the_system_refuses_the_cache(asked, long_model, free_memory):
    model = optimize_and_load_gguf(long_model.empty())
    free_memory(10 * GB)
    ask(Scheduler(model, max_context=64), prompt(5))  # its threads exist now
    with address_space(400 * MB):
        with pytest.raises(KTransformersError, match=r"the system refused 1\.1 GB") as refusal:
            Scheduler(model, **asked)
        lower = advised(refusal.value)
        del refusal
        assert_as_stock(long_model.stock, ask(Scheduler(model, **asked | lower), prompt(5)))


def run_plan(capsys, *arguments):
    with pytest.raises(SystemExit) as ending:
        main(["plan", *map(str, arguments)])
    return ending.value.code, *capsys.readouterr()


@pytest.mark.parametrize("fuse", [True, False])
def test_plan_shows_what_the_engine_will_take(fuse, long_model, free_memory, capsys):
    free_memory(20 * GB)
    flags = ["--max-context", 8192, "--fuse" if fuse else "--no-fuse"]
    summary = json.loads(run_plan(capsys, long_model.folder, "--json", *flags)[1])
    memory = summary["memory"]["cpu"]
    model = optimize_and_load_gguf(long_model.empty(), fuse=fuse)
    limits = Scheduler(model, max_context=8192).limits
    assert (summary["context"], memory["cache_tokens"]) == (limits.context, limits.total_tokens)
    assert (memory["cache"], memory["working"]) == (limits.cache_bytes, limits.working_bytes)
    assert memory["weights"] == memory["bytes"] == model.get_memory_footprint()
    table = run_plan(capsys, long_model.folder, *flags)[1]
    assert re.search(r"weights \S+ MB, working \S+ MB, cache 134.2 MB for 16,384 tokens", table)


def test_plan_shows_a_context_that_does_not_fit_and_fails(long_model, free_memory, capsys):
    free_memory(200 * MB)
    code, table, error = run_plan(capsys, long_model.folder, "--max-context", 100_000)
    assert (code, "for 100,032 tokens" in table) == (1, True)
    assert run_plan(capsys, long_model.folder, "--max-context", advised(error)["max_context"])[0] == 0
