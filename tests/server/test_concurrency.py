"""Several requests at once, the prefix cache, clients that leave or stall, and failures inside the engine."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.server.operators import POISON, RAISE, WAIT
from tests.server.support import HELLO, Server, assert_as_stock, assert_error, render, wait_for
from tests.support import tiny

TEXT = "/v1/completions"
LONG = [{"role": "system", "content": "Answer at length. " * 12}, *HELLO]


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recurrent")
    saved = tiny.saved("qwen3_next", folder / "model", with_tokenizer=True)
    with Server(folder, saved.folder, "--no-fuse", "--chunk-size", 64) as server:
        yield server, saved.stock


@pytest.fixture(params=["plain", "recurrent", "own attention"])
def served(request):
    """A server, and the stock model that it must agree with."""
    fixture = request.getfixturevalue
    if request.param == "own attention":
        return fixture("steered"), fixture("steered_stock")
    return (fixture("plain"), fixture("moe").stock) if request.param == "plain" else fixture("recurrent")


def cached(answer):
    return answer.usage.prompt_tokens_details.cached_tokens


def test_concurrent_requests_get_the_stock_models_answers(served):
    server, stock = served
    chats = [[{"role": "user", "content": f"{index} is my number. " * (1 + 2 * index)}] for index in range(6)]

    def ask(index):
        return (server.chat if index % 2 else server.streamed_chat)(chats[index], max_tokens=8, logprobs=True)

    with ThreadPoolExecutor(len(chats)) as pool:
        for chat, answer in zip(chats, list(pool.map(ask, range(len(chats)))), strict=True):
            assert_as_stock(answer, stock, render(chat), 8)


def test_a_chat_stays_cached_through_a_title_a_regeneration_and_an_edit(served):
    server, stock = served

    def ask(messages):
        answer = server.chat(messages, max_tokens=3, logprobs=True)
        assert_as_stock(answer, stock, render(messages), 3)
        return answer

    assert cached(ask(LONG)) < 16
    ask([{"role": "user", "content": "Write a title."}])
    turn = [*LONG, {"role": "assistant", "content": "Hi."}, {"role": "user", "content": "Go on."}]
    edited = [*turn[:-1], {"role": "user", "content": "Stop there, please."}]
    for messages in (turn, turn, edited):
        assert len(render(LONG)) - 64 <= cached(ask(messages)) < len(render(messages))


def test_headers_come_at_once_and_comments_during_a_long_prefill(steered):
    body = {"prompt": [WAIT], "max_tokens": 1, "stream": True}
    with steered.holding():
        response = steered.http.send(steered.http.build_request("POST", TEXT, json=body), stream=True)
        lines = filter(None, response.iter_lines())
        assert (response.status_code, next(lines)) == (200, ": keep-alive")
        assert steered.http.get("/health").json() == {"status": "ok"}
    assert list(lines)[-1] == "data: [DONE]"


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_only_its_own_request_within_a_chunk(steered, steered_stock, stream):
    cancelled, left = steered.metric("choices_total", reason="cancelled"), steered.log.count("disconnected")
    with ThreadPoolExecutor() as pool:
        with steered.holding():
            reading = steered.send(TEXT, {"prompt": [20 + stream, WAIT, *[11] * 400], "stream": stream})
            first_chunk = wait_for(steered.tokens_read).count(11)
            waiting = steered.metric("waiting") + steered.metric("running")
            queued = steered.send(TEXT, {"prompt": [12] * 9, "stream": stream})
            bystander = pool.submit(steered.complete, [13] * 9, max_tokens=4, logprobs=0)
            wait_for(lambda: steered.metric("waiting") + steered.metric("running") == waiting + 2)
            reading.close()
            queued.close()
            wait_for(lambda: steered.log.count("disconnected") == left + 2)
        assert_as_stock(bystander.result(), steered_stock, [13] * 9, 4)
    assert steered.metric("choices_total", reason="cancelled") == cancelled + 2
    assert (steered.tokens_read().count(11), 12 in steered.tokens_read()) == (first_chunk, False)
    assert first_chunk < 400


def test_a_disconnect_stops_an_answer(steered):
    cancelled, left = steered.metric("choices_total", reason="cancelled"), steered.log.count("disconnected")
    with steered.holding():
        steered.will_say("Hi", WAIT, "and so on")
        with steered.complete(stream=True) as chunks:
            assert next(chunks).choices[0].text.startswith("H")
        wait_for(lambda: steered.log.count("disconnected") == left + 1)
    wait_for(lambda: steered.metric("choices_total", reason="cancelled") == cancelled + 1)


@pytest.mark.full
def test_a_client_that_does_not_read_holds_nobody_up(plain):
    finished = plain.metric("choices_total", reason="length")
    body = {"messages": HELLO, "n": 16, "max_tokens": 300, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    with plain.send("/v1/chat/completions", body | {"stream": True}) as stalled:  # over 6 MB, which no socket holds
        wait_for(lambda: plain.metric("choices_total", reason="length") == finished + 16)
        assert plain.chat(max_tokens=2).usage.completion_tokens == 2
        received = bytearray()
        while b"[DONE]" not in received[-100:]:
            received += stalled.recv(1 << 20)
    assert received.count(b'"top_logprobs"') == 16 * 300


def test_a_full_queue_is_a_429_and_empties_again(steered):
    body = {"prompt": [WAIT], "n": 128, "max_tokens": 1, "stream": True}
    with steered.holding():
        with steered.http.stream("POST", TEXT, json=body), steered.http.stream("POST", TEXT, json=body):
            response = steered.http.post(TEXT, json=body)
        assert_error(response, 429, "queue_full", "272")
        assert response.headers["retry-after"]
    wait_for(lambda: steered.metric("waiting") + steered.metric("running") + steered.metric("cache_used_tokens") == 0)
    assert steered.complete(max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize(("trap", "words"), [(POISON, "NaN|non-finite"), (RAISE, "RuntimeError: words-from-a-prompt")])
def test_a_failure_in_a_batch_fails_one_request_and_leaves_nothing_cached(steered, steered_stock, trap, words):
    start = [trap - 200] * 100
    with ThreadPoolExecutor() as pool:
        with steered.holding():
            pool.submit(steered.complete, [WAIT], max_tokens=1)
            wait_for(steered.tokens_read)
            waiting = steered.metric("waiting")
            doomed = pool.submit(steered.complete, [*start, trap, 15], max_tokens=4)
            bystander = pool.submit(steered.complete, [trap - 100] * 9, max_tokens=4, logprobs=0)
            wait_for(lambda: steered.metric("waiting") == waiting + 2)
        with pytest.raises(openai.InternalServerError, match=words) as error:
            doomed.result()
        assert (error.value.status_code, error.value.code) == (502, "generation_failed")
        assert_as_stock(bystander.result(), steered_stock, [trap - 100] * 9, 4)
    answer = steered.complete(start, max_tokens=4, logprobs=0)
    assert cached(answer) == 0
    assert_as_stock(answer, steered_stock, start, 4)


def test_a_failure_in_a_stream_is_an_error_event_after_the_text_so_far(steered):
    steered.will_say("Hi", RAISE)
    text = ""
    with pytest.raises(openai.APIError, match="generation failed: RuntimeError"):
        for chunk in steered.chat(stream=True):
            text += chunk.choices[0].delta.content
    assert text == f"Hi<{RAISE}>"
    wait_for(lambda: "200 generation_failed" in steered.log)
    assert ("in forward" in steered.log, "words-from-a-prompt" in steered.log) == (True, False)
