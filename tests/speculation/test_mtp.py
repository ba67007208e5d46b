"""The MTP head's logits against transformers' and llama.cpp's. A wrong input would only lower acceptance."""

import copy
import json
from dataclasses import replace

import pytest
import torch
from transformers.modeling_layers import MtpModel

from ktransformers.engine.scheduler import Scheduler
from ktransformers.speculation.proposer_cache import draft_vocab_size
from tests.support import llama_cpp, mtp, tiny
from tests.support.engine import ask, finish, prompt, start
from tests.support.quantizers import BlockFp8, CompressedTensors, Gptq, Nvfp4

TOKENS = prompt(70, seed=1)  # past a block, and without the padding token
CHAIN = 4


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def assert_drafts_as_reference(model, published):
    actual = mtp.draft_logits(model, TOKENS, published.hidden_states(TOKENS[:-1]), CHAIN)
    assert_close(actual, published.draft_logits(TOKENS, CHAIN))


@pytest.mark.full(but=["deepseek_v3", "qwen3_5_moe_text"])
@pytest.mark.parametrize("case", mtp.CASES)
def test_chained_drafts_are_those_of_transformers_layer(case, tmp_path):
    published = mtp.Published(case)
    model = mtp.load(published.save(tmp_path))
    assert_drafts_as_reference(model, published)
    tiny.assert_same_logits(model, published.stock)


@pytest.mark.full
@pytest.mark.parametrize("case", ["deepseek_v3", "glm4_moe"])
def test_the_reference_is_wired_as_use_mtp_wires_it(case, tmp_path, monkeypatch):
    """transformers finds the head under those names, and gives it the same states and tokens."""
    published = mtp.Published(case)
    stock = type(published.stock).from_pretrained(published.save(tmp_path), dtype=torch.float32)
    stock._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3.*"]  # it has the real model's number there
    drafts, forward = [], MtpModel.forward

    def recording(*args, **kwargs):
        drafts.append((result := forward(*args, **kwargs))[1][0])
        return result

    monkeypatch.setattr(MtpModel, "forward", recording)
    output = stock.generate(torch.tensor([TOKENS]), use_mtp=True, max_new_tokens=4, do_sample=False)
    assert_close(drafts[0], published.draft_logits(output[0, : len(TOKENS) + 1].tolist(), 1))


@pytest.mark.full
def test_stacked_experts_in_a_multimodal_checkpoint(tmp_path):
    published = mtp.Published("qwen3_5_moe_text", stacked=True)
    config = json.loads((published.save(tmp_path) / "config.json").read_text())
    whole = {"model_type": "qwen3_5_moe", "text_config": config, "vision_config": {}, "tie_word_embeddings": False}
    (tmp_path / "config.json").write_text(json.dumps(whole))
    assert "mtp.layers.0.mlp.experts.gate_up_proj" in published.head
    assert_drafts_as_reference(mtp.load(tmp_path), published)


@pytest.mark.full
def test_a_head_with_its_own_embedding_and_output_matrix(tmp_path):
    published = mtp.Published("deepseek_v3", with_own_ends=True)
    assert_drafts_as_reference(mtp.load(published.save(tmp_path)), published)


@pytest.mark.full
def test_a_head_in_a_file_that_no_index_lists(tmp_path):
    published = mtp.Published("glm4_moe")
    assert_drafts_as_reference(mtp.load(published.save(tmp_path, "mtp.safetensors")), published)


@pytest.mark.full
@pytest.mark.parametrize(
    ("case", "writer"),
    [
        ("deepseek_v3", BlockFp8((32, 32))),
        ("qwen3_5_moe_text", BlockFp8((32, 32))),
        ("qwen3_next", Gptq()),
        ("qwen3_5_text", Gptq(method="awq")),
        ("glm4_moe", CompressedTensors(num_bits=4, strategy="group", group_size=32)),
        ("glm4_moe", Nvfp4()),
    ],
)
def test_quantized_heads(case, writer, tmp_path):
    """The kernels round activations to 8 bits, which may decide a routing near-tie. So this takes a median."""
    published = mtp.Published(case)
    published.quantize(writer)
    model, errors = mtp.load(published.save(tmp_path)), []
    for length in range(20, 27):
        actual = mtp.draft_logits(model, TOKENS[:length], published.hidden_states(TOKENS[: length - 1]), 1)
        errors.append(tiny.relative_errors(actual, published.draft_logits(TOKENS[:length], 1)))
    assert torch.cat(errors).median() < 0.05


@pytest.mark.full(but=["qwen3_next"])
@pytest.mark.parametrize("case", ["qwen3_next", "deepseek_v3"])
def test_a_batch_of_prompts_chains_and_redone_rows(case, tmp_path):
    published = mtp.Published(case)
    model = mtp.load(published.save(tmp_path))
    proposer, passes, first = model.speculation.proposer, mtp.record_passes(model), mtp.empty_cache(model, 4 * 128)
    caches = [copy.copy(first) for _ in range(4)]
    for number, cache in enumerate(caches):  # two blocks each, of one pool
        cache.block_tables = {group: copy.copy(table) for group, table in first.block_tables.items()}
        cache.full_table.blocks = first.full_table.blocks[2 * number :][:2]
    texts = [prompt(90, seed) for seed in range(4)]

    def propose(*steps):
        passes.clear()
        tokens = [text[:stop] for text, (_, stop, _) in zip(texts, steps, strict=True)]
        requests = [
            mtp.request(cache, own, published.hidden_states(own[:-1]), start, count)
            for cache, own, (start, _, count) in zip(caches, tokens, steps, strict=True)
        ]
        for request, own, draft in zip(requests, tokens, proposer.propose(requests), strict=True):
            logits = [each for rows, each in passes if rows.cache is request.cache]
            assert len(draft) == len(logits) == request.count
            if request.count:
                assert_close(torch.stack(logits), published.draft_logits(own, request.count))

    propose((0, 2, 3), (0, 62, 4), (0, 30, 0), (0, 9, 1))
    propose((2, 4, 1), (62, 63, 2), (30, 31, 3), (9, 80, 0))  # over the rows that the drafts have left
    propose((4, 12, 2), (63, 72, 1), (31, 32, 0), (80, 81, 2))


@pytest.mark.full
def test_a_draft_ends_where_the_head_is_unsure(tmp_path):
    published = mtp.Published("glm4_moe")
    model, tokens = mtp.load(published.save(tmp_path)), TOKENS[:20]
    proposer, (chances, best) = model.speculation.proposer, published.draft_logits(tokens, 6).softmax(-1).max(-1)
    request = mtp.request(mtp.empty_cache(model), tokens, published.hidden_states(tokens[:-1]), 0, 6)
    lengths = set()
    for proposer.min_probability in [0, *(0.99 * chances).tolist(), 1]:
        lengths.add(length := max(int((chances >= proposer.min_probability).cumprod(0).sum()), 1))
        assert proposer.propose([request]) == [best[:length].tolist()]
    assert len(lengths) > 2


@pytest.mark.full
def test_a_draft_is_the_best_of_the_ids_that_the_sequence_uses(tmp_path):
    published = mtp.Published("glm4_moe")
    model, tokens = mtp.load(published.save(tmp_path)), TOKENS[:20]
    logits = published.draft_logits(tokens, 1)[0]
    request = mtp.request(mtp.empty_cache(model), tokens, published.hidden_states(tokens[:-1]), 0, 1)
    for size in (1, 17, best := int(logits.argmax()), best + 1, 10**6):
        assert model.speculation.proposer.propose([replace(request, vocab_size=size)]) == [[logits[:size].argmax()]]


def test_those_ids_cover_all_but_four_of_the_last_256_tokens():
    assert draft_vocab_size([9] * 255) > 10**6
    assert draft_vocab_size([900] * 50 + [9] * 252 + [500] * 4) == 10
    assert draft_vocab_size([9] * 251 + [500] * 5) == 501


@pytest.mark.full(but=["qwen3_5_moe_text"])
@pytest.mark.parametrize("case", ["qwen3_5_moe_text", "deepseek_v3", "glm4_moe"])
def test_under_generate_the_head_gets_the_models_true_states(case, tmp_path, monkeypatch):
    published = mtp.Published(case)
    model, text = mtp.load(published.save(tmp_path)), mtp.greedy_text(published.stock, TOKENS[:55], 20)
    rehearsal = mtp.Rehearsal(model, [text], monkeypatch)
    assert mtp.greedy_text(model, TOKENS[:55], 20) == text
    assert rehearsal.accepted > 8 and rehearsal.errors(published).max() < 1e-4


@pytest.mark.full(but=["glm4_moe"])
@pytest.mark.parametrize("case", ["qwen3_5_moe_text", "deepseek_v3", "glm4_moe"])
def test_in_the_engine_too_with_chunks_and_other_sequences(case, tmp_path, monkeypatch):
    published, prompts = mtp.Published(case), [prompt(length, length) for length in (120, 58, 1)]
    model, texts = mtp.load(published.save(tmp_path)), [mtp.greedy_text(published.stock, each, 14) for each in prompts]
    rehearsal, scheduler = mtp.Rehearsal(model, texts, monkeypatch), Scheduler(model, chunk_size=48)
    answers = [start(scheduler, each, 14) for each in prompts]
    finish(scheduler)
    assert [answer.prompt + answer.ids for answer in answers] == texts
    assert rehearsal.accepted > 12 and rehearsal.errors(published).max() < 1e-4


@pytest.mark.full
@pytest.mark.parametrize("case", ["qwen3_5_moe_text", "deepseek_v3"])
def test_a_prefix_cache_hit_brings_the_heads_rows(case, tmp_path, monkeypatch):
    """All are as in a cold prompt but the first new one, since the state before that token is not computed again."""
    published = mtp.Published(case)
    model, first = mtp.load(published.save(tmp_path)), mtp.greedy_text(published.stock, prompt(120, 1), 20)
    second = mtp.greedy_text(published.stock, first + prompt(9, 2), 8)
    rehearsal, scheduler = mtp.Rehearsal(model, [second], monkeypatch), Scheduler(model)
    ask(scheduler, first[:120], 20)
    rehearsal.first_logits.clear()
    cached = ask(scheduler, second[:-8], 8).result.cached_tokens
    assert cached >= 128 and rehearsal.first_logits
    for tokens, logits in rehearsal.first_logits:
        hidden = published.hidden_states(tokens[:-1]).index_fill(0, torch.tensor(cached - 1), 0)
        assert_close(logits, published.draft_logits(tokens, 1, hidden)[0])


@pytest.fixture(scope="module")
def converted(request, tmp_path_factory):
    """For each case that will run: one GGUF with the head, and two with the model and the head apart."""
    root, jobs, found = tmp_path_factory.mktemp("converted"), [], {}
    tests = [
        item for item in request.session.items if item.module is request.module and "converted" in item.fixturenames
    ]
    for case in {item.callspec.params["case"] for item in tests}:
        published = mtp.Published(case, with_own_ends=case == "glm4_moe")
        if case in ("deepseek_v3", "glm4_moe_lite"):  # or llama.cpp would know their routers only by the real sizes
            published.config["scoring_func"] = "sigmoid"
        if case == "glm4_moe_lite":
            published.config["first_k_dense_replace"] = 2
        if case == "deepseek_v3":  # its own converter drops the head, and this one writes the same layout
            published.config["architectures"] = ["Glm4MoeLiteForCausalLM"]
        folder, whole, apart = published.save(root / case), root / f"{case}.gguf", root / f"{case}-apart"
        apart.mkdir()
        jobs += [(folder, whole, ["model", "head"]), (folder, apart / "m-F32.gguf", ["model"])]
        jobs += [(folder, apart / "mtp-m-F32.gguf", ["head"])]
        found[case] = published, whole, apart
    llama_cpp.convert_parts(jobs)
    return found


@pytest.mark.full
@llama_cpp.needs_source
@pytest.mark.parametrize("case", mtp.CASES)
def test_the_converters_files_against_transformers_and_llama_cpp(case, converted):
    published, whole, apart = converted[case]
    assert_drafts_as_reference(mtp.load(apart), published)
    assert_drafts_as_reference(model := mtp.load(whole), published)
    ours = mtp.draft_logits(model, TOKENS, published.hidden_states(TOKENS[:-1]), CHAIN)
    rope = published.stock.config.rope_parameters  # llama.cpp takes YaRN's betas from its options, not from the file
    betas = {f"yarn_{name}": rope[name] for name in ("beta_fast", "beta_slow") if name in rope}
    assert_close(ours, llama_cpp.draft_logits(whole, TOKENS, CHAIN, **betas))
