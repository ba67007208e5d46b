"""Which proposers a model gets, and which draft models are refused before any weight is read."""

import json
import shutil

import pytest
import torch
from gguf import TokenType

from ktransformers import KTransformersError, load, optimize_and_load_gguf
from ktransformers.cli.main import main
from ktransformers.optimize.optimize import plan_model, plan_pretrained
from ktransformers.optimize.options import Options
from tests.support import gguf_writer, tiny

TOKENS = tiny.tokenizer().convert_ids_to_tokens(range(tiny.VOCABULARY))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return tiny.saved("llama", tmp_path_factory.mktemp("small"), with_tokenizer=True, num_hidden_layers=1)


def planned(source, **options):
    return plan_pretrained(source, None, None, Options(**options))[1]


def printed_plan(capsys, *arguments):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["plan", *map(str, arguments)])
    return capsys.readouterr().out


def gguf_with(path, tokens, control=range(3), padding=0):
    """It pads as llama.cpp's converter does."""
    model = tiny.stock(tiny.config("llama", num_hidden_layers=1, vocab_size=len(tokens) + padding))
    padded = [*tokens, *(f"[PAD{len(tokens) + index}]" for index in range(padding))]
    keys = gguf_writer.byte_level_keys(padded, ["a b"], control, "qwen2")
    keys["tokenizer.ggml.token_type"][len(tokens) :] = [int(TokenType.UNUSED)] * padding
    gguf_writer.contents(model, keys).write(path)
    return path


@pytest.mark.parametrize(
    ("options", "ngram", "why_off"),
    [
        ({}, True, ""),
        ({"speculation": "ngram"}, True, ""),
        ({"speculation": "off"}, False, ""),
        ({"fuse": False}, False, "layer 0 is not native (fuse is off)"),
    ],
)
def test_what_a_loaded_model_carries(small, options, ngram, why_off):
    speculation = load(small.folder, **options)[0].speculation
    assert (speculation.ngram, speculation.proposer, speculation.why_off) == (ngram, None, why_off)


def test_auto_does_not_speculate_where_that_would_change_the_answer(small, tmp_path, monkeypatch):
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 300.0}
    plan = planned(tiny.saved("llama", tmp_path, num_hidden_layers=1, rope_parameters=dynamic).folder)
    assert (plan.ngram, "RoPE changes" in plan.speculation_note) == (False, True)
    monkeypatch.setattr("ktransformers.kernels.cpu.native.has_bf16_products", lambda isa: True)
    assert not planned(small.folder, bf16_products=True).ngram
    assert planned(small.folder, bf16_products=True, speculation="ngram").ngram


def test_what_is_asked_for_by_name_is_refused_where_auto_gives_way(small, no_reads):
    for options in ({"speculation": "ngram"}, {"draft_model": small.folder}):
        with pytest.raises(KTransformersError, match=r"layer 0 is not native \(fuse is off\)"):
            load(small.folder, fuse=False, **options)


def test_plan_names_the_proposers_and_counts_both_models(moe, small, capsys, no_reads):
    def memory(*arguments):
        return json.loads(printed_plan(capsys, *arguments, "--json", "--max-context", 512))["memory"]["cpu"]

    model, draft, both = memory(moe.folder), memory(small.folder), memory(moe.folder, "--draft-model", small.folder)
    assert [both[part] for part in ("weights", "cache")] == [model[part] + draft[part] for part in ("weights", "cache")]
    line = f"Speculation: n-grams and the draft model {small.folder}"
    assert line in printed_plan(capsys, moe.folder, "--draft-model", small.folder)
    assert "Speculation: off, because layer 0 is not native" in printed_plan(capsys, moe.folder, "--no-fuse")


def test_two_models_that_each_fit_are_refused_together(moe, small, monkeypatch, no_reads):
    alone = planned(moe.folder).bytes_by_device()[torch.device("cpu")]
    monkeypatch.setattr("ktransformers.machine.available_memory", lambda: alone + 1000)
    with pytest.raises(KTransformersError, match=r"needs .* of memory on cpu.* The draft model's part is"):
        load(moe.folder, draft_model=small.folder)


def test_it_shares_the_threads_and_quantize_but_not_the_rules(moe, small):
    options = Options(threads=1, device="cpu", quantize="q8_0", expert_weights=moe.folder, draft_model=small.folder)
    draft = plan_pretrained(moe.folder, None, "Qwen3-MoE", options)[1].draft.plan
    assert (draft.checkpoint.cpu.threads, draft.checkpoint.quantize.name) == (1, "Q8_0")
    assert (draft.rule_file.path.name, draft.checkpoint.stored_experts) == ("default.yaml", None)


@pytest.mark.parametrize(
    "vocabulary",
    [
        {"tokens": TOKENS},
        {"tokens": TOKENS, "padding": 20},
        {"tokens": ["<pad>", "<user>", *TOKENS[2:], "<think>"], "control": [0, 1, 2, len(TOKENS)]},
    ],
    ids=["same", "padded", "other special tokens"],
)
def test_a_gguf_and_a_folder_of_one_tokenizer_go_together(small, tmp_path, no_reads, vocabulary):
    gguf = gguf_with(tmp_path / "model.gguf", **vocabulary)
    assert planned(small.folder, draft_model=gguf).draft
    assert planned(gguf, draft_model=small.folder).draft


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [
        ([*TOKENS[:3], TOKENS[4], TOKENS[3], *TOKENS[5:]], """2 of the ids. Id 3 is '"' there, and '!' in the model"""),
        (TOKENS[:-10], "10 of the ids. Id 290 is unused there, and '<290>' in the model"),
        ([*TOKENS, "more"], "1 of the ids. Id 300 is 'more' there, and unused in the model"),
    ],
    ids=["same size", "shorter", "longer"],
)
def test_another_vocabulary_is_refused(small, tmp_path, no_reads, tokens, cause):
    with pytest.raises(KTransformersError, match="cannot be the draft model: it has another vocabulary") as error:
        load(small.folder, draft_model=gguf_with(tmp_path / "draft.gguf", tokens))
    assert cause in str(error.value)


def test_two_folders_are_compared_by_their_tokens(small, tmp_path, no_reads):
    file = shutil.copytree(small.folder, tmp_path / "draft") / "tokenizer.json"
    file.write_text(file.read_text().replace('"<299>"', '"other"'))
    with pytest.raises(KTransformersError, match="Id 299 is 'other' there"):
        optimize_and_load_gguf(small.empty(), draft_model=file.parent)


def test_a_model_without_a_tokenizer_is_compared_by_size(small, no_reads):
    def plan(vocab_size):
        model = tiny.stock(tiny.config("llama", num_hidden_layers=1, vocab_size=vocab_size))
        return plan_model(model, None, None, Options(draft_model=small.folder))

    assert plan(tiny.VOCABULARY).draft
    with pytest.raises(KTransformersError, match="300 ids and the model's has 320, and the model's name_or_path has"):
        plan(320)


@pytest.mark.parametrize(
    ("model_type", "cause"), [("qwen3_next", "it has recurrent layers"), ("gemma2", "no native layers for Gemma2Model")]
)
def test_a_draft_model_that_cannot_roll_back_is_refused(moe, tmp_path, no_reads, model_type, cause):
    with pytest.raises(KTransformersError, match=f"cannot be the draft model: .*{cause}"):
        load(moe.folder, draft_model=tiny.saved(model_type, tmp_path, with_tokenizer=True).folder)


@pytest.mark.parametrize(("source", "cause"), [("./missing", "no such file"), (5, "expected a path"), ("", "expected")])
def test_an_error_in_its_source_says_whose_it_is(small, no_reads, source, cause):
    with pytest.raises(KTransformersError, match=f"^draft_model: .*{cause}"):
        load(small.folder, draft_model=source)


@pytest.mark.full
@pytest.mark.filterwarnings("always")
@pytest.mark.parametrize(
    ("flags", "lowered"),
    [("NEXTN", "speculation='auto'"), ("STANDALONE --speculative-draft-model-path {}", "draft_model=None")],
)
def test_an_sglang_line_goes_on_without_the_proposer_that_it_names(small, tmp_path, capsys, no_reads, flags, lowered):
    theirs = f"--speculative-algorithm {flags}".format(gguf_with(tmp_path / "draft.gguf", TOKENS[:-10])).split()
    with pytest.raises(SystemExit, match=r"^1$"):  # the context is refused after planning
        main(["serve", str(small.folder), "--port=0", "--max-context=9999999", *theirs])
    err = capsys.readouterr().err
    assert (f"Going on with {lowered}" in err, "max_context is 9,999,999" in err) == (True, True)
