import io
import os
import subprocess
import sys

import pexpect
import pytest

from ktransformers import load, load_config, local_chat
from ktransformers.chat.messages import Message
from ktransformers.cli import terminal
from ktransformers.cli.main import main
from tests.chat.test_conversation import cold_answer
from tests.optimize.test_loading import FIXTURES
from tests.support import tiny, vocabularies


@pytest.fixture
def expected(moe):
    return cold_answer(moe, [Message("user", "Grüße\nfrom here")]) + "\n"


@pytest.fixture
def run(moe, capsys, monkeypatch):
    def call(*arguments, piped=b"", model=moe.folder):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped)))
        with pytest.raises(SystemExit) as exit_:
            main(["chat", str(model), "--max-new-tokens", "12", *map(str, arguments)])
        return exit_.value.code, *capsys.readouterr()

    return call


def test_a_prompt_a_file_and_a_pipe_give_only_the_answer_on_stdout(run, expected, tmp_path):
    (tmp_path / "prompt.txt").write_bytes("Grüße\r\nfrom here\r\n".encode("utf-8-sig"))
    for code, out, err in (
        run("--prompt", "Grüße\nfrom here"),
        run("--prompt_file", tmp_path / "prompt.txt"),
        run(piped="\ufeffGrüße\nfrom here\n".encode()),
    ):
        assert (code, out) == (0, expected)
        assert "tokens/s" in err
        assert "cut off by --max_new_tokens" in err


@pytest.mark.parametrize(
    ("arguments", "thinks"),
    [(["--force_think"], True), (["--force_think", "True"], True), (["--force-think=false"], False)],
)
def test_switches_may_have_values(run, arguments, thinks):
    assert run(*arguments, "--prompt", "Hi")[1].startswith("<think>") == thinks


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "standard input is empty"),
        (["--prompt_file", "nowhere.txt"], "cannot read nowhere.txt"),
        (["--prompt", "Hi", "--model_path", "other"], "name different models"),
        (["--prompt", "Hi", "--cpu_infer", "0"], "at least 1"),
        (["--prompt", "Hi", "--device", "cuda:63"], "--device cpu"),
        (["--prompt", "Hi", "--gguf_path", "nowhere.gguf"], "no such file"),
    ],
)
def test_bad_input_is_one_line(run, no_reads, arguments, words):
    code, out, err = run(*arguments)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert words in err


def test_a_gguf_brings_its_tokenizer_and_template(run, tmp_path):
    model, tokenizer = load(path := FIXTURES / "mixtral.gguf")
    ids = tokenizer("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", return_tensors="pt").input_ids
    answer = tokenizer.decode(model.generate(ids, max_new_tokens=12)[0, ids.shape[1] :], skip_special_tokens=True)
    assert run("--prompt", "Hi", "--temperature", 0, model=path)[:2] == (0, answer + "\n")
    load_config(path).save_pretrained(tmp_path)
    assert run("--prompt", "Hi", "--temperature", 0, "--gguf_path", path, model=tmp_path)[:2] == (0, answer + "\n")


@pytest.mark.parametrize(
    ("template", "words"),
    [(None, "has no chat template"), ("{% if %}", "chat template fails"), ("{{ 1 + messages }}", "template fails")],
)
def test_a_missing_or_broken_template_shows_before_loading(run, no_reads, tmp_path, template, words):
    path = vocabularies.rewrite(FIXTURES / "mixtral.gguf", tmp_path / "m.gguf", {"tokenizer.chat_template": template})
    code, _, err = run("--prompt", "Hi", model=path)
    assert (code, err.count("\n"), words in err) == (1, 1, True)


@pytest.mark.full
@pytest.mark.parametrize(
    "program",
    [[local_chat.__file__], ["-m", local_chat.__name__]],
    ids=["script", "module"],
)
def test_local_chat_takes_ktransformers_command_line(moe, expected, program):
    flags = f"--model_path {moe.folder} --gguf_path {moe.folder} --max_new_tokens=12 --mode normal --cpu_infer 1"
    flags += f" --optimize_config_path {FIXTURES}/legacy_rules/qwen3_moe-serve.yaml"
    flags += " --chunk_size 5 --use_cuda_graph False --device cpu"
    command = [sys.executable, *program, *flags.split()]
    result = subprocess.run(command, input="Grüße\nfrom here".encode(), capture_output=True, timeout=300)
    assert (result.returncode, result.stdout.decode()) == (0, expected), result.stderr


def test_control_characters_are_shown_not_obeyed():
    assert terminal.printable("a\x1b]0;title\x07\r\n\tb\x9b\r") == "a\\x1b]0;title\\x07\n\tb\\x9b\\x0d"


@pytest.mark.full
def test_in_a_terminal(tmp_path):
    saved = tiny.saved("qwen3_moe", tmp_path, with_tokenizer=True, max_position_embeddings=10**6, eos_token_id=None)
    arguments = ["-m", "ktransformers", "chat", str(saved.folder), "--max_new_tokens", "100000"]
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    chat = pexpect.spawn(sys.executable, arguments, env=environment, timeout=120)

    def ask_and_interrupt(keys):
        chat.expect_exact(">>>")
        chat.send(keys)
        chat.expect_exact(b"\x1b[?2004l")  # the line editor has let go of the terminal
        chat.expect(rb"(?s).{60}")
        chat.sendintr()
        chat.expect(rb"\[prompt: (\d+) tokens, [\d.]+ tokens/s(, \d+ more cached)? \| output: .*? \| stopped\]")
        return int(chat.match[1]), bool(chat.match[2])

    try:
        chat.expect("Loading")
        template = 19  # tokens around the message, which has one a byte
        block = "x" * 64  # a random answer does not tokenize as it was written, so only whole blocks are reused
        assert ask_and_interrupt(f'"""one\r{block}"""\r') == (template + len(f"one\n{block}"), False)
        assert ask_and_interrupt("again\r")[1]
        chat.expect_exact(">>>")
        chat.send("/clear\r")
        chat.expect_exact("[cleared]")
        assert ask_and_interrupt("abXX\x7f\x7f\x1b\rc\r") == (template + len("ab\nc"), False)
        chat.expect_exact(">>>")
        chat.sendeof()
        chat.expect(pexpect.EOF)
    finally:
        chat.close(force=True)
    assert chat.exitstatus == 0
