"""The MTP heads that have an indexer or residual streams, against transformers and llama.cpp."""

import pytest
import torch
from transformers import modeling_layers

from ktransformers.compat import CACHE_KEYWORD
from ktransformers.engine.scheduler import Scheduler
from ktransformers.runtime import cpu_program
from ktransformers.speculation.mtp import MtpProposer
from tests.optimize.test_mtp_plan import assert_left_out
from tests.speculation.test_mtp import CHAIN, TOKENS, assert_close, assert_drafts_as_reference
from tests.support import family_cases, llama_cpp, mtp, tiny
from tests.support.engine import ask, finish, prompt, start
from tests.support.family_cases import deepseek_v4
from tests.support.quantizers import BlockFp8
from tests.support.sparse_mtp import CASES, Published


@pytest.mark.full(but=["deepseek_v4", "glm5_next_text"])
@pytest.mark.parametrize("case", CASES)
def test_chained_drafts(case, tmp_path):
    published = Published(case)
    assert_drafts_as_reference(model := mtp.load(published.save(tmp_path)), published)
    if not published.is_v4:  # whose head has only a window
        ours = mtp.draft_logits(model, TOKENS, published.hidden_states(TOKENS[:-1]), 1)
        published.carrier = tiny.with_shuffled_indexers(published.carrier)
        assert tiny.relative_error(ours, published.draft_logits(TOKENS, 1)) > 0.01


@pytest.mark.full(but=["qwen4_exp_text"])
@pytest.mark.parametrize("case", CASES)
def test_under_generate_the_head_gets_the_models_true_states(case, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_program, "CHUNK_TOKENS", 16)
    published = Published(case)
    model, text = mtp.load(published.save(tmp_path)), mtp.greedy_text(published.stock, TOKENS[:55], 20)
    rehearsal = mtp.Rehearsal(model, [text], monkeypatch)
    assert mtp.greedy_text(model, TOKENS[:55], 20) == text
    assert rehearsal.accepted > 8 and rehearsal.errors(published).max() < 1e-4


@pytest.mark.full
def test_the_head_takes_a_long_prompts_streams_a_chunk_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_program, "CHUNK_TOKENS", 16)
    model, rows, propose = mtp.load(Published("deepseek_v4").save(tmp_path)), [], MtpProposer.propose
    monkeypatch.setattr(
        MtpProposer, "propose", lambda self, each: rows.append(len(each[0].tokens)) or propose(self, each)
    )
    mtp.greedy_text(model, TOKENS, 3)
    assert rows[:5] == [6, 16, 16, 16, 16]


@pytest.mark.full
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("is_one_call", [True, False])
def test_in_the_engine_with_chunks_and_other_sequences(case, is_one_call, tmp_path, monkeypatch):
    published, prompts = Published(case), [prompt(length, length) for length in (120, 58, 1)]
    model, texts = mtp.load(published.save(tmp_path)), [mtp.greedy_text(published.stock, each, 14) for each in prompts]
    if not is_one_call:
        model.lm_head.register_forward_hook(lambda *arguments: None)
    rehearsal, scheduler = mtp.Rehearsal(model, texts, monkeypatch), Scheduler(model, chunk_size=48)
    answers = [start(scheduler, each, 14) for each in prompts]
    finish(scheduler)
    assert [answer.prompt + answer.ids for answer in answers] == texts
    assert rehearsal.accepted > 12 and rehearsal.errors(published).max() < 1e-4


@pytest.mark.full
@pytest.mark.parametrize("case", ["deepseek_v4", "qwen4_exp_text"])
def test_after_a_prefix_cache_hit_the_head_drafts_nearly_as_it_would_have(case, tmp_path, monkeypatch):
    """It lacks one hidden state, and its indexer's unfinished entry."""
    published = Published(case)
    model, first = mtp.load(published.save(tmp_path)), mtp.greedy_text(published.stock, prompt(120, 1), 20)
    second = mtp.greedy_text(published.stock, first + prompt(9, 2), 16)
    rehearsal, scheduler = mtp.Rehearsal(model, [second], monkeypatch), Scheduler(model)
    ask(scheduler, first[:120], 20)
    rehearsal.first_logits.clear()
    answer = ask(scheduler, second[:-16], 16)
    assert answer.ids == second[-16:] and answer.result.cached_tokens >= 120
    assert rehearsal.errors(published).median() < 1e-4


@pytest.mark.full
@pytest.mark.skipif(not hasattr(modeling_layers, "MtpLayerHC"), reason="needs a later transformers")
@torch.no_grad()
def test_qwen4s_head_and_a_reference_that_is_wired_as_transformers_layer_is(tmp_path):
    published = Published("qwen4_exp_text", "qwen4_moe_text")
    assert_drafts_as_reference(mtp.load(published.save(tmp_path)), published)
    decoder, hidden, calls = published.carrier.model, published.hidden_states(TOKENS[:-1]), []
    with decoder.layers[0].register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True):
        expected = published.run_head(TOKENS, hidden)[1]
    kinds = type(decoder.layers[0]), type(published.parts.enorm), type(decoder.hyper_connection_mixer)
    layer = modeling_layers.MtpLayerHC(decoder.config, *kinds, 0)
    layer.mtp_block, layer.hyper_connection_mixer = decoder.layers[0], decoder.hyper_connection_mixer
    layer.load_state_dict(published.parts.state_dict(), strict=False)
    tables, mask = calls[0]["position_embeddings"], calls[0]["attention_mask"]
    states = layer(published.embedding[TOKENS[1:]][None], hidden[None], tables, mask, None, **{CACHE_KEYWORD: None})
    assert_close(states[0] @ published.output.T, expected)


@pytest.mark.full
@pytest.mark.parametrize("case", ["deepseek_v4", "glm_moe_dsa", "qwen4_exp_text"])
def test_heads_in_fp8(case, tmp_path):
    """The kernels round activations to 8 bits, which may decide a near-tie. So this takes a median."""
    published = Published(case)
    published.quantize(BlockFp8((32, 32)), r"(\.[qkvoeh]_proj|_[ab]_proj|\.fc_\w+|\.w(q_.|o_.|kv|\d))\.weight$")
    if published.is_v4:
        published.head = {name.replace("weight_scale_inv", "scale"): each for name, each in published.head.items()}
    assert sum(each.dtype == torch.float8_e4m3fn for each in published.head.values()) > 3
    model, errors = mtp.load(published.save(tmp_path)), []
    for tokens in (TOKENS[:length] for length in range(3, 10)):
        actual = mtp.draft_logits(model, tokens, published.hidden_states(tokens[:-1]), 1)
        errors.append(tiny.relative_errors(actual, published.draft_logits(tokens, 1)))
    assert torch.cat(errors).median() < 0.05


@pytest.mark.full
def test_the_head_in_a_multimodal_checkpoint(tmp_path):
    published = Published("glm5_next_text")
    assert_drafts_as_reference(mtp.load(published.save_as_published(tmp_path)), published)


@pytest.mark.full
def test_dspark_is_named_and_left_out(tmp_path):
    published = Published("deepseek_v4")
    published.head["mtp.0.main_proj.weight"] = published.head.pop("mtp.0.h_proj.weight")
    assert_left_out(published.save(tmp_path), "DSpark")


@pytest.mark.full
def test_the_error_names_the_makers_tensor(tmp_path):
    published = Published("deepseek_v4")
    del published.head["mtp.0.hc_head_base"]
    assert_left_out(published.save(tmp_path), "lacks the tensor mtp.0.hc_head_base")


@pytest.fixture(scope="module")
def converted(request, tmp_path_factory):
    """For each case that will run: a folder with the model and the head apart, and a GGUF with both if one can be."""
    root, jobs, found = tmp_path_factory.mktemp("converted"), [], {}
    tests = [
        item for item in request.session.items if item.module is request.module and "converted" in item.fixturenames
    ]
    for case in {item.callspec.params["case"] for item in tests}:
        published = Published(case)
        published.config |= family_cases.joined("MAKERS_KEYS").get(case, {})
        if published.is_v4:
            deepseek_v4.to_mxfp4(published.tensors)
            deepseek_v4.to_mxfp4(published.head)
        folder, whole, apart = published.save_as_published(root / case), root / f"{case}.gguf", root / f"{case}-apart"
        apart.mkdir()
        jobs += [(folder, apart / "m-F32.gguf", ["model"]), (folder, apart / "mtp-m-F32.gguf", ["head"])]
        jobs += [] if published.is_v4 else [(folder, whole, ["model", "head"])]
        found[case] = published, whole, apart
    llama_cpp.convert_parts(jobs)
    return found


@pytest.mark.full
@llama_cpp.needs_source
@pytest.mark.parametrize("case", ["deepseek_v32", "glm_moe_dsa", "glm5_next_text", "qwen4_exp_text"])
def test_the_converters_files_against_transformers_and_llama_cpp(case, converted):
    published, whole, apart = converted[case]
    assert_drafts_as_reference(mtp.load(apart), published)
    assert_drafts_as_reference(model := mtp.load(whole), published)
    # In the heads of these two, llama.cpp attends to all tokens. That is the same only within the indexer's budget.
    tokens = TOKENS[: published.stock.config.index_topk - CHAIN] if case in ("deepseek_v32", "glm_moe_dsa") else TOKENS
    ours = mtp.draft_logits(model, tokens, published.hidden_states(tokens[:-1]), CHAIN)
    rope = getattr(published.stock.config, "rope_parameters", None) or {}
    betas = {f"yarn_{name}": rope[name] for name in ("beta_fast", "beta_slow") if name in rope}
    assert_close(ours, llama_cpp.draft_logits(whole, tokens, CHAIN, **betas))


@pytest.mark.full
@llama_cpp.needs_source
@pytest.mark.parametrize("case", ["deepseek_v4"])
def test_the_converters_head_of_deepseek_v4(case, converted):
    """Its experts are MXFP4, for which both our kernels and llama.cpp's round the inputs. So this takes medians."""
    published, _, apart = converted[case]
    model, ours, theirs, expected = mtp.load(apart), [], [], []
    for tokens in (TOKENS[:length] for length in range(20, 25)):
        hidden = published.hidden_states(tokens[:-1])
        ours.append(mtp.draft_logits(model, tokens, hidden, 2))
        theirs.append(llama_cpp.draft_logits(apart / "mtp-m-F32.gguf", tokens, 2, hidden))
        expected.append(published.draft_logits(tokens, 2))
    for logits in (ours, theirs):
        assert tiny.relative_errors(torch.stack(logits), torch.stack(expected)).median(0).values.max() < 0.02
