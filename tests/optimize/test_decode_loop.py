"""Our loop under `generate`, with and without drafts, against the stock loop on the same model."""

import copy
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps

import pytest
import torch
from transformers import (
    DynamicCache,
    LogitsProcessorList,
    StoppingCriteriaList,
    TextStreamer,
)

from ktransformers import KTransformersError, optimize_and_load_gguf
from ktransformers.compat import CACHE_KEYWORD
from ktransformers.runtime.cpu_program import CpuProgram
from ktransformers.runtime.kv_cache import adapter, cursor
from ktransformers.runtime.kv_cache.blocks import BlockPool
from ktransformers.speculation.proposer import Speculation
from ktransformers.speculation.speculator import Speculator
from tests.runtime.test_model_runner import CASES, assert_close, pair
from tests.support import tiny

KINDS = ["qwen3_moe", "gpt_oss", "qwen3_next"]  # with full attention, a window and recurrent layers
EVERYTHING = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
PROMPT = tiny.ids(12)
PADDED = {"inputs": tiny.ids(10, batch=3), "attention_mask": (torch.arange(10) >= torch.tensor([[0], [4], [9]])).long()}


def cases(names, default):
    return [pytest.param(name, marks=() if name in default else pytest.mark.full) for name in names]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    loaded = {}

    def get(case="qwen3_moe"):
        """A copy, which a test may change."""
        if case not in loaded:
            loaded[case] = pair(case, tmp_path_factory.mktemp("model"), speculation="off")[0]
        return copy.deepcopy(loaded[case])

    return get


@pytest.fixture
def steps(monkeypatch):
    """The new tokens of a sequence, in each native call of a whole model. No draft depends on the clock."""
    counts, original = [], CpuProgram.run_tokens

    def record(self, batch, *args, **kwargs):
        if self.specs:
            counts.append(batch.entries[0].num_new)
        return original(self, batch, *args, **kwargs)

    monkeypatch.setattr(CpuProgram, "run_tokens", record)
    monkeypatch.setattr(Speculator, "record_step", lambda *_: None)
    return counts


class Witness:
    """A streamer, with a processor and a criterion. `act(model, cache)` is called with the fifth token."""

    def __init__(self, model, cache, act):
        self.calls, self._act = [], lambda: act and self.calls.append(act(model, cache))
        self._cache, self._tokens = cache, -1

    def put(self, tokens):
        self._tokens += 1
        self.calls.append(("put", tokens.tolist(), self._cache and int(self._cache.get_seq_length())))
        if self._tokens == 5:
            self._act()

    def end(self):
        self.calls.append("end")

    def process(self, ids, scores):
        self.calls.append(("process", ids.tolist(), scores.shape))
        return scores

    def stops(self, ids, scores, **_):
        self.calls.append(("stops", ids.tolist(), len(scores)))
        return torch.zeros(len(ids), dtype=torch.bool)


def observe(model, is_stock, cached=None, act=None, **options):
    """With `cached`, it passes a cache that holds so many of the prompt's tokens."""
    options = EVERYTHING | {"inputs": PROMPT, "max_new_tokens": 24, "eos_token_id": None} | options
    if cached is not None:
        options[CACHE_KEYWORD] = DynamicCache(config=model.config)
    if cached:
        with torch.no_grad():
            model(options["inputs"][:, :cached], **{CACHE_KEYWORD: options[CACHE_KEYWORD]})
    witness = Witness(model, options.get(CACHE_KEYWORD), act)
    options |= {"streamer": witness, "logits_processor": [witness.process], "stopping_criteria": [witness.stops]}
    torch.manual_seed(1)
    output = type(model).generate(model, **options) if is_stock else model.generate(**options)
    return output, witness.calls, torch.rand(1)


def contents(cache):
    found = []
    for layer in cache.layers:
        found += [getattr(layer, name, None) for name in ("keys", "values", "conv_states", "recurrent_states")]
        found += [getattr(layer, name, None) for name in ("cumulative_length", "cumulative_length_linear")]
        found += [getattr(layer, name, None) for name in ("compressed_states", "compression_tails", "indexer_keys")]
    return [{k: v for k, v in each.items() if v is not None} if isinstance(each, dict) else each for each in found]


def assert_as_stock(model, **options):
    """To the bit, but that a soft cap is rounded otherwise than torch's."""
    (ours, our_calls, our_draw), (stock, calls, draw) = (
        observe(copy.deepcopy(model) if options.get("act") else model, is_stock, **options)
        for is_stock in (False, True)
    )
    assert (our_calls, our_draw) == (calls, draw)
    assert type(ours) is type(stock) and ours.keys() == stock.keys()
    assert torch.equal(ours.sequences, stock.sequences)
    error = 2e-5 if getattr(model.config, "final_logit_softcapping", None) else 0
    torch.testing.assert_close((ours.scores, ours.logits), (stock.scores, stock.logits), rtol=0, atol=error)
    torch.testing.assert_close(contents(ours[CACHE_KEYWORD]), contents(stock[CACHE_KEYWORD]), rtol=0, atol=0)
    return ours


class Oracle:
    """A proposer that knows the answer, but for every seventh token."""

    name, cache_specs = "the oracle", {}

    def __init__(self, tokens, needs_hidden_states=False):
        self.needs_hidden_states, self.hidden_states = needs_hidden_states, []
        self._guesses = [token if place % 7 else (token + 1) % tiny.VOCABULARY for place, token in enumerate(tokens)]

    def propose(self, requests):
        [request] = requests
        self.hidden_states.append(request.hidden_states)
        return [self._guesses[request.num_cached + len(request.tokens) :][: request.count]]


def with_oracle(model, needs_hidden_states=False, **options):
    tokens = observe(model, is_stock=True, **options)[0].sequences[0].tolist()
    model.speculation = Speculation(proposer=Oracle(tokens, needs_hidden_states))
    return model


WHOLE = [case for case in CASES if case != "llama-dynamic"]


@pytest.mark.parametrize("case", cases(WHOLE, default=["granitemoe", "qwen3_next", "mimo_v2_flash"]))
def test_every_family_takes_one_native_call_for_a_token_or_a_draft(case, load, steps):
    model = load(case)
    assert_as_stock(model)
    assert_as_stock(model, do_sample=True, **PADDED)
    assert steps == [1] * 46
    steps.clear()
    assert_as_stock(with_oracle(model))
    assert len(steps) < 16 and max(steps) > 2


OPTIONS = {
    "sampled": {"do_sample": True, "top_p": 0.9, "temperature": 0.7, "repetition_penalty": 1.3},
    "given cache": {"cached": 0},
    "filled cache": {"cached": 7},
    "chunks": {"prefill_chunk_size": 5},
    "positions": {"position_ids": 3 * torch.arange(12)[None]},
    "padding": {"attention_mask": (torch.arange(12) >= 5)[None].long()},
    "guidance": {"guidance_scale": 1.5},
    "one token": {"max_new_tokens": 1},
    "stop tokens": {"eos_token_id": list(range(0, 400, 5)), "min_new_tokens": 9},
    "embeddings": {"inputs": None, "inputs_embeds": torch.linspace(-50, 50, 9 * 64).sin().view(1, 9, 64)},
}


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("case", cases(KINDS, default=[]))
def test_options(case, name, drafts, load, steps):
    model = with_oracle(load(case), True, **OPTIONS[name]) if drafts else load(case)
    assert_as_stock(model, **OPTIONS[name])
    assert max(steps, default=0) == 0 if name == "one token" else (max(steps) > 1) == drafts


def test_sequences_that_end_early_are_padded(load, steps):
    options = {"eos_token_id": list(range(10, 300, 9)), "do_sample": True, "num_return_sequences": 2}
    sequences = assert_as_stock(load(), **PADDED | options).sequences
    assert steps and (sequences[:, -1] == 3).any()


def test_stop_strings(load, steps):
    model, tokenizer = load(), tiny.tokenizer()
    text = tokenizer.batch_decode(observe(model, is_stock=True)[0].sequences[0, 15:, None])
    stop = next(each for each in reversed(text) if each.startswith("<"))
    assert assert_as_stock(with_oracle(model), stop_strings=stop, tokenizer=tokenizer).sequences.shape[1] < 36
    assert steps


@pytest.mark.full
@pytest.mark.parametrize("cached", [None, 0])
@pytest.mark.parametrize("case", [*KINDS, "deepseek_v3", "deepseek_v4", "lfm2", "qwen4_exp_text"])
def test_an_answer_that_outgrows_the_caches_memory_twice(case, cached, load, steps):
    model, options = load(case), {"max_new_tokens": 650, "do_sample": True, "cached": cached}
    model.config.max_position_embeddings = 1000
    assert_as_stock(with_oracle(model, **options), **options)
    assert len(steps) < 400


@pytest.mark.parametrize("case", cases(KINDS, default=["qwen3_moe"]))
def test_ngrams_draft_a_repetition(case, load, steps):
    model = load(case)
    model.speculation = Speculation(ngram=True)
    assert_as_stock(model, max_new_tokens=60, suppress_tokens=list(range(3, tiny.VOCABULARY)))
    assert max(steps) > 1


def test_large_recurrent_states_shorten_the_drafts(load, steps, monkeypatch):
    monkeypatch.setattr(cursor, "_PAST_BYTES", 1)
    assert_as_stock(with_oracle(load("qwen3_next")))
    assert max(steps) == 2


@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 5}], ids=str)
@torch.no_grad()
def test_a_proposer_gets_the_hidden_state_before_each_token(options, load, steps):
    model = with_oracle(load(), needs_hidden_states=True)
    sequences = model.generate(PROMPT, max_new_tokens=24, eos_token_id=None, **options)
    seen = torch.cat(model.speculation.proposer.hidden_states)
    assert len(seen) > 28 and not seen[0].any()
    assert_close(seen[1:], model.model(sequences).last_hidden_state[0, : len(seen) - 1])


def double(module, args, output):
    return 2 * output


def halve_the_keys(model, cache):
    cache.layers[1].keys = cache.layers[1].keys / 2


ACTS = {
    "hook in a layer": lambda model, _: not model.model.layers[1].input_layernorm.register_forward_hook(double),
    "hook on the head": lambda model, _: not model.lm_head.register_forward_hook(double),
    "hook on the embedding": lambda model, _: not model.model.embed_tokens.register_forward_hook(double),
    "hook on the model": lambda model, _: (
        not model.register_forward_hook(lambda *x: x[2].logits.neg_() is None or None)
    ),
    "read the cache": lambda _, cache: cache.layers[1].keys.tolist(),
    "copy the cache": lambda _, cache: int(copy.deepcopy(cache).get_seq_length()),
    "change the cache": halve_the_keys,
}


@pytest.mark.parametrize("act", ACTS)
@pytest.mark.parametrize("case", cases(KINDS, default=["qwen3_next"]))
def test_what_a_streamer_does_midway_counts_from_the_next_token(case, act, load, steps):
    cached = 0 if "cache" in act else None
    assert_as_stock(with_oracle(load(case)), act=ACTS[act], cached=cached, max_new_tokens=10)
    assert 0 < len(steps) < 4


def test_a_hook_on_another_model_changes_nothing(load, steps):
    assert_as_stock(load(), act=lambda *_: not torch.nn.Identity().register_forward_hook(double))
    assert len(steps) == 23


def wrap(holder, name):
    method = getattr(holder, name)
    setattr(holder, name, wraps(method)(lambda *args, **kwargs: method(*args, **kwargs)))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.register_forward_pre_hook(lambda *_: None),
        lambda model: model.model.register_forward_pre_hook(lambda *_: None),
        lambda model: model.model.norm.register_forward_hook(double),
        lambda model: model.lm_head.orig_module.register_forward_hook(double),
        lambda model: setattr(model, "lm_head", torch.nn.Linear(64, tiny.VOCABULARY)),
        lambda model: wrap(model, "forward"),
        lambda model: wrap(model, "__call__"),
        lambda model: wrap(model.model, "forward"),
        lambda model: wrap(model.model.embed_tokens, "forward"),
        lambda model: wrap(model, "prepare_inputs_for_generation"),
        lambda model: wrap(type(model), "forward"),
        lambda model: wrap(type(model), "_update_model_kwargs_for_generation"),
    ],
)
@pytest.mark.full
def test_a_changed_model_keeps_the_stock_loop(change, load, steps, monkeypatch):
    model = load()
    for name in ("forward", "_update_model_kwargs_for_generation"):  # so that they are restored
        monkeypatch.setattr(type(model), name, getattr(type(model), name))
    change(model)
    assert_as_stock(model, max_new_tokens=3)
    assert not steps


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"prompt_lookup_num_tokens": 3},
        {"output_hidden_states": True},
        {"output_router_logits": True},
        {"cache_implementation": "static"},
        {"use_cache": False},
        {"attention_mask": (torch.arange(12) != 5)[None].long()},
        {"assistant_model": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_calls_take_no_step_of_ours(options, load, steps):
    model = load()
    model.speculation = Speculation(ngram=True)
    options = options | ({"assistant_model": load()} if "assistant_model" in options else {}) | {"max_new_tokens": 4}
    assert torch.equal(model.generate(PROMPT, **options), type(model).generate(model, PROMPT, **options))
    assert not steps


def test_a_generate_that_was_replaced_before_loading_gets_only_the_users_arguments(load):
    model = tiny.stock(load().config)
    model.generate = lambda *args, **kwargs: (args, kwargs)
    assert optimize_and_load_gguf(model).generate(1, most=2) == ((1,), {"most": 2})


def test_a_setting_that_is_changed_between_calls(load, steps):
    model = load("granitemoe")
    assert_as_stock(model, max_new_tokens=3)
    model.config.logits_scaling, model.model.embedding_multiplier = 7.0, 1.5
    assert_as_stock(model, max_new_tokens=3)
    assert len(steps) == 4


@pytest.mark.parametrize("drafts", [False, True])
def test_the_context_ends_where_it_does_in_the_stock_loop(drafts, load, steps):
    model, options = load(), {"inputs": tiny.ids(245), "max_new_tokens": 12}
    assert_as_stock(with_oracle(model, **options) if drafts else model, **options)
    with pytest.raises(KTransformersError, match="would hold 257 tokens"):
        observe(model, is_stock=False, **options | {"max_new_tokens": 30})


@pytest.mark.parametrize("case", cases(["qwen3_moe", "gemma4_text"], default=["qwen3_moe"]))
def test_a_step_checks_its_token_and_its_logits(case, load):
    def one_more(ids, scores):
        return torch.nn.functional.pad(scores, (0, 1), value=torch.inf)

    def spoil(ids, scores):
        model.model.norm.weight.data[0] = torch.nan
        return scores

    model = load(case)
    with pytest.raises(KTransformersError, match="token id 300 is outside the vocabulary of 300"):
        model.generate(PROMPT, max_new_tokens=2, logits_processor=[one_more])
    with pytest.raises(KTransformersError, match="non-finite logits"):
        model.generate(PROMPT, max_new_tokens=2, eos_token_id=None, logits_processor=[spoil])


@pytest.mark.parametrize("cached", [0, 7])
@pytest.mark.parametrize("case", cases(KINDS, default=[]))
def test_ctrl_c_amid_a_draft_leaves_the_cache_restored_or_refused(case, cached, load, steps):
    def interrupt(model, cache):
        caches.append(cache)
        raise KeyboardInterrupt

    model, caches = with_oracle(load(case)), []
    with pytest.raises(KeyboardInterrupt):
        observe(model, is_stock=False, cached=cached, act=interrupt)
    options = {"max_new_tokens": 8, "eos_token_id": None}
    if cached and case != "qwen3_moe":
        with pytest.raises(KTransformersError, match="half updated"):
            model.generate(PROMPT, **options, **{CACHE_KEYWORD: caches[0]})
    else:
        again = model.generate(PROMPT, **options, **{CACHE_KEYWORD: caches[0]})
        assert torch.equal(again, type(model).generate(model, PROMPT, **options))


@pytest.mark.parametrize("case", cases(KINDS, default=["gpt_oss"]))
def test_a_cache_goes_on_into_the_next_turn(case, load, steps):
    def two_turns(generate):
        options = {"max_new_tokens": 14, "eos_token_id": None, CACHE_KEYWORD: DynamicCache(config=model.config)}
        second = generate(model, torch.cat([generate(model, PROMPT, **options), tiny.ids(3)], dim=1), **options)
        return second, contents(options[CACHE_KEYWORD])

    model = with_oracle(load(case))
    ours = two_turns(lambda model, *args, **kwargs: model.generate(*args, **kwargs))
    torch.testing.assert_close(ours, two_turns(type(model).generate), rtol=0, atol=0)
    assert max(steps) > 1


@pytest.mark.full
def test_threads_generate_at_once(load):
    model, prompts = load("qwen3_next"), [tiny.ids(length).repeat(1, 3) for length in range(3, 9)]
    model.speculation = Speculation(ngram=True)
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda ids: model.generate(ids, max_new_tokens=20).tolist(), prompts))
    assert answers == [type(model).generate(model, ids, max_new_tokens=20).tolist() for ids in prompts]


@pytest.mark.full
@pytest.mark.parametrize("case", ["qwen3_moe", "gemma4_text"])
def test_a_head_that_rules_tokens_out(case, load, steps):
    model = tiny.stock(load(case).config)
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(tiny.VOCABULARY).index_fill(0, torch.arange(99), -torch.inf))
    model = optimize_and_load_gguf(model, threads=1, speculation="off")
    assert assert_as_stock(model, max_new_tokens=4).sequences[0, 12:].min() >= 99
    assert len(steps) == 3


@pytest.mark.full
def test_a_criterion_that_answers_with_a_column(load):
    """That is the shape which the stock criteria's docstring gives."""
    options = {"max_new_tokens": 9, "eos_token_id": None}
    options["stopping_criteria"] = [lambda ids, scores: torch.tensor([[ids.shape[1] == 16]])]
    model = load()
    assert torch.equal(model.generate(PROMPT, **options), type(model).generate(model, PROMPT, **options))


@pytest.mark.full
@pytest.mark.parametrize("place", ["criteria", "streamer"])
def test_a_users_code_inside_a_stock_object_sees_the_cache_grow(place, load, steps):
    def lengths(generate):
        cache, seen = DynamicCache(config=model.config), []

        def look(result):
            seen.append(int(cache.get_seq_length()))
            return result

        streamer = TextStreamer(tiny.tokenizer())
        streamer.on_finalized_text = lambda text, stream_end=False: look(None)
        options = {
            "criteria": {"stopping_criteria": [StoppingCriteriaList([lambda ids, scores: look(False)])]},
            "streamer": {"streamer": streamer},
        }[place]
        generate(PROMPT, max_new_tokens=4, eos_token_id=None, **options, **{CACHE_KEYWORD: cache})
        return seen

    model = load()
    assert lengths(model.generate) == lengths(partial(type(model).generate, model))
    assert steps


@pytest.mark.full
def test_a_list_of_processors_with_a_call_of_its_own(load):
    class Reversing(LogitsProcessorList):
        def __call__(self, ids, scores):
            return -scores

    model = load()
    model._get_logits_processor = lambda **_: Reversing()
    assert_as_stock(model, max_new_tokens=4)


@pytest.mark.full
def test_a_cache_that_grows_frees_each_layers_old_memory_before_it_copies_the_next(load, monkeypatch):
    arrays, most_alive, original = [], [], BlockPool.add_cache

    def record(pool, cache_id, spec):
        original(pool, cache_id, spec)
        arrays.append(weakref.ref(pool.arrays[cache_id]))
        most_alive.append(sum(each() is not None for each in arrays))

    model = load()
    model.config.max_position_embeddings = 1000
    monkeypatch.setattr(BlockPool, "add_cache", record)
    model.generate(PROMPT, max_new_tokens=300, eos_token_id=None)
    assert len(arrays) == 2 * max(most_alive) == 2 * model.config.num_hidden_layers


@pytest.mark.full
def test_a_cache_that_was_read_midway_keeps_no_states_of_drafts(load, steps):
    cache = assert_as_stock(with_oracle(load("qwen3_next")), act=ACTS["read the cache"], cached=0)[CACHE_KEYWORD]
    state = cache.layers[0].recurrent_states[0]
    assert max(steps) > 1 and state.untyped_storage().nbytes() == state.nbytes


@pytest.mark.full
def test_ctrl_c_while_the_layers_learn_of_a_token_leaves_the_cache_restored(load, monkeypatch):
    def interrupt_once(cache, specs, stop):
        if stop == 15:
            monkeypatch.undo()
            adapter.extend(cache, [(0, 0)], stop)
            caches.append(cache)
            raise KeyboardInterrupt
        extend(cache, specs, stop)

    model, caches, extend = load(), [], adapter.extend
    monkeypatch.setattr(adapter, "extend", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        observe(model, is_stock=False, cached=7)
    again = model.generate(PROMPT, max_new_tokens=4, **{CACHE_KEYWORD: caches[0]})
    assert torch.equal(again, model.generate(PROMPT, max_new_tokens=4))
