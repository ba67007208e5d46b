"""A chat template runs in a worker process. transformers is the judge of its text."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import ktransformers
from ktransformers import KTransformersError
from ktransformers.chat import template
from ktransformers.chat.sandbox import LifoSemaphore, LimitExceeded, Sandbox, TimeLimit
from ktransformers.chat.template import render_chat
from ktransformers.engine.cancellation import Cancelled, cancelled
from tests.chat.support import TEMPLATES
from tests.support import tiny

ENDLESS = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
USER = {"role": "user", "content": "Is <b>é</b> \ud83d?"}
CALL = {"id": "functions.look:0", "type": "function", "function": {"name": "look", "arguments": {"z": 1, "a": [None]}}}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    USER,
    {"role": "assistant", "content": "", "name": None, "reasoning_content": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "content": "Yes", "tool_call_id": CALL["id"], "name": "look"},
]
TOOLS = [{"type": "function", "function": {"name": "look", "description": "<é>", "parameters": {"type": "object"}}}]
ENVIRONMENT = """
    {% for message in messages %}
        {% generation %}{{ message }}{{ message | tojson(indent=1) }}{% endgeneration %}
        {% if loop.index == 3 %}{% break %}{% endif %}
    {% endfor %}
    {{ [tools, documents, add_generation_prompt, eos_token, pad_token, mood, strftime_now("%Y") | length] }}
"""


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.tokenizer()


@pytest.fixture(scope="module")
def render(tokenizer):
    return lambda source, **options: render_chat(tokenizer, source, [USER], None, options)


def workers():
    """Those of the renderer's fork server."""
    return psutil.Process(template._SANDBOX._server.start().process.pid).children()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


def threads(worker):
    return [psutil.Process(thread.id) for thread in worker.threads()]


def busy():
    """The niceness of each worker that is running."""
    found = []
    for worker in workers():
        with suppress(psutil.NoSuchProcess):
            found += [thread.nice() for thread in threads(worker) if thread.status() == psutil.STATUS_RUNNING]
    return found


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@pytest.mark.parametrize("source", [ENVIRONMENT, *TEMPLATES.values()], ids=["environment", *TEMPLATES])
def test_the_text_is_that_of_transformers(tokenizer, source):
    for messages, tools, options in [(MESSAGES[:2], None, {}), (MESSAGES, TOOLS, {"mood": (1, {"a": 2.5})})]:
        if "+ f.arguments" in source and tools:
            call = CALL | {"function": {"name": "look", "arguments": "{}"}}
            messages = [*messages[:2], messages[2] | {"tool_calls": [call]}, messages[3]]
        expected = tokenizer.apply_chat_template(
            messages, tools, chat_template=source, add_generation_prompt=True, tokenize=False, **options
        )
        assert render_chat(tokenizer, source, messages, tools, options) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate$"),
        ("{{ raise_exception('a' * 10**6) }}", "a{1000}$"),
        ("{% if %}", "Expected an expression"),
        ("{{ messages.__class__.__mro__ }}", ".*unsafe"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "maximum recursion"),
    ],
)
def test_an_error_has_the_words_of_the_template(render, source, cause):
    with pytest.raises(KTransformersError, match=f"template fails on this conversation: {cause}") as caught:
        render(source)
    assert not isinstance(caught.value, LimitExceeded)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (ENDLESS, "0.2 seconds"),
        ("{{ 9 ** (9 ** 9) }}", "0.2 seconds"),  # one operation, while the template compiles
        ("{{ count ** (count ** 9) }}", "0.2 seconds"),
        ("{{ ('a' * 10**count) | length }}", "512 MiB"),
        ("{{ 'a'.ljust(10**count) | length }}", "512 MiB"),
        ("{{ 'a' * (2**25 + count - 8) }}", "33,554,432 characters"),
    ],
)
def test_a_template_past_a_limit_fails_alone(render, monkeypatch, source, cause):
    if "seconds" in cause:
        monkeypatch.setattr(template, "MAX_SECONDS", 0.2)
    with pytest.raises(LimitExceeded, match=cause):
        render(source, count=9)
    wait_for(lambda: not busy())
    assert render("fine") == "fine"


def test_the_longest_request_renders(render):
    text = "😀" + "a" * 2**24
    assert render("{{ '<' + text + '>' }}", text=text) == f"<{text}>"


def test_endless_templates_block_no_other_and_end_when_cancelled(render, monkeypatch):
    monkeypatch.setattr(template, "MAX_SECONDS", 1000)
    has_left = threading.Event()
    with ThreadPoolExecutor(10, initializer=cancelled.set, initargs=[has_left]) as pool:
        futures = [pool.submit(render, ENDLESS) for _ in range(10)]
        try:
            wait_for(lambda: len(template._SANDBOX._limiter._slow._waiting) == 6)
            wait_for(lambda: busy() == [min(os.nice(0) + 10, 19)] * 4)
            assert render("fine") == "fine"
        finally:
            has_left.set()
    assert [type(future.exception()) for future in futures] == [Cancelled] * 10
    wait_for(lambda: not busy())


def test_slow_calls_that_have_to_start_again_get_their_results_and_leave_their_workers_as_they_were(monkeypatch):
    monkeypatch.setattr("ktransformers.chat.sandbox._MAX_SLOW", 1)
    sandbox = Sandbox("os", 2)
    slow = "import os, time\nend = time.process_time() + 0.6\nwhile time.process_time() < end: pass"

    def call(number):
        return sandbox.call(eval, f"exec({slow!r}) or ({number}, os.nice(0), os.getpid())", {}, limit=TimeLimit(5))

    with ThreadPoolExecutor(2) as pool:
        numbers, nicenesses, pids = zip(*pool.map(call, range(2)), strict=True)
    assert (numbers, set(nicenesses)) == ((0, 1), {min(os.nice(0) + 10, 19)})
    assert sandbox.call(os.getpid, limit=TimeLimit(5)) in pids
    assert sandbox.call(os.nice, 0, limit=TimeLimit(5)) == os.nice(0)
    assert sandbox.call(os.getsid, 0, limit=TimeLimit(5)) == os.getsid(0)  # or niceness would not count against ours


def test_the_last_to_wait_for_a_slot_gets_it_first():
    slots, order = LifoSemaphore(0), []

    def enter(number):
        slots.acquire()
        order.append(number)
        slots.release()

    with ThreadPoolExecutor(3) as pool:
        for number in range(3):
            pool.submit(enter, number)
            wait_for(lambda: len(slots._waiting) > number)  # noqa: B023
        slots.release()
    assert order == [2, 1, 0]


def test_each_thread_gets_its_own_text(render):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda count: int(render("{{ count }}", count=count)), range(200))) == list(range(200))


def test_processes_that_were_killed_are_replaced():
    sandbox = Sandbox("posixpath", 1)
    for victim in (os.getpid, os.getppid):
        worker = psutil.Process(sandbox.call(os.getpid, limit=TimeLimit(5)))
        os.kill(sandbox.call(victim, limit=TimeLimit(5)), signal.SIGKILL)
        wait_for(lambda: not is_alive(worker))  # noqa: B023
        assert sandbox.call(os.getpid, limit=TimeLimit(5)) != worker.pid


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_has_workers_of_its_own():
    sandbox = Sandbox("os", 1)
    worker = sandbox.call(os.getpid, limit=TimeLimit(5))
    if (child := os.fork()) == 0:
        try:
            os._exit(sandbox.call(os.getpid, limit=TimeLimit(5)) == worker)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert sandbox.call(os.getpid, limit=TimeLimit(5)) == worker


def test_a_crash_is_a_limit():
    with pytest.raises(LimitExceeded, match="memory"):
        Sandbox("os", 1).call(os.abort, limit=TimeLimit(5))


def test_a_worker_that_cannot_start_says_why():
    with pytest.raises(RuntimeError, match="No module named 'absent'"):
        Sandbox("absent", 1).call(os.getpid, limit=TimeLimit(5))


def test_a_worker_has_no_torch(render):
    render("fine")
    assert not [mapped.path for mapped in workers()[0].memory_maps() if "libtorch" in mapped.path]


PARENT = """
import os, signal, sys, time
from ktransformers.chat.sandbox import Sandbox, TimeLimit

os.chdir(sys.argv[1])
sandbox = Sandbox("colorsys", 1)
worker = sandbox.call(os.getpid, limit=TimeLimit(5))
sandbox.call(os.write, 2, b"noise", limit=TimeLimit(5))
try:
    os.killpg(0, signal.SIGINT)
    time.sleep(60)
except KeyboardInterrupt:
    assert sandbox.call(os.getpid, limit=TimeLimit(5)) == worker
print(worker, flush=True)
sandbox.call(pow, 9, 9**11, limit=TimeLimit(1000))
"""


def test_workers_are_quiet_outlive_ctrl_c_ignore_the_current_folder_and_die_with_their_parent(tmp_path):
    (tmp_path / "colorsys.py").write_text("raise SystemExit('imported from the current folder')")
    with subprocess.Popen(
        [sys.executable, "-c", PARENT, tmp_path],
        cwd=Path(ktransformers.__file__).parents[1],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as parent:
        try:
            worker = psutil.Process(int(parent.stdout.readline()))
            server = worker.parent()
            wait_for(lambda: worker.cpu_times().user > 0.1)
        finally:
            parent.kill()
        assert parent.stderr.read() == b""
    wait_for(lambda: not is_alive(worker) and not is_alive(server))
