"""The process of `ktransformers serve`, from its start to its end."""

import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from ktransformers.cli.main import main
from ktransformers.errors import KTransformersWarning
from tests.server.conftest import steered_server
from tests.server.operators import WAIT
from tests.server.support import PATIENCE, Server, assert_error, wait_for


@pytest.fixture
def refusal(moe, no_reads, capsys):
    def start(*flags):
        with pytest.raises(SystemExit) as exit_:
            main(["serve", str(moe.folder), "--port", "0", *map(str, flags)])
        [message] = (line for line in capsys.readouterr().err.splitlines() if "get a 503" not in line)
        assert (exit_.value.code, message[:7]) == (1, "error: ")
        return message

    return start


@pytest.fixture
def server(thinker, tmp_path):
    with steered_server(thinker, tmp_path) as server:
        yield server


def assert_clean_exit(server):
    server.process.join(PATIENCE)
    assert (server.process.exitcode, "Traceback" in server.log) == (0, False)


def test_a_busy_port_is_reported_before_the_model_loads(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is in use" in refusal("--port", port)


def test_a_model_too_large_is_reported_before_it_loads(refusal, monkeypatch):
    monkeypatch.setattr("ktransformers.kernels.devices.available_memory", lambda device: 1000)
    assert "1.0 kB" in refusal()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host", "a..b"], "neither an IP address"),
        (["--api-key", ""], "not empty"),
        (["--allow-origin", "example.com"], "is not an origin"),
        (["--allow-origin", "https://example.com/chat"], "is not an origin"),
        (["--max-context", 513], "512"),
        (["--max-context", 200, "--max-total-tokens", 100], "would not fit"),
    ],
)
def test_a_bad_flag_is_reported_before_the_model_loads(refusal, flags, words):
    assert words in refusal(*flags)


def test_exposure_without_a_key_is_warned_of(refusal, monkeypatch):
    monkeypatch.setattr("ktransformers.server.connections.is_loopback", lambda listener: False)  # no test opens a port
    with pytest.raises(KTransformersWarning, match="--api-key"):
        refusal()
    assert "512" in refusal("--api-key", "key", "--max-context", 513)


def test_a_model_without_a_template_still_completes_text_within_the_limits_given(moe, tmp_path):
    model = shutil.copytree(moe.folder, tmp_path / "model", ignore=shutil.ignore_patterns("chat_template.*"))
    with Server(tmp_path, model, "--max-context", 40, "--max-total-tokens", 128) as server:
        assert "no chat template" in server.log
        assert "a context of 40 tokens, a KV cache of 128" in server.log
        assert server.complete(extra={"ignore_eos": True}).usage.total_tokens == 40
        with pytest.raises(openai.BadRequestError, match="chat template"):
            server.chat()
        server.signal(signal.SIGINT)
        assert_clean_exit(server)


def test_holes_in_the_heap_go_back_to_the_system(server):
    memory = psutil.Process(server.process.pid).memory_info
    server.complete(max_tokens=1)
    before = memory().rss
    (server.folder / "fragment").touch()
    server.complete(max_tokens=1)
    wait_for(lambda: memory().rss < before + 100e6)


def test_a_signal_lets_requests_finish_and_refuses_new_ones(server):
    server.will_say("Hi", WAIT, "!")
    with server.holding():
        chunks = server.complete(stream=True)
        server.signal(signal.SIGTERM)
        wait_for(lambda: server.http.get("/health").status_code == 503)
        assert_error(server.http.post("/v1/completions", json={"prompt": "Hi"}), 503, "shutting_down")
    assert "".join(chunk.choices[0].text for chunk in chunks) == f"Hi<{WAIT}>!"
    assert_clean_exit(server)


@pytest.mark.parametrize("is_repeated", [True, pytest.param(False, marks=pytest.mark.full)])
def test_a_second_signal_or_the_end_of_the_grace_ends_requests_even_within_a_step(server, is_repeated):
    with ThreadPoolExecutor() as pool, server.holding():
        chunks = server.complete([WAIT], stream=True)
        wait_for(server.tokens_read)
        waiting = server.metric("waiting")
        whole = pool.submit(server.complete)
        wait_for(lambda: server.metric("waiting") == waiting + 1)
        server.signal(signal.SIGTERM)
        wait_for(lambda: "Stopping" in server.log)
        if is_repeated:
            server.signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(chunks)
        assert whole.exception().status_code == 503
        assert_clean_exit(server)
