"""The sampler, against transformers' own logits processors."""

import itertools
import logging

import numpy as np
import pytest
import torch
from transformers import (
    GenerationConfig,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ktransformers import KTransformersError, load
from ktransformers.chat.conversation import Conversation
from ktransformers.engine.defaults import RequestDefaults
from ktransformers.engine.sampler import Sampler, SamplingParams
from ktransformers.errors import KTransformersWarning

SEEN = [0, 3, 3, 5, 17, 40]


def normal(size, deviation):
    return deviation * torch.randn(size, generator=torch.Generator().manual_seed(0))


def by_transformers(logits, sampling, seen=SEEN):
    """In float64, where the rounding of a long sum cannot move top-p's boundary."""
    ids = torch.tensor([seen])
    scores = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(ids, logits[None].float()).double()
    for processor in (
        TemperatureLogitsWarper(float(sampling.temperature)),
        sampling.top_k and TopKLogitsWarper(sampling.top_k),
        sampling.top_p < 1 and TopPLogitsWarper(sampling.top_p),
        MinPLogitsWarper(sampling.min_p),
    ):
        scores = processor(ids, scores) if processor else scores
    return scores[0].softmax(-1)


def by_us(logits, sampler):
    ids, weights = sampler.candidates(logits)
    probabilities = torch.zeros(len(logits), dtype=torch.float64)
    probabilities[ids.copy()] = torch.from_numpy(weights).double()
    return probabilities / probabilities.sum()


def assert_same_distribution(logits, sampling, ties_may_swap=False):
    before = logits.clone()
    ours, theirs = by_us(logits, Sampler(sampling, SEEN)), by_transformers(logits, sampling)
    if ties_may_swap:  # torch does not say which of equal values its sort and topk put first
        ours, theirs = ours.sort().values, theirs.sort().values
    torch.testing.assert_close(ours, theirs, rtol=2e-5, atol=1e-35, msg=lambda text: f"{sampling}: {text}")
    assert torch.equal(logits, before)


@pytest.mark.parametrize("kind", ["peaked", "flat", "masked", "ties", "equal"])
def test_every_combination_gives_transformers_distribution(kind):
    logits = {
        "peaked": normal(301, 4),
        "flat": normal(301, 0.05),
        "masked": normal(301, 2).index_fill(0, torch.arange(4, 299), -torch.inf),
        "ties": normal(301, 2).round().bfloat16(),
        "equal": torch.zeros(301),
    }[kind]
    for values in itertools.product((1, 1.3), (0.6, 1), (0, 1, 20, 999), (0, 0.4321, 0.9876, 1), (0, 0.07, 1)):
        assert_same_distribution(logits, SamplingParams(*values), ties_may_swap=kind in ("ties", "equal"))


@pytest.mark.parametrize(("deviation", "top_p"), [(0.01, 0.9), (2, 0.95), (3, 0.999), (5, 0.9), (5, 0.99999)])
def test_top_p_alone_is_exact_over_a_large_vocabulary(deviation, top_p):
    assert_same_distribution(normal(151_936, deviation), SamplingParams(top_p=top_p), ties_may_swap=True)


@pytest.mark.parametrize("kind", ["distinct", "tied", "together", "few allowed"])
def test_top_k_is_exact_over_a_large_vocabulary(kind):
    logits = normal(50_001, 3)
    few = logits.masked_fill(torch.arange(len(logits)) % 5000 != 0, -torch.inf)
    logits = {"distinct": logits, "tied": logits.round(), "together": logits.sort().values, "few allowed": few}[kind]
    ids, _ = Sampler(SamplingParams(top_k=40)).candidates(logits)
    assert ids.tolist() == (logits >= logits.topk(40).values[-1]).nonzero().flatten().tolist()


def test_top_p_sorts_only_the_likely_tokens(monkeypatch):
    sizes = []
    monkeypatch.setattr(np, "sort", lambda values, real=np.sort: sizes.append(len(values)) or real(values))
    Sampler(SamplingParams(top_p=0.95)).sample(normal(151_936, 5))
    assert 0 < sum(sizes) < 5000


def test_draws_follow_the_distribution(monkeypatch):
    monkeypatch.setattr("ktransformers.engine.sampler._GROUP", 7)
    logits, sampling, draws = normal(50, 1), SamplingParams(temperature=0.8, top_p=0.8), 4000
    sampler, expected = Sampler(sampling, seed=0), draws * by_transformers(logits, sampling)
    counts = torch.tensor([sampler.sample(logits) for _ in range(draws)]).bincount(minlength=50)
    assert ((counts - expected).abs() <= 4 * expected.sqrt()).all()


def test_drawn_tokens_are_penalized_once():
    logits, sampling = normal(50, 3), SamplingParams(repetition_penalty=1.2)
    sampler = Sampler(sampling, SEEN, seed=0)
    drawn = [sampler.sample(logits) for _ in range(20)]
    assert len(set(drawn)) < 20
    expected = by_transformers(logits, sampling, SEEN + drawn)
    torch.testing.assert_close(by_us(logits, sampler), expected, rtol=2e-5, atol=0)


def test_a_seed_gives_the_same_tokens_whatever_else_is_drawn():
    logits = normal(1000, 1)
    alone, first, second, other = (Sampler(SamplingParams(), seed=seed) for seed in (-7, -7, -7, 8))
    mixed = list(zip(*([each.sample(logits) for each in (first, other, second)] for _ in range(10)), strict=True))
    assert tuple(alone.sample(logits) for _ in range(10)) == mixed[0] == mixed[2] != mixed[1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [0, 1e-60, 1e-6])
def test_a_cold_temperature_is_greedy_after_the_penalty(temperature):
    sampler = Sampler(SamplingParams(repetition_penalty=2, temperature=temperature))
    assert [sampler.sample(torch.tensor([-3e38, 5.0, 4.0, 3.0])) for _ in range(4)] == [1, 2, 3, 1]


@pytest.mark.parametrize(
    "sampling", [SamplingParams(), SamplingParams(temperature=0), SamplingParams(1.1, 0.7, 2, 0.9, 0.1)], ids=str
)
@pytest.mark.parametrize("logits", [[1, 9, torch.nan], [torch.inf, 1, 2], [-torch.inf] * 3], ids=str)
def test_non_finite_logits_raise(sampling, logits):
    with pytest.raises(KTransformersError, match="NaN or an infinity"):
        Sampler(sampling, [0, 2]).sample(torch.tensor(logits))


@pytest.mark.parametrize("chance", [0.0, 1 - 2**-53])
def test_the_extreme_random_numbers_pick_no_token_that_is_ruled_out(chance):
    sampler = Sampler(SamplingParams())
    sampler._random = type("Fixed", (), {"random": lambda _: chance})()
    assert sampler.sample(torch.tensor([-torch.inf, 0.3, 0.1, -torch.inf])) == (2 if chance else 1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (-1, torch.nan, torch.inf, "1", None)],
        *[("top_k", value) for value in (-1, 1.5, True)],
        *[("top_p", 1.1), ("min_p", -0.1), ("repetition_penalty", 0)],
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(KTransformersError, match=f"{name} must be"):
        SamplingParams(**{name: value})


@pytest.mark.parametrize(
    "defaults",
    [{}, {"temperature": 0.7, "top_k": 0, "top_p": 0.8, "min_p": 0.2, "repetition_penalty": 1.5}],
    ids=["unset", "set"],
)
def test_chat_samples_what_stock_generate_would(moe, defaults, monkeypatch, caplog):
    model, tokenizer = load(moe.folder, rules="reference", threads=1)
    model.generation_config = GenerationConfig(do_sample=True, eos_token_id=1, suppress_tokens=[7], **defaults)
    steps, real = [], Sampler.sample

    def sample(sampler, logits, restrict):
        steps.append((by_us(logits, sampler), real(sampler, logits)))
        return steps[-1][1]

    monkeypatch.setattr(Sampler, "sample", sample)
    monkeypatch.setattr(torch, "multinomial", None)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    reply = Conversation(model, tokenizer, RequestDefaults(model.generation_config, max_tokens=4)).reply(
        "Hello", lambda _: None
    )
    tokens = [token for _, token in steps]
    assert (len(tokens), reply.text, caplog.text) == (4, tokenizer.decode(tokens, skip_special_tokens=True), "")

    def replay(probabilities, num_samples):
        ours, token = steps.pop(0)
        torch.testing.assert_close(ours.float(), probabilities[0], rtol=1e-3, atol=0)
        return torch.tensor([[token]])

    monkeypatch.setattr(torch, "multinomial", replay)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hello"}], add_generation_prompt=True, return_tensors="pt"
    )
    model.generate(**inputs, max_new_tokens=4)
    assert not steps


def test_penalties_by_count_and_biases_follow_openais_formula():
    sampling = SamplingParams(logit_bias={4: 2.5}, frequency_penalty=0.5, presence_penalty=0.25)
    sampler, logits = Sampler(sampling, prompt=[0, 0]), normal(10, 1)
    for token in (1, 1, 1, 2):
        sampler.sample(logits.index_fill(0, torch.tensor(token), 1e4))
    expected = logits + torch.tensor([0, -1.75, -0.75, 0, 2.5, 0, 0, 0, 0, 0])
    torch.testing.assert_close(by_us(logits, sampler).float(), expected.softmax(-1))


def test_a_request_overrides_the_models_defaults():
    sampled = RequestDefaults(GenerationConfig(do_sample=True, temperature=0.6))
    greedy = RequestDefaults(GenerationConfig(do_sample=False))
    assert sampled.sampling(top_p=0.5, min_p=None) == SamplingParams(temperature=0.6, top_k=50, top_p=0.5)
    assert greedy.sampling() == SamplingParams(temperature=0)
    assert greedy.sampling(top_p=0.5) == SamplingParams(top_p=0.5)


def test_defaults_that_the_sampler_lacks_are_named():
    with pytest.warns(KTransformersWarning, match="only `generate` applies typical_p, num_beams"):
        RequestDefaults(GenerationConfig(do_sample=True, typical_p=0.5, num_beams=2, no_repeat_ngram_size=0))
