"""The runner with residual streams, token ids and shared selections, where some or all layers are native."""

import pytest
import torch
from transformers import DynamicCache

from ktransformers.compat import CACHE_KEYWORD, HAS_COMPRESSED_CACHE
from ktransformers.engine.scheduler import Scheduler
from ktransformers.errors import KTransformersWarning
from ktransformers.families import streams
from ktransformers.operators.embedding import DiskWeight
from ktransformers.optimize import prefill
from ktransformers.optimize.optimize import plan_model
from ktransformers.optimize.options import Options
from ktransformers.runtime import cpu_program
from ktransformers.runtime.cpu_program import CpuProgram
from ktransformers.runtime.model_runner import whole_program
from ktransformers.speculation.speculator import Speculator
from tests.runtime.test_model_runner import assert_close, in_pieces, pair
from tests.support import mtp, tiny
from tests.support.engine import assert_as_stock, finish, prompt, start

WITH_STREAMS = ["deepseek_v4", "glm5_next_text", "qwen4_exp_text"]
CASES = ["deepseek_v32", "glm_moe_dsa", "glm5_next_text-shared", "minimax_m3_vl_text", *WITH_STREAMS]


def watch(module):
    return module.register_forward_hook(lambda *arguments: None)


@pytest.mark.full(but=["deepseek_v4"])
@pytest.mark.parametrize("case", CASES)
def test_any_layer_may_run_as_modules_among_native_ones(case, tmp_path, native_runs):
    model, stock = pair(case, tmp_path)
    ids, layers = tiny.ids(40), model.model.layers
    for index, layer in enumerate(layers):
        native_runs.clear()
        with watch(layer):
            assert_close(in_pieces(model, ids, [27, 1, 1, 11]), tiny.logits(stock, ids))
        assert native_runs and all(index not in span for span in native_runs)


@pytest.mark.full
@pytest.mark.parametrize("case", CASES if HAS_COMPRESSED_CACHE else CASES[:-1])  # an older cache refuses Qwen's
def test_modules_go_on_from_the_native_decode_loop(case, tmp_path):
    model, stock = pair(case, tmp_path)
    assert whole_program(model)
    cache = {CACHE_KEYWORD: DynamicCache(config=model.config)}
    ids = model.generate(
        torch.tensor([prompt(21, 9)]),
        attention_mask=torch.ones(1, 21, dtype=torch.long),
        max_new_tokens=9,
        do_sample=False,
        eos_token_id=None,
        **cache,
    )
    with torch.no_grad():
        actual = model(ids[:, -1:], output_hidden_states=True, **cache).logits
    assert_close(actual, tiny.logits(stock, ids)[:, -1:])


@pytest.mark.full
@pytest.mark.parametrize("case", CASES)
def test_the_engine_with_a_layer_as_modules(case, tmp_path, native_runs):
    model, stock = pair(case, tmp_path)
    watch(model.model.layers[1])
    scheduler = Scheduler(model, chunk_size=16)
    native_runs.clear()
    answers = [start(scheduler, prompt(length, length)) for length in (37, 22)]
    finish(scheduler)
    assert_as_stock(stock, *answers)
    assert native_runs


@pytest.mark.full
@pytest.mark.parametrize("hooked", [0, 1])
def test_layers_that_share_a_selection_change_tiers_together(hooked, tmp_path, native_runs):
    model, stock = pair("glm_moe_dsa", tmp_path)
    native_runs.clear()
    watch(model.model.layers[hooked].mlp)
    tiny.assert_same_logits(model, stock)
    assert native_runs == [[2]]


@pytest.mark.full
def test_the_plan_names_the_layer_that_keeps_a_shared_selection_to_the_modules(tmp_path):
    stock = tiny.saved("glm_moe_dsa", tmp_path, is_sparse=True)
    model = stock.empty()
    model.model.layers[1].mlp.forward = model.model.layers[1].mlp.forward
    assert plan_model(model, None, tmp_path, Options()).tiers.obstacles == (
        "shares its indexer's selection with layer 1, which is not native",
        "mlp has a forward of its own",
        None,
        None,
    )


@pytest.mark.full
@pytest.mark.parametrize("case", WITH_STREAMS)
def test_the_decoders_end_and_rope_may_run_as_modules(case, tmp_path, native_runs):
    model, stock = pair(case, tmp_path)
    for name, module in model.model.named_children():
        if name != "layers":
            native_runs.clear()
            with watch(module):
                assert_close(in_pieces(model, tiny.ids(), [20, 1, 3]), tiny.logits(stock))
            assert native_runs == [list(range(len(model.model.layers)))] * 3


@pytest.mark.full(but=["qwen4_exp_text"])
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_a_long_prompt_holds_the_hidden_states_of_one_chunk_at_a_time(case, tmp_path, monkeypatch):
    model, stock = pair(case, tmp_path)
    ids, mask = tiny.ids(70, batch=2), torch.ones(2, 70, dtype=torch.long)
    mask[1, :19] = 0
    whole = model(ids, attention_mask=mask).logits
    assert_close(whole[1, 19:], tiny.logits(stock, ids[1:, 19:])[0])

    monkeypatch.setattr(cpu_program, "CHUNK_TOKENS", 16)
    model.model.forward.native.executors.clear()
    lengths, run = [], CpuProgram.run
    monkeypatch.setattr(
        CpuProgram, "run", lambda self, batch, x, *rest: lengths.append(x.shape[1]) or run(self, batch, x, *rest)
    )
    for kept in (0, 1, 20):
        chunked = model(ids, attention_mask=mask, logits_to_keep=kept, return_dict=False)[0]
        assert chunked.shape[1] == (kept or 70)
        torch.testing.assert_close(chunked[:, -51:], whole[:, -(kept or 51) :], atol=0, rtol=0)
    assert lengths == [6, 16, 16, 16, 16] * 3
    uncached = model.model(ids, attention_mask=mask, use_cache=False)
    assert list(uncached) == ["last_hidden_state"] and lengths[-1] == 16
    [logits] = model(ids, attention_mask=mask, use_cache=False, return_dict=False)
    torch.testing.assert_close(logits[:, -51:], whole[:, -51:], atol=0, rtol=0)
    with watch(model.model.embed_tokens):  # which may count on seeing the whole prompt
        model(ids)
    assert lengths[-1] == 70


def record_passes(model, monkeypatch):
    """The lengths of those through the modules. A hook would keep the prompt whole."""
    lengths, kind = [], type(model.model.layers[0])
    forward = kind.forward

    def recording(layer, hidden, *args, **kwargs):
        lengths.extend([hidden.shape[1]] if layer is model.model.layers[0] else [])
        return forward(layer, hidden, *args, **kwargs)

    monkeypatch.setattr(kind, "forward", recording)
    return lengths


def generated(model, **inputs):
    settings = {"max_new_tokens": 2, "eos_token_id": None, "do_sample": False, "output_logits": True}
    return model.generate(**inputs, **settings, return_dict_in_generate=True)


@pytest.mark.full(but=["deepseek_v4"])
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_generate_gives_the_modules_a_long_prompt_in_chunks(case, tmp_path, monkeypatch):
    model, stock = pair(case, tmp_path, fuse=False)
    monkeypatch.setattr(cpu_program, "CHUNK_TOKENS", 16)
    lengths, ids = record_passes(model, monkeypatch), tiny.ids(49, batch=2)

    def check(expected_lengths, cached=0, **inputs):
        outputs = []
        for each in (stock, model):
            cache = {CACHE_KEYWORD: each(ids[:, :cached], use_cache=True)[CACHE_KEYWORD]} if cached else {}
            lengths.clear()
            outputs.append(generated(each, **inputs, **cache))
        assert lengths[:-1] == expected_lengths
        assert torch.equal(outputs[1].sequences, outputs[0].sequences)
        assert_close(outputs[1].logits, outputs[0].logits)
        return outputs[1]

    full, padded, with_gap = torch.ones(3, 2, 49, dtype=torch.long)
    padded[1, :19], with_gap[1, 10:15] = 0, 0
    for mask in (full, padded, with_gap):
        is_whole = case == "minimax_m3_vl_text" and not HAS_COMPRESSED_CACHE and mask is not full
        check([49] if is_whole else [12, 12, 12, 13], input_ids=ids, attention_mask=mask)
    check([14, 15], cached=20, input_ids=ids, attention_mask=full)
    check([14, 15], cached=20, input_ids=ids[:, 20:], attention_mask=full)
    if case != "deepseek_v4":  # which routes by id
        check([12, 12, 12, 13], inputs_embeds=stock.model.embed_tokens(ids), attention_mask=full)
    check([30, 19], input_ids=ids, attention_mask=full, prefill_chunk_size=30)
    check([49], input_ids=ids, attention_mask=full, use_cache=False)
    assert check([49], input_ids=ids, attention_mask=full, output_hidden_states=True).hidden_states[0][0].shape[1] == 49
    with watch(model.model.layers[1]):
        check([49], input_ids=ids, attention_mask=full)


@pytest.mark.full
@pytest.mark.parametrize("case", CASES)
def test_chunks_among_native_layers_shrink_as_the_prompt_grows(case, tmp_path, monkeypatch):
    model, stock = pair(case, tmp_path)
    model.model.layers[0].train()
    monkeypatch.setattr(prefill, "_LEAST_SCORE_BYTES", 1 << 19)
    lengths, longest = record_passes(model, monkeypatch), []
    for length in (20, 200):
        lengths.clear()
        inputs = {"input_ids": tiny.ids(length), "attention_mask": torch.ones(1, length, dtype=torch.long)}
        assert_close(generated(model, **inputs).logits, generated(stock, **inputs).logits)
        longest.append(max(lengths))
    assert longest[0] == 20 and longest[1] <= 50


@pytest.mark.full
@torch.no_grad()
def test_chunks_change_no_bit_where_mla_expands(tmp_path, monkeypatch):
    """It does so in a long prefill, for the tokens that fit the indexer's budget."""
    model, _ = pair("deepseek_v32", tmp_path)
    whole = model(ids := tiny.ids(205)).logits
    monkeypatch.setattr(cpu_program, "CHUNK_TOKENS", 200)
    model.model.forward.native.executors.clear()
    torch.testing.assert_close(model(ids).logits, whole, atol=0, rtol=0)


@pytest.mark.full
@pytest.mark.parametrize(
    "rule",
    ["", "- {match: {name: layers}, replace: {class: default}}"],
    ids=["unmatched", "left stock"],
)
def test_the_ngram_table_stays_on_disk_under_rules_that_do_not_replace_it(rule, tmp_path):
    (rules := tmp_path / "rules.yaml").write_text(
        "- {match: {name: experts$}, replace: {class: ktransformers.operators.experts.KTransformersExperts}}\n" + rule
    )
    model, stock = pair("qwen4_exp_text", tmp_path, rules=rules)
    assert isinstance(model.model.layers[1].ple.ple_embedding.ngram_embedding.weight, DiskWeight)
    tiny.assert_same_logits(model, stock)


@pytest.mark.full
@pytest.mark.parametrize("case", CASES)
def test_a_native_prompt_builds_no_mask(case, tmp_path, monkeypatch):
    model, stock = pair(case, tmp_path)
    expected, stock_code = tiny.logits(stock), type(model.model).forward
    while hasattr(stock_code, "__wrapped__"):
        stock_code = stock_code.__wrapped__
    for name in [name for name in stock_code.__globals__ if name.startswith("create_") and name.endswith("_mask")]:
        monkeypatch.setitem(stock_code.__globals__, name, None)
    assert_close(tiny.logits(model), expected)


@pytest.mark.full
@torch.no_grad()
def test_qwens_ngrams_read_the_ids_that_stock_gives_them(tmp_path, native_runs):
    model, stock = pair("qwen4_exp_text", tmp_path)
    ids, others = tiny.ids(), tiny.ids().flip(1)
    embeddings = stock.model.embed_tokens(ids)
    for inputs in (
        {"inputs_embeds": embeddings},
        {"inputs_embeds": 0.9 * embeddings, "ple_input_ids": others},
        {"input_ids": ids, "ple_input_ids": others},
    ):
        native_runs.clear()
        assert_close(model(**inputs).logits, stock(**inputs).logits)
        assert native_runs


@pytest.mark.full
@torch.no_grad()
def test_hash_routing_without_ids_fails_as_it_does_in_stock(tmp_path):
    model, stock = pair("deepseek_v4", tmp_path)
    embeddings = stock.model.embed_tokens(tiny.ids())
    with pytest.raises(Exception) as expected:
        stock(inputs_embeds=embeddings)
    with pytest.raises(expected.type):
        model(inputs_embeds=embeddings)


@pytest.mark.full
def test_the_self_check_sees_a_wrong_mix_of_the_streams(tmp_path, monkeypatch):
    """Streams start as copies of one embedding, and any mix of those would give the same."""

    def without_mix(self, update, *others):
        self.build.add(*others, to=update)
        self.build.program.update_streams(self.build.program.hidden.heads(update.width), update, self.weights, None)

    monkeypatch.setattr(streams.Residual, "add", without_mix)
    with pytest.warns(KTransformersWarning, match="will run as modules"):
        tiny.assert_same_logits(*pair("deepseek_v4", tmp_path))


@pytest.mark.full
@pytest.mark.parametrize("case", CASES)
def test_drafts_that_are_taken_back_leave_no_trace(case, tmp_path, monkeypatch):
    """They end at each place in an entry, and V4's cross its first entry of 128 tokens."""
    model, stock = pair(case, tmp_path)
    text = mtp.greedy_text(stock, prompt(112), 30)

    def plan(self, most, most_in_all=64):
        for state, longest in most.items():
            right = text[len(state.tokens) :][: len(state.tokens) % 3]
            state.draft, state.uses_proposer = [*right, 5, 6, 7][: min(longest, most_in_all)], False
        return {state: len(state.draft) for state in most if state.draft}

    monkeypatch.setattr(Speculator, "plan", plan)
    assert mtp.greedy_text(model, text[:112], 30) == text
    answer = start(scheduler := Scheduler(model), text[:112], 30)
    finish(scheduler)
    assert_as_stock(stock, answer)
    assert 0 < answer.result.draft_counts.accepted < answer.result.draft_counts.drafted
