"""What steers an answer when the request says nothing: stop tokens, sampling, the template, and the flags for them."""

import io
import json
import shutil
import warnings

import pytest
from transformers import AutoModelForCausalLM, GenerationConfig

from ktransformers import load, load_config, load_tokenizer, optimize_and_load_gguf
from ktransformers.cli.main import main
from ktransformers.engine.defaults import RequestDefaults, recommended_sampling
from ktransformers.engine.sampler import SamplingParams
from ktransformers.engine.scheduler import Scheduler
from ktransformers.errors import KTransformersWarning
from tests.optimize.test_loading import FIXTURES
from tests.support import tiny, vocabularies

MIXTRAL = FIXTURES / "mixtral.gguf"
IM_END = 378
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ name | default('assistant') }}:"
LLAMA_CPP = SamplingParams(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05)


@pytest.fixture
def chat(capsys, monkeypatch):
    """Runs the command. Returns the request that the engine got, if any, and standard error."""
    requests, prepare = [], Scheduler.prepare
    monkeypatch.setattr(Scheduler, "prepare", lambda self, request: requests.append(request) or prepare(self, request))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))

    def call(model, *flags):
        requests.clear()
        with pytest.raises(SystemExit), warnings.catch_warnings():
            warnings.simplefilter("default")
            main(["chat", str(model), "--prompt", "Hi", "--max-new-tokens", "2", *map(str, flags)])
        return next(iter(requests), None), capsys.readouterr().err

    return call


@pytest.fixture
def gguf(tmp_path):
    return tmp_path / shutil.copy(MIXTRAL, tmp_path / "tiny-Q4_K_M.gguf")


def text_of(request):
    return load_tokenizer(MIXTRAL).decode(request.prompt)


@pytest.mark.parametrize(("eos", "expected"), [("<|end|>", [5, 2]), ("<|pad|>", [5, 0, 2])])
def test_a_folders_stop_tokens_include_the_tokenizers_eos_and_the_end_of_a_turn(moe, tmp_path, chat, eos, expected):
    folder = shutil.copytree(moe.folder, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": 5}')
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token = eos
    tokenizer.save_pretrained(folder)
    assert optimize_and_load_gguf(moe.empty(), gguf_path=folder).generation_config.eos_token_id == expected
    held = optimize_and_load_gguf(AutoModelForCausalLM.from_pretrained(folder))
    assert held.generation_config.eos_token_id == expected
    assert chat(folder)[0].stop_token_ids == set(expected)

    model = moe.empty()
    model.generation_config.eos_token_id = 7
    assert optimize_and_load_gguf(model, gguf_path=folder).generation_config.eos_token_id == 7


@pytest.mark.parametrize(
    ("keys", "expected", "said"),
    [
        ({}, LLAMA_CPP, "temperature 0.8, top_k 40, top_p 0.95, min_p 0.05 (from llama.cpp's defaults)"),
        (
            {"top_k": 7},
            SamplingParams(temperature=0.8, top_k=7, top_p=0.95, min_p=0.05),
            "the GGUF's metadata and llama",
        ),
        ({"temp": 0.5}, SamplingParams(temperature=0.5, top_k=50), "temperature 0.5, top_k 50 (from the model's"),
        ({"temp": 0.0}, SamplingParams(temperature=0), "Sampling: greedy"),
    ],
)
def test_a_gguf_is_sampled_unless_it_says_otherwise(chat, tmp_path, keys, expected, said):
    metadata = {f"general.sampling.{key}": value for key, value in keys.items()}
    request, err = chat(vocabularies.rewrite(MIXTRAL, tmp_path / "m.gguf", metadata))
    assert request.sampling == expected
    assert said in err


def test_a_known_family_gets_its_makers_values_and_generate_stays_greedy(chat):
    path = FIXTURES / "qwen3_moe-00001-of-00004.gguf"
    assert chat(path)[0].sampling == SamplingParams(temperature=0.7, top_k=20, top_p=0.8)
    assert not load(path)[0].generation_config.do_sample
    assert recommended_sampling(load_config(path), "<think>").values == {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
    kimi, deepseek = (tiny.config("deepseek_v3", vocab_size=size) for size in (163840, 129280))
    assert [recommended_sampling(config, "<think>").values["temperature"] for config in (kimi, deepseek)] == [1, 0.6]


@pytest.mark.parametrize(
    ("model_type", "top_p", "top_k"),
    [
        ("deepseek_v32", 0.95, 0),
        ("deepseek_v4", 1.0, 0),
        ("glm_moe_dsa", 0.95, 0),
        ("glm5_next_text", 0.95, 0),
        ("minimax_m3_vl_text", 0.95, 0),
        ("qwen4_exp_text", 0.95, 20),
    ],
)
def test_the_published_values_of_the_sparse_families(model_type, top_p, top_k):
    values = recommended_sampling(tiny.config(model_type), "").values
    assert values == {"temperature": 1.0, "top_p": top_p, "top_k": top_k}


def test_a_gguf_may_suppress_tokens(chat, tmp_path):
    path = vocabularies.rewrite(MIXTRAL, tmp_path / "m.gguf", {"suppress_tokens": [7, -1, 10**6]})
    assert load(path)[0].generation_config.suppress_tokens == [7]
    assert chat(path)[0].sampling.logit_bias == {7: -float("inf")}


def test_what_a_generation_config_says_stands():
    assert RequestDefaults(GenerationConfig()).sampling() == LLAMA_CPP
    assert RequestDefaults(GenerationConfig(do_sample=False)).sampling() == SamplingParams(temperature=0)
    assert RequestDefaults(GenerationConfig(do_sample=True)).sampling() == SamplingParams(top_k=50)
    assert RequestDefaults(GenerationConfig(temperature=0.3)).sampling().temperature == 0.3
    assert RequestDefaults(GenerationConfig(presence_penalty=1.5)).sampling().presence_penalty == 1.5
    assert RequestDefaults(GenerationConfig(do_sample=False), top_p=0.5).sampling() == SamplingParams(top_p=0.5)
    assert RequestDefaults(GenerationConfig(), temperature=0).sampling(temperature=1.5).temperature == 1.5


def test_every_flag_reaches_the_request(chat, tmp_path):
    (tmp_path / "own.jinja").write_text(TEMPLATE, "utf-8-sig")
    flags = "--temperature 0.4 --top-p 0.5 --top_k 6 --min-p 0.1 --repetition-penalty 1.2 --force-think --system Terse."
    kwargs = "--chat-template-kwargs", '{"name": "bot"}'
    request, err = chat(MIXTRAL, *flags.split(), "--chat-template", tmp_path / "own.jinja", *kwargs)
    assert request.sampling == SamplingParams(1.2, 0.4, 6, 0.5, 0.1)
    assert (text_of(request), request.max_tokens) == ("system: Terse.\nuser: Hi\nbot:<think>\n", 2)
    assert "repetition_penalty 1.2 (from the flags)" in err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--temperature", "nan"], "temperature"),
        (["--repetition-penalty", "0"], "repetition_penalty must be a number"),
        (["--chat-template", "nowhere.jinja"], "cannot read nowhere.jinja"),
        (["--chat-template-kwargs", "{thinking: no}"], "must be a JSON object"),
        (["--chat-template-kwargs", '{"messages": 1}'], "'messages' is reserved"),
    ],
)
def test_a_bad_flag_shows_before_loading(chat, no_reads, flags, words):
    request, err = chat(MIXTRAL, *flags)
    assert request is None and words in err


def test_the_advice_for_a_model_without_a_template_works(chat, tmp_path):
    path = vocabularies.rewrite(MIXTRAL, tmp_path / "m.gguf", {"tokenizer.chat_template": None})
    assert "give a template with --chat-template FILE" in chat(path)[1]
    (tmp_path / "own.jinja").write_text(TEMPLATE)
    assert text_of(chat(path, "--chat-template", tmp_path / "own.jinja")[0]) == "user: Hi\nassistant:"


def put_beside(gguf, template=TEMPLATE, eos=376):
    (gguf.parent / "chat_template.jinja").write_text(template)
    (gguf.parent / "generation_config.json").write_text(json.dumps({"eos_token_id": eos, "repetition_penalty": 1.5}))


def applied(source):
    model, tokenizer = load(source)
    return tokenizer.chat_template != load_tokenizer(MIXTRAL).chat_template, model.generation_config.repetition_penalty


def test_files_beside_a_named_gguf_apply(gguf):
    put_beside(gguf)
    for name in ("Tiny.UD-Q8_K_XL.gguf", "tiny.i1-IQ4_XS.gguf"):
        shutil.copy(gguf, gguf.with_name(name))
    assert applied(gguf) == applied(f"{gguf.parent}:Q4_K_M") == (True, 1.5)
    model = optimize_and_load_gguf(tiny.empty(load_config(MIXTRAL)), gguf_path=gguf)
    assert model.generation_config.eos_token_id == [376, IM_END]


@pytest.mark.parametrize("doubt", ["another GGUF", "another vocabulary"])
def test_files_that_may_be_another_models_are_named_with_advice_that_works(gguf, tmp_path, doubt):
    if doubt == "another GGUF":
        put_beside(gguf)
        shutil.copy(gguf, gguf.with_name("other-Q4_K_M.gguf"))
    else:
        put_beside(gguf, "<|start_header_id|>" + TEMPLATE, eos=5)
    with pytest.warns(KTransformersWarning, match="a folder of their own, with the model's config.json") as caught:
        assert applied(gguf) == (False, None)
    assert [str(each.message).split()[0] for each in caught] == [
        str(tmp_path / name) for name in ("chat_template.jinja", "generation_config.json")
    ]
    load_config(MIXTRAL).save_pretrained(own := tmp_path / "own")
    for name in (gguf.name, "chat_template.jinja", "generation_config.json"):
        shutil.move(tmp_path / name, own)
    assert applied(own / gguf.name) == (True, 1.5)


def test_beside_the_weights_of_a_named_folder_they_fill_in_or_are_named(gguf, tmp_path, chat):
    put_beside(gguf)
    load_config(MIXTRAL).save_pretrained(folder := tmp_path / "model")
    request, err = chat(folder, "--gguf-path", gguf)
    assert (text_of(request), request.sampling.repetition_penalty) == ("user: Hi\nassistant:", 1.5)
    (folder / "chat_template.jinja").write_text("own")
    (folder / "generation_config.json").write_text('{"repetition_penalty": 2.0}')
    request, err = chat(folder, "--gguf-path", gguf)
    assert (text_of(request), request.sampling.repetition_penalty, err.count("is not applied")) == ("own", 2, 2)


def test_a_template_for_a_gguf_gets_the_bos_that_the_file_asks_for(tmp_path):
    path = vocabularies.write(tmp_path / "model.gguf", vocabularies.byte_level(add_bos_token=True))
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    for source in (path, tmp_path):
        text = load_tokenizer(source).apply_chat_template([{"role": "user", "content": ""}], tokenize=False)
        assert text.startswith("<bos>user")
