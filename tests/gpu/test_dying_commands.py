"""Real processes whose GPU dies: each tells its clients why, and exits with status 1."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pexpect
import pytest

from tests.server.clients import PROTOCOLS
from tests.server.support import Server, assert_error, wait_for
from tests.support import tiny

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore:deprecated")]  # OpenAI's completions

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "tests.gpu.support.dying"]
FLAGS = ["--device", "cuda", "--threads", "1", "--gpu-experts", "0", "--max-context", "512"]
CAUSE = "an illegal memory access was encountered. CUDA cannot recover from that, so the process must be restarted"
PATIENCE = 300  # seconds; only a hang takes so long


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("qwen")
    return str(tiny.saved("qwen3_moe", path, with_tokenizer=True, num_hidden_layers=1, eos_token_id=None).folder)


class Process(subprocess.Popen):
    """With the names of multiprocessing's, whose forks have imported Triton too early for the simulation."""

    join = subprocess.Popen.wait

    def is_alive(self):
        return self.poll() is None


class DyingServer(Server):
    def _prepare(self, folder, module, arguments, environment):
        self.folder = folder
        with (folder / "log").open("a") as log:
            self.process = Process([*COMMAND, *map(str, arguments)], stdout=log, stderr=log, cwd=ROOT)

    def assert_ends(self):
        wait_for(lambda: self.http.get("/health").status_code != 200, PATIENCE)
        assert_error(self.http.get("/health"), 503, "engine_stopped", CAUSE)
        assert_error(self.http.post("/v1/completions", json={"prompt": "Hi"}), 503, "engine_stopped", CAUSE)
        assert self.process.wait(30) == 1
        assert CAUSE in self.log.splitlines()[-1] and "Traceback" not in self.log


def openai_chat(server, system, question, limit, stream):
    answer = server.chat(max_tokens=limit, stream=stream)
    return list(answer) if stream else answer


def openai_completion(server, system, question, limit, stream):
    answer = server.complete(max_tokens=limit, stream=stream)
    return list(answer) if stream else answer


def responses(server, system, question, limit, stream):
    """Its client does not raise for a stream that has failed."""
    *_, last = server.client.responses.create(model="any", input=question, max_output_tokens=limit, stream=stream)
    raise RuntimeError(f"{last.type}: {last.response.error.message}")


def test_serve_fails_running_and_waiting_requests_in_every_protocol(folder, tmp_path):
    protocols = [
        openai_chat,
        openai_completion,
        responses,
        *(each for each in PROTOCOLS if each.__name__ != "responses"),
    ]
    cases = [(protocol, stream) for protocol in protocols for stream in (True, False)]
    with (
        ThreadPoolExecutor(len(cases)) as pool,
        DyingServer(tmp_path, folder, *FLAGS, "--max-running-requests", 2) as server,
    ):
        answers = [pool.submit(protocol, server, "", "Hi", 400, stream) for protocol, stream in cases]
        wait_for(lambda: (server.metric("running"), server.metric("waiting")) == (2, len(cases) - 2), PATIENCE)
        wait_for(lambda: server.metric("generated_tokens_total"), PATIENCE)
        assert server.http.get("/health").status_code == 200
        server.signal(signal.SIGUSR1)
        server.assert_ends()
        for case, answer in zip(cases, answers, strict=True):
            assert CAUSE in str(error := answer.exception()), case
            assert case[1] or error.status_code == 503


@pytest.mark.full
def test_an_idle_server_ends_too(folder, tmp_path):
    with DyingServer(tmp_path, folder, *FLAGS) as server:
        server.signal(signal.SIGUSR2)
        server.assert_ends()


@pytest.mark.full
@pytest.mark.parametrize("command", [["serve", "--port", "0"], ["profile", "README.md", "--output", "{}/p.json"]])
def test_a_gpu_that_dies_while_loading(folder, tmp_path, faults, command):
    faults.fatal_kernel = "product_kernel"
    name, *rest = (word.format(tmp_path) for word in command)
    line = [*COMMAND, name, folder, *rest, *FLAGS, "--gpu-experts", "2"]
    result = subprocess.run(line, capture_output=True, text=True, timeout=PATIENCE, cwd=ROOT)
    assert (result.returncode, "warning" in result.stderr) == (1, False)
    assert CAUSE in result.stderr.splitlines()[-1]


@pytest.mark.full
@pytest.mark.parametrize(("command", "when_loaded"), [("chat", ">>>"), ("bench", "Depth")])
def test_chat_and_bench_end(folder, command, when_loaded):
    sizes = ["--prompt-tokens", "50", "--new-tokens", "50"] if command == "bench" else []
    line = [*COMMAND[1:], command, folder, *FLAGS, *sizes]
    with pexpect.spawn(COMMAND[0], line, cwd=ROOT, timeout=PATIENCE, encoding="utf-8") as child:
        child.expect(when_loaded)
        child.kill(signal.SIGUSR2)
        child.send("Hi\r")
        child.expect(f"error: Simulated GPU has failed: .*{CAUSE}")
        child.expect(pexpect.EOF)
        assert child.wait() == 1
