"""Real `ktransformers serve` processes, and a stock model to check their answers against."""

import atexit
import json
import multiprocessing
import os
import re
import runpy
import socket
import sys
import time
from contextlib import contextmanager

import httpx2
import openai
import pytest
import torch
from openai.lib.streaming.chat import ChatCompletionStreamState
from prometheus_client.parser import text_string_to_metric_families

from tests.server.operators import PHRASES
from tests.support import tiny

PATIENCE = 60  # seconds; only a hang takes so long
HELLO = [{"role": "user", "content": "Hello"}]

# Forks of one process that has imported torch start in a fraction of the time.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    [
        __name__,
        "ktransformers.cli.main",
        "ktransformers.server.process",
        "ktransformers.server.app",
        "ktransformers.optimize.optimize",
    ]
)


def in_full(*values):
    return [pytest.param(value, marks=pytest.mark.full) for value in values]


def wait_for(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


def _run(module, arguments, log, environment):
    os.environ.update(environment)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__ = [os.fdopen(n, "w", 1, closefd=False) for n in (1, 2)]
    sys.argv[1:] = map(str, arguments)
    try:
        runpy.run_module(module, run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # which write the rest of the log, and which multiprocessing skips


class Server:
    verify = True  # or, for HTTPS, a context that trusts its certificate

    def __init__(self, folder, model, *flags, key=None, threads=1):
        self.key = key
        arguments = ["serve", "--port", 0, "--threads", threads, model, *flags]
        self._prepare(folder, "ktransformers", arguments, {"KTRANSFORMERS_API_KEY": key or ""})

    def _prepare(self, folder, module, arguments, environment):
        self.folder = folder
        (folder / "log").touch()
        self.process = _PROCESSES.Process(target=_run, args=(module, arguments, folder / "log", environment))

    def __enter__(self):
        if not self.process.pid:  # or a test has watched it load
            self.process.start()
        wait_for(lambda: "Serving" in self.log or not self.process.is_alive(), patience=1200)  # it may download
        assert self.process.is_alive(), self.log
        self.url, self.port = re.search(r"at (https?://127\.0\.0\.1:(\d+))/v1", self.log).groups()
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        self.http = httpx2.Client(
            base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False, verify=self.verify
        )
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=self.key or "none",
            max_retries=0,
            timeout=PATIENCE,
            http_client=httpx2.Client(trust_env=False, verify=self.verify),
            _strict_response_validation=True,
        )
        return self

    def __exit__(self, *error):
        self.http.close()
        self.client.close()
        self.process.kill()
        self.process.join()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def chat(self, messages=HELLO, extra=None, **fields):
        return self.client.chat.completions.create(model="any", messages=messages, extra_body=extra, **fields)

    def complete(self, prompt="Hello", extra=None, **fields):
        # Its type for a chunk is that of a whole answer, which even OpenAI's chunks do not fit.
        client = self.client.with_options()
        client._strict_response_validation = not fields.get("stream")
        return client.completions.create(model="any", prompt=prompt, extra_body=extra, **fields)

    def streamed_chat(self, messages=HELLO, **fields):
        """The whole answer, as the client's own helper adds it up."""
        state = ChatCompletionStreamState()
        for chunk in self.chat(messages, stream=True, stream_options={"include_usage": True}, **fields):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    def metric(self, name, **labels):
        samples = [
            each for family in text_string_to_metric_families(self.http.get("/metrics").text) for each in family.samples
        ]
        return sum(each.value for each in samples if (each.name, each.labels) == (f"ktransformers_{name}", labels))

    def signal(self, number):
        os.kill(self.process.pid, number)

    def connect(self):
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", int(self.port)))
        return connection

    def send(self, path, body):
        """A bare connection with a request on it, to be left unread or closed."""
        content, connection = json.dumps(body), self.connect()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {self.key}\r\n"
        connection.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode())
        return connection

    # The rest needs the operators of operators.py.

    def will_say(self, *parts):
        """Texts and token ids, and then the stop token."""
        tokenizer = tiny.tokenizer()
        tokens = [token for part in parts for token in (tokenizer.encode(part) if isinstance(part, str) else [part])]
        (self.folder / "script").write_text(json.dumps([*tokens, tokenizer.eos_token_id]))

    @contextmanager
    def holding(self):
        """Meanwhile, a pass that has the token WAIT does not end."""
        (self.folder / "passes").write_text("")
        (self.folder / "hold").touch()
        try:
            yield
        finally:
            (self.folder / "hold").unlink()

    def tokens_read(self):
        """Since `holding` began."""
        lines = (self.folder / "passes").read_text().split("\n")[:-1]
        return [token for line in lines for token in json.loads(line)]


def render(messages, template=None, **options):
    return tiny.tokenizer().apply_chat_template(
        messages, chat_template=template, add_generation_prompt=True, return_dict=False, **options
    )


def briefly(*texts):
    """In few tokens, for `will_say`."""
    parts = re.split(f"({'|'.join(map(re.escape, PHRASES))})", "".join(texts))
    return [
        token for part in parts for token in ([PHRASES[part]] if part in PHRASES else tiny.tokenizer().encode(part))
    ]


def text_of(ids):
    return tiny.tokenizer().decode(ids, skip_special_tokens=True)


def greedy(stock, ids, count, **options):
    """The new ids without the stop token, and the log-probabilities before each."""
    output = stock.generate(
        torch.tensor([ids]),
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    new = [token for token in output.sequences[0, len(ids) :].tolist() if token != stock.config.eos_token_id]
    return new, torch.cat(output.logits).log_softmax(-1)[: len(new)]


def assert_as_stock(answer, stock, ids, count):
    """For a greedy answer with logprobs, of either route. Any other prompt would give other numbers."""
    new, logprobs = greedy(stock, ids, count)
    [choice] = answer.choices
    if answer.object == "text_completion":
        text, actual = choice.text, choice.logprobs.token_logprobs
    else:
        text, actual = choice.message.content, [entry.logprob for entry in choice.logprobs.content]
    assert (answer.usage.prompt_tokens, text) == (len(ids), text_of(new))
    assert actual == pytest.approx(logprobs.max(-1).values.tolist(), abs=2e-4)


def assert_error(response, status, code, words=""):
    error = response.json()["error"]
    assert (response.status_code, error["code"], error.keys()) == (status, code, {"message", "type", "param", "code"})
    assert words in error["message"]


@contextmanager
def same_prompt_as(server, messages, template, **options):
    """The one request inside must have the prompt that stock transformers renders."""
    expected = render(messages, template, **options)
    server.complete(expected, max_tokens=1)
    before = [server.metric(name) for name in ("prompt_tokens_total", "cached_tokens_total")]
    yield
    counted = [server.metric(name) for name in ("prompt_tokens_total", "cached_tokens_total")]
    # All but the last token come from the cache only if they are the same.
    assert [after - start for after, start in zip(counted, before, strict=True)] == [len(expected), len(expected) - 1]
