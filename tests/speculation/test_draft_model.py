"""A draft model's drafts are its stock model's greedy tokens, and the answer is the same with it as without."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from ktransformers import load, optimize_and_load_gguf
from ktransformers.cli.main import main
from ktransformers.compat import CACHE_KEYWORD
from ktransformers.engine.sampler import SamplingParams
from ktransformers.engine.scheduler import Scheduler
from ktransformers.runtime.kv_cache.manager import KVCacheManager, StockLayers
from ktransformers.runtime.kv_cache.spec import Capacity
from ktransformers.speculation.draft_model import MIN_PROBABILITY, DraftModel
from ktransformers.speculation.proposer import DraftRequest, Speculation
from ktransformers.speculation.proposer_cache import ProposerCache
from ktransformers.speculation.speculator import Speculator
from ktransformers.speculation.step_times import StepTimes
from tests.support import tiny
from tests.support.engine import ask, finish, prompt, start


def saved(folder, model_type="llama", noise=0.0, **sizes):
    """A model that is sure of most of its tokens. With some noise, it often agrees with the one without."""
    model = tiny.stock(tiny.sparse_config(model_type, num_hidden_layers=2, **sizes))
    for weight in model.model.layers.parameters():
        weight.data += noise * weight.data.std() * torch.randn_like(weight)
    model.lm_head.weight.data *= 6
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return tiny.Saved(model, folder)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"))


def proposer_of(saved_model, vocab_size=tiny.VOCABULARY):
    return DraftModel(load(saved_model.folder, speculation="off")[0], vocab_size)


def stock_draft(stock, tokens, count, vocab_size=None):
    """Up to the first unsure token, which is kept only if it is the very first."""
    draft = []
    while len(draft) < count:
        chance, token = tiny.logits(stock, torch.tensor([tokens + draft]))[0, -1, :vocab_size].softmax(-1).max(-1)
        if chance < MIN_PROBABILITY:
            return draft or [int(token)]
        draft.append(int(token))
    return draft


def first_request(proposer, tokens, count):
    return ProposerCache.private(proposer.cache_specs).request(tokens, len(tokens) - 1, count)


def in_one_pool(proposer, sequences):
    """A batch's sequences share their pools, as in the engine."""
    manager = KVCacheManager(proposer.cache_specs, Capacity(256 * sequences), StockLayers(), {})
    caches = [manager.new_sequence() for _ in range(sequences)]
    for table in (table for cache in caches for table in cache.block_tables.values()):
        table.allocate(0, 256)
    return caches


@pytest.mark.parametrize(
    "model_type", ["llama", *(pytest.param(each, marks=pytest.mark.full) for each in ("gpt_oss", "deepseek_v3"))]
)
def test_a_batch_drafts_stock_tokens_after_any_rollback(tmp_path, model_type):
    model = saved(tmp_path, model_type)
    proposer = proposer_of(model)
    sequences = [prompt(length, seed) for seed, length in enumerate((1, 60, 140, 9))]
    caches, cached, outcomes = in_one_pool(proposer, 4), [0] * 4, set()
    for step in range(8):
        counts = [(step + 2 * index) % 6 for index in range(4)]
        each = zip(caches, cached, sequences, counts, strict=True)
        requests = [DraftRequest(cache, start, tokens[start:], None, count) for cache, start, tokens, count in each]
        for index, draft in enumerate(proposer.propose(requests)):
            tokens, accepted = sequences[index], min(step % 3, len(draft))
            assert draft == stock_draft(model.stock, tokens, counts[index])
            outcomes.add("cut" if len(draft) < counts[index] else "chained" if draft[1:] else "short")
            cached[index] = len(tokens) + min(accepted, max(len(draft) - 1, 0))
            tokens += [*draft[:accepted], 10 + step]
    assert outcomes == {"cut", "chained", "short"}


def test_it_drafts_up_to_the_end_of_its_own_context(tmp_path, monkeypatch):
    monkeypatch.setattr("ktransformers.speculation.draft_model.MIN_PROBABILITY", 0)
    proposer = proposer_of(saved(tmp_path, max_position_embeddings=70))
    for length, drafted in ((66, 4), (68, 3), (70, 1), (71, 0), (200, 0)):
        assert len(proposer.propose([first_request(proposer, prompt(length), 4)])[0]) == drafted
    # The rows within the context are written even so, since a shorter prompt may reuse them.
    tokens, (cache,) = prompt(100), in_one_pool(proposer, 1)
    assert proposer.propose([DraftRequest(cache, 0, tokens, None, 4)]) == [[]]
    assert proposer.propose([DraftRequest(cache, 100, [5], None, 4)]) == [[]]
    resumed = proposer.propose([DraftRequest(cache, 64, tokens[64:66], None, 4)])
    assert resumed == proposer.propose([first_request(proposer, tokens[:66], 4)])


def test_ids_beyond_either_vocabulary(llama):
    proposer = proposer_of(llama, vocab_size=20)
    tokens = prompt(10)
    assert stock_draft(llama.stock, tokens, 4)[0] >= 20
    assert proposer.propose([first_request(proposer, tokens, 4)]) == [stock_draft(llama.stock, tokens, 4, 20)]
    proposer = proposer_of(llama, vocab_size=400)
    assert proposer.propose([first_request(proposer, [5, 399, 6], 4)]) == [stock_draft(llama.stock, [5, 0, 6], 4)]


def test_threads_and_copies_draft_alike(llama):
    model = optimize_and_load_gguf(copy.deepcopy(llama.stock), draft_model=llama.folder)
    prompts = [prompt(20 + seed, seed) for seed in range(8)]

    def draft(tokens, proposer=model.speculation.proposer):
        return proposer.propose([first_request(proposer, tokens, 4)])[0]

    expected = [stock_draft(llama.stock, tokens, 4) for tokens in prompts]
    assert draft(prompts[0]) == expected[0]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(draft, prompts)) == expected
    assert draft(prompts[1], copy.deepcopy(model).speculation.proposer) == expected[1]


@pytest.fixture
def checked_drafts(monkeypatch):
    """Makes drafting seem free, and gives a function that compares the drafts so far with those of a stock model."""
    propose, drafts = Speculator.propose, []

    def recording(speculator, lengths):
        propose(speculator, lengths)
        drafts.extend((list(s.tokens), count, s.draft) for s, count in lengths.items() if s.uses_proposer and count)

    def check(stock):
        assert len(drafts) >= 5
        assert [draft for *_, draft in drafts] == [stock_draft(stock, tokens, count) for tokens, count, _ in drafts]
        drafts.clear()

    monkeypatch.setattr(Speculator, "propose", recording)
    monkeypatch.setattr(StepTimes, "unit_seconds", None)
    monkeypatch.setattr(StepTimes, "cost", lambda times, rows: 1 + rows / 100)
    return check


def with_draft_model(model, draft):
    loaded = load(model.folder, draft_model=draft.folder)[0]
    loaded.speculation = replace(loaded.speculation, ngram=False)
    return loaded


@pytest.mark.parametrize(
    ("model_type", "draft_type"),
    [
        ("llama", "llama"),
        pytest.param("gpt_oss", "gpt_oss", marks=pytest.mark.full),
        pytest.param("llama", "gpt_oss", marks=pytest.mark.full),
        pytest.param("qwen3_next", "deepseek_v3", marks=pytest.mark.full),
    ],
)
def test_in_an_engine_whose_cache_is_full(tmp_path, checked_drafts, model_type, draft_type):
    layers = {"layer_types": ["linear_attention", "full_attention"]} if model_type == "qwen3_next" else {}
    model, draft = saved(tmp_path / "model", model_type, **layers), saved(tmp_path / "draft", draft_type, noise=0.05)
    scheduler = Scheduler(with_draft_model(model, draft), max_context=200, max_total_tokens=256, chunk_size=48)
    answers = [start(scheduler, prompt(length, seed), 72) for seed, length in enumerate((60, 62))]
    finish(scheduler)
    stats = scheduler.stats()
    assert (stats.preemptions > 0, stats.draft_counts.accepted < stats.draft_counts.drafted) == (True, True)
    assert stats.draft_counts.accepted > 10 or model_type != draft_type
    assert [each.ids for each in answers] == [stock_answer(model.stock, each.prompt, 72) for each in answers]
    checked_drafts(draft.stock)


def stock_answer(stock, tokens, count):
    return stock.generate(torch.tensor([tokens]), max_new_tokens=count, eos_token_id=None)[0, len(tokens) :].tolist()


def test_a_next_turn_reuses_its_rows_but_not_under_another_salt(llama, tmp_path, checked_drafts, monkeypatch):
    draft, propose, starts = saved(tmp_path, noise=0.05), DraftModel.propose, []
    monkeypatch.setattr(
        DraftModel, "propose", lambda self, each: starts.append(each[0].num_cached) or propose(self, each)
    )
    scheduler = Scheduler(with_draft_model(llama, draft))
    first = ask(scheduler, prompt(70), 20, cache_salt="a")
    for salt, reused in (("a", 89), ("b", 0)):
        starts.clear()
        answer = ask(scheduler, [*first.prompt, *first.ids, 5, 6], 20, cache_salt=salt)
        assert starts[0] == answer.result.cached_tokens == reused
        checked_drafts(draft.stock)


@pytest.mark.full
def test_it_catches_up_after_steps_without_drafts(llama, checked_drafts, monkeypatch):
    scheduler = Scheduler(with_draft_model(llama, llama))
    answer = start(scheduler, prompt(20), 130)
    with monkeypatch.context() as patch:
        patch.setattr(StepTimes, "cost", lambda times, rows: rows)
        while len(answer.ids) < 90:
            scheduler.step()
    assert scheduler.stats().draft_counts.drafted == 0
    finish(scheduler)
    checked_drafts(llama.stock)


@pytest.mark.full
def test_a_sampled_answer_outgrows_its_context_and_its_vocabulary(tmp_path, checked_drafts):
    model, draft = saved(tmp_path / "model", vocab_size=384), saved(tmp_path / "draft", max_position_embeddings=70)
    schedulers = Scheduler(with_draft_model(model, draft)), Scheduler(load(model.folder, speculation="off")[0])
    first, second = (ask(each, prompt(50), 60, SamplingParams(temperature=1), seed=1) for each in schedulers)
    assert (first.ids, max(first.ids[:20]) >= tiny.VOCABULARY) == (second.ids, True)
    assert schedulers[0].stats().draft_counts.drafted > 0


@pytest.mark.parametrize("model_type", ["llama", pytest.param("gpt_oss", marks=pytest.mark.full)])
def test_two_turns_under_generate(tmp_path, checked_drafts, model_type):
    model, draft = saved(tmp_path / "model", model_type), saved(tmp_path / "draft", model_type, noise=0.05)
    loaded, tokens, cache = with_draft_model(model, draft), prompt(50), None
    for _ in range(2):
        settings = {"max_new_tokens": 24, "eos_token_id": None, "return_dict_in_generate": True}
        output = loaded.generate(torch.tensor([tokens]), **settings, **{CACHE_KEYWORD: cache})
        assert output.sequences[0, len(tokens) :].tolist() == stock_answer(model.stock, tokens, 24)
        checked_drafts(draft.stock)
        tokens, cache = [*output.sequences[0].tolist(), 5, 6], output[CACHE_KEYWORD]


SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))


@pytest.mark.full
@pytest.mark.download
def test_smollm2_drafts_for_its_larger_sibling(checked_drafts, capsys):
    question = "Write a Python function that merges two sorted lists."
    model, tokenizer = load(LARGE, draft_model=SMALL)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    answers = []
    for speculation in (replace(model.speculation, ngram=False), Speculation()):
        model.speculation = speculation
        answers.append(model.generate(**inputs, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :].tolist())
    assert answers[0] == answers[1]
    checked_drafts(AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32))

    with pytest.raises(SystemExit, match=r"^0$"):
        main(["chat", LARGE, "--draft-model", SMALL, "--prompt", question, "--temperature=0", "--max-new-tokens=40"])
    out, err = capsys.readouterr()
    accepted, drafted = map(int, re.search(r"(\d+) of (\d+) draft tokens accepted", err).groups())
    assert (out.strip(), accepted > max(20, drafted / 2)) == (tokenizer.decode(answers[0]).strip(), True)
    assert f"Speculation: n-grams and the draft model {SMALL}" in err
