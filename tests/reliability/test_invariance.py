"""On the CPU, given the same prefix-cache hit, an answer's logits have the same bits under any load."""

from itertools import cycle

import pytest
import torch

from ktransformers.engine.sampler import SamplingParams
from ktransformers.engine.scheduler import Scheduler
from ktransformers.runtime import cpu_program
from ktransformers.speculation.proposer import Speculation
from tests.support import blocks, tiny, topologies
from tests.support.engine import ask, finish, prompt, start
from tests.support.proposers import Oracle, untimed
from tests.support.specimens import SPARSE, VARIANTS
from tests.support.steps import Steps

# Latent, sliding-window and plain grouped-query attention, the delta rule, Mamba-2, and each kind of sparse attention.
KINDS = ("deepseek_v3", "gpt_oss-64", "qwen3_moe", "qwen3_next", "nemotron_h", *SPARSE)
OTHER_KERNELS = [("bf16", blocks.ISAS[0]), *zip(cycle(["Q4_0", "fp32"]), blocks.ISAS[1:])]
SETTINGS = {"sampling": SamplingParams(temperature=2), "logprobs": tiny.VOCABULARY, "seed": 0}


def cases(variants, default=(), kernels=(("Q8_0", blocks.ISAS[0]),)):
    return [
        pytest.param((name, *each), marks=() if name in default else pytest.mark.full, id="-".join((name, *each)))
        for name in variants
        for each in kernels
    ]


@pytest.fixture
def load(request, specimens, monkeypatch, tmp_path):
    variant, kind, isa = request.param
    monkeypatch.setenv("KTRANSFORMERS_ISA", isa)
    topologies.describe(monkeypatch, tmp_path, ["0-7"])
    return lambda threads: specimens(variant, kind, keeps_budget=True).load(threads=threads, speculation="off")


def text_of(answer):
    return answer.prompt + answer.ids


def outcome(answer):
    return answer.tokens, answer.result.cached_tokens, answer.result.error


def run_until(scheduler, is_done):
    """Meanwhile short requests keep coming, which take a share of each chunk."""
    for step in range(1000):
        if is_done():
            return
        if step % 3 == 0:
            start(scheduler, prompt(2 + step % 23, 10 + step % 200), 3)
        scheduler.step()
    raise AssertionError("the scheduler is stuck")


def preempt(scheduler, answer, has_rival):
    """It loses its whole cache. A rival then computes the same tokens in another way, as one prompt."""
    [seq] = [seq for seq in scheduler.running if seq.request is answer.request]
    scheduler._preempt(seq)
    scheduler.waiting.remove(seq)
    finish(scheduler)
    for prefix in list(scheduler._cache._kept):
        scheduler._cache.drop(prefix)
    if has_rival:
        ask(scheduler, text_of(answer), 1)
    scheduler.waiting.append(seq)


@pytest.mark.parametrize(
    "load",
    cases(VARIANTS, ["deepseek_v3", "deepseek_v4", "qwen3_next"]) + cases(KINDS, kernels=OTHER_KERNELS),
    indirect=True,
)
def test_a_conversation_on_a_busy_server(load):
    """Its prompts are long enough for MLA to expand, and it reaches far enough for threads to share its keys."""
    quiet = Scheduler(load(threads=1), max_context=1024)
    first = ask(quiet, prompt(380), 12, **SETTINGS)
    second = ask(quiet, text_of(first) + prompt(140), 24, **SETTINGS)
    assert second.result.cached_tokens == 391

    oracle = Oracle(map(text_of, (first, second)), lambda place: place % 7 == 0)
    busy = untimed(Scheduler(load(threads=3), max_context=1024, chunk_size=90, speculation=Speculation(False, oracle)))
    answer = start(busy, first.prompt, 12, **SETTINGS)
    run_until(busy, lambda: answer.result)
    assert outcome(answer) == outcome(first)

    answer = start(busy, second.prompt, 24, **SETTINGS)
    run_until(busy, lambda: answer.tokens)
    preempt(busy, answer, has_rival=True)
    run_until(busy, lambda: len(answer.tokens) > 10)
    preempt(busy, answer, has_rival=False)
    finish(busy)
    assert outcome(answer) == outcome(second)
    assert 0 < answer.result.draft_counts.accepted < answer.result.draft_counts.drafted


@pytest.mark.parametrize("load", cases(KINDS, ["gpt_oss-64"]) + cases(KINDS, kernels=OTHER_KERNELS), indirect=True)
def test_steps_of_any_size(load, monkeypatch):
    sizes = [128, 1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 16, 17, 31, 64, 63, 97, 37, 1, 2, 1, 8]
    ids, others = tiny.ids(sum(sizes), batch=2)
    steps = Steps(load(threads=1))
    expected = torch.cat([steps.run([(0, part, None)]) for part in ids.split(128)])

    monkeypatch.setattr(cpu_program, "CHUNK_TOKENS", 50)
    steps, actual = Steps(load(threads=5)), []
    for index, part in enumerate(ids.split(sizes)):
        company = [(1, others[: index % 4], [])] if index % 4 else []
        actual.append(steps.run([*company, (0, part, None)]))
    assert torch.equal(torch.cat(actual), expected)


@pytest.mark.parametrize("load", cases(KINDS, ["deepseek_v3"]), indirect=True)
def test_generate_gives_a_padded_row_what_it_gives_it_alone(load):
    def generate(ids, mask):
        settings = {"max_new_tokens": 4, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(ids, attention_mask=mask, **settings).logits, dim=1)

    model, ids, padding = load(threads=2), tiny.ids(300, batch=3), [0, 41, 290]
    together = generate(ids, (torch.arange(300) >= torch.tensor(padding)[:, None]).long())
    for row, actual, start_of_row in zip(ids, together, padding, strict=True):
        own = row[None, start_of_row:]
        assert torch.equal(actual, generate(own, torch.ones_like(own))[0])


@pytest.mark.parametrize("load", cases(KINDS, ["deepseek_v3"]), indirect=True)
def test_the_same_prompt_again_gets_the_same_answer_from_the_cache(load):
    scheduler = Scheduler(load(threads=2), max_context=1024)
    first, again = (ask(scheduler, prompt(200), 3, **SETTINGS) for _ in range(2))
    assert again.result.cached_tokens > 0
    assert again.tokens == first.tokens
