"""KTransformers' users' launch lines, from the first word to answers that stock transformers agrees with."""

import json
import shutil
import ssl
import subprocess

import httpx2
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ktransformers.cli.main import main
from tests.legacy.test_legacy_rules import FILES
from tests.server.support import HELLO, Server, assert_as_stock, greedy, render, text_of
from tests.support import blocks, gguf_writer, launch_lines, tiny
from tests.support.launch_lines import words
from tests.support.quantizers import CompressedTensors, quantized

OLD_SERVER = "ktransformers.server.main"
ABSENT_RULES = "ktransformers/optimize/optimize_rules/DeepSeek-V3-Chat.yaml"
LONG = [{"role": "user", "content": "All work and no play. " * 20}]  # beyond Kimi's threshold, and DeepSeek's chunk


class Launched(Server):
    """`python -m MODULE ARGUMENTS`, with `folder` for a home."""

    def __init__(self, folder, module, arguments, key=None):
        self.key = key
        self._prepare(folder, module, arguments, {"HOME": str(folder), "KTRANSFORMERS_API_KEY": ""})

    def lines_about(self, flag):
        return [line for line in self.log.splitlines() if flag in line]


def distance(server, stock, messages):
    """Between the log-probabilities of the likeliest tokens, along the server's own greedy answer."""
    fields = {"temperature": 0, "max_tokens": 8, "logprobs": True, "top_logprobs": 20}
    answer = server.chat(messages, extra={"ignore_eos": True}, **fields)
    entries, prompt = answer.choices[0].logprobs.content, render(messages)
    assert (answer.usage.prompt_tokens, len(entries)) == (len(prompt), 8)
    vocabulary, letters = tiny.tokenizer().get_vocab(), bytes_to_unicode()

    def ids(tokens):
        return [vocabulary["".join(map(letters.get, token.bytes))] for token in tokens]

    assert ids(entries) == ids(entry.top_logprobs[0] for entry in entries)
    logits = tiny.logits(stock, torch.tensor([prompt + ids(entries)[:-1]]))[0, len(prompt) - 1 :]
    expected = logits.float().log_softmax(-1).gather(1, torch.tensor([ids(entry.top_logprobs) for entry in entries]))
    actual = torch.tensor([[token.logprob for token in entry.top_logprobs] for entry in entries])
    return ((actual - expected).norm(dim=-1) / 20**0.5 / logits.std(dim=-1)).median().item()


def assert_answers_as_stock(server, stock):
    """Short, long and short again. The kernels round activations to 8 bits."""
    assert max(distance(server, stock, messages) for messages in (HELLO, LONG, HELLO)) < 0.03


def test_kimi_k2_thinking_in_rawint4(tmp_path):
    floats = tiny.saved("deepseek_v3", tmp_path / "floats", with_tokenizer=True, num_hidden_layers=2)
    int4 = CompressedTensors(num_bits=4, group_size=32)
    kimi = quantized(floats, tmp_path / "Kimi-K2-Thinking", lambda name: int4 if ".experts." in name else None)
    config = json.loads((kimi.folder / "config.json").read_text())
    config |= {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}
    (kimi.folder / "config.json").write_text(json.dumps(config))

    with Launched(tmp_path, "ktransformers", ["serve", *words(launch_lines.KIMI, model=kimi.folder)]) as server:
        assert_answers_as_stock(server, kimi.stock)
        assert server.client.models.list().data[0].id == "Kimi-K2-Thinking"
        assert "a KV cache of 300" in server.log
        for flag in ("--trust-remote-code", "--mem-fraction-static", "--enable-mixed-chunk", "--enable-p2p-check"):
            assert ["has no effect here" in line for line in server.lines_about(flag)] == [True]
        for flag in ("--kt-max-deferred-experts-per-token", "--attention-backend"):
            assert ["no GPU is used" in line for line in server.lines_about(flag)] == [True]


def test_qwen3_moe_through_both_converters(tmp_path):
    source, for_cpu, for_gpu = (tmp_path / name for name in ("Qwen3-30B-A3B", "CPU-INT4", "GPU-INT4"))
    original = tiny.stock(tiny.config("qwen3_moe", num_hidden_layers=2)).bfloat16()
    original.save_pretrained(source)
    tiny.tokenizer().save_pretrained(source)
    for line, output in ((launch_lines.CPU_WEIGHTS, for_cpu), (launch_lines.GPU_WEIGHTS, for_gpu)):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(["convert", *words(line, source=source, output=output)])
    stock = AutoModelForCausalLM.from_pretrained(for_cpu, dtype=torch.float32)

    arguments = ["serve", *words(launch_lines.QWEN, model=for_gpu, experts=for_cpu)]
    with Launched(tmp_path, "ktransformers", arguments) as server:
        assert_answers_as_stock(server, stock)
        assert distance(server, original.float(), HELLO) > 0.03  # so the measure can tell other weights
        for flag in ("--kt-num-gpu-experts", "--kt-max-deferred-experts-per-token"):
            assert ["no GPU is used" in line for line in server.lines_about(flag)] == [True]


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """A folder with only the config and the tokenizer, and one with a GGUF whose experts are as in Q4_K_M."""
    folder, tokenizer = tmp_path_factory.mktemp("deepseek"), tiny.tokenizer()
    stock = tiny.stock(tiny.config("deepseek_v3", hidden_size=256, moe_intermediate_size=256, num_hidden_layers=2))
    stock.config.save_pretrained(folder / "DeepSeek-V3")
    tokenizer.save_pretrained(folder / "DeepSeek-V3")
    tokens = tokenizer.convert_ids_to_tokens(range(tiny.VOCABULARY))
    contents = gguf_writer.contents(stock, gguf_writer.byte_level_keys(tokens, ["a b"], range(3), "deepseek-v3"))
    for seed, (name, kind) in enumerate({"gate": "Q4_K", "up": "Q4_K", "down": "Q6_K"}.items()):
        rows, key = blocks.random_rows(kind, 8 * 256, 256, seed), f"blk.1.ffn_{name}_exps.weight"
        contents.tensors[key].copy_(torch.from_numpy(blocks.dequantize(rows, kind)).view(8, 256, 256))  # the stock's
        contents.tensors[key] = kind, rows.reshape(8, 256, -1)
    (folder / "GGUF").mkdir()
    contents.write(folder / "GGUF" / "DeepSeek-V3-0324-Q4_K_M.gguf")
    return tiny.Saved(stock, folder)


@pytest.mark.parametrize(
    ("backend", "rules", "more"),
    [
        ("balance_serve", FILES / "deepseek_v3-serve.yaml", " --device cpu"),
        pytest.param("ktransformers", ABSENT_RULES, "", marks=pytest.mark.full),
    ],
    ids=["balance_serve", "ktransformers"],
)
def test_deepseek_v3_from_gguf_on_the_old_server(deepseek, backend, rules, more, tmp_path):
    paths = {"model": deepseek.folder / "DeepSeek-V3", "weights": deepseek.folder / "GGUF", "rules": rules}
    with Launched(tmp_path, OLD_SERVER, words(launch_lines.DEEPSEEK + more, **paths, backend=backend)) as server:
        assert len(server.lines_about("the default rules")) == (rules == ABSENT_RULES)
        assert_answers_as_stock(server, deepseek.stock)
        assert "a KV cache of 32768" in server.log and "4 requests at once" in server.log


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    folder = tmp_path_factory.mktemp("certificates")
    for command in (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out certificate -days 2 "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1",
        "pkey -in key -aes128 -passout pass:word -out encrypted",
        "ecparam -name prime256v1 -genkey -out other",
    ):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def old_server(moe, certificates, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / ".ktransformers").mkdir()
    (home / ".ktransformers/config.yaml").write_text("server: {port: 1, api_key: sesame}\nmodel: {max_new_tokens: 6}")
    line = "--model_dir {model} --port 0 --cpu_infer 1 --no-fuse --model_name Tiny --force_think --temperature 1.5 "
    line += "--repetition_penalty 5 --ssl_certfile {tls}/certificate --ssl_keyfile {tls}/key --web_cross_domain False"
    server = Launched(home, OLD_SERVER, words(line, model=moe.folder, tls=certificates), key="sesame")
    server.verify = ssl.create_default_context(cafile=certificates / "certificate")
    with server:
        yield server


def test_it_speaks_only_https_and_wants_the_key_of_config_yaml(old_server):
    assert old_server.url.startswith("https://") and old_server.client.models.list().data[0].id == "Tiny"
    with pytest.raises(openai.AuthenticationError):
        old_server.client.with_options(api_key="wrong").models.list()
    with pytest.raises(httpx2.TransportError):
        old_server.http.get(f"http://127.0.0.1:{old_server.port}/health")
    origins = (old_server.url, "https://other.example")
    assert [old_server.http.get("/v1/models", headers={"origin": each}).status_code for each in origins] == [200, 403]


def test_its_sampling_flags_are_defaults_and_its_length_is_a_cap(old_server, moe):
    prompt = tiny.ids()[0].tolist()
    penalised, plain = (greedy(moe.stock, prompt, 6, repetition_penalty=penalty)[0] for penalty in (5.0, 1.0))
    assert old_server.complete(prompt, temperature=0, max_tokens=99).choices[0].text == text_of(penalised)
    assert penalised != plain
    own = old_server.complete(prompt, temperature=0, max_tokens=3, logprobs=0, extra={"repetition_penalty": 1})
    assert_as_stock(own, moe.stock, prompt, 3)

    def sampled(**fields):
        return old_server.complete(prompt, seed=1, **fields).choices[0].text

    assert sampled() == sampled(temperature=1.5) != sampled(temperature=0)


def test_force_think_opens_each_answers_reasoning(old_server, moe):
    prompt = render(HELLO) + tiny.tokenizer().encode("<think>\n")
    answer = old_server.chat(temperature=0, extra={"repetition_penalty": 1})
    message = answer.choices[0].message
    assert (answer.usage.prompt_tokens, message.content or "") == (len(prompt), "")
    assert message.reasoning_content == text_of(greedy(moe.stock, prompt, 6)[0]).strip()


def test_the_cap_and_force_think_hold_in_every_protocol(old_server):
    def post(path, **fields):
        return old_server.http.post(path, json={"temperature": 0, "stream": False, **fields}).json()

    thought = old_server.chat(temperature=0).choices[0].message.reasoning_content
    message = post("/v1/messages", messages=HELLO, max_tokens=99)
    assert (message["content"][0]["thinking"], message["stop_reason"]) == (thought, "max_tokens")
    response = post("/v1/responses", input=HELLO)
    assert (response["output"][0]["content"][0]["text"], response["status"]) == (thought, "incomplete")
    answer = post("/api/chat", messages=HELLO, options={"temperature": 0})
    assert (answer["message"]["thinking"], answer["done_reason"]) == (thought, "length")
    assert "thinking" in post("/api/show")["capabilities"]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--ssl-keyfile key", "needs --ssl-certfile"),
        ("--ssl-certfile certificate", "expected a PEM certificate and its private key"),
        ("--ssl-certfile certificate --ssl-keyfile missing", "cannot read 'missing'"),
        ("--ssl-certfile certificate --ssl-keyfile encrypted", "the key in encrypted is encrypted"),
        ("--ssl-certfile certificate --ssl-keyfile other", "key values mismatch"),
    ],
)
def test_a_bad_certificate_is_reported_before_the_model_is_opened(certificates, flags, complaint, monkeypatch, capsys):
    monkeypatch.chdir(certificates)
    with pytest.raises(SystemExit, match=r"^1$"):
        main(["serve", "./no-model", "--port", "0", *flags.split()])
    assert complaint in capsys.readouterr().err
