"""The key, other origins, the log and the metrics."""

import re
from pathlib import Path

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.conftest import FRIEND, KEY
from tests.server.support import HELLO, assert_error, wait_for

CHAT = "/v1/chat/completions"
BODY = {"messages": HELLO, "max_tokens": 1}
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-stainless-os"}


@pytest.mark.parametrize(
    "given", ["", "Bearer", KEY, f"Basic {KEY}", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", "Bearer é"]
)
def test_the_key_guards_all_but_health(steered, given):
    headers = {"authorization": given.encode()}
    for path in (CHAT, "/v1/completions", "/v1/models", "/metrics", "/docs", "/health/", "/health/%2e%2e/metrics"):
        for method in ("GET", "POST", "OPTIONS"):
            assert_error(steered.http.request(method, path, headers=headers), 401, "invalid_api_key")
    assert steered.http.get("/health", headers=headers).status_code == 200


def test_the_client_knows_a_wrong_key(steered):
    with pytest.raises(openai.AuthenticationError):
        steered.client.with_options(api_key="wrong").models.list()


@pytest.mark.parametrize("origin", ["https://other.example", "null", "http://localhost:1", f"{FRIEND}.example"])
def test_a_page_from_elsewhere_cannot_even_post_a_form(plain, steered, origin):
    for server in (plain, steered):
        for response in (
            server.http.post(CHAT, json=BODY, headers={"origin": origin, "content-type": "text/plain"}),
            server.http.options(CHAT, headers={"origin": origin, **PREFLIGHT}),
        ):
            assert_error(response, 403, "origin_not_allowed", "--allow-origin")
            assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(("name", "status"), [("127.0.0.1", 200), ("localhost", 200), ("rebound.example", 403)])
def test_the_servers_own_origin_is_an_address_and_not_a_domain(plain, name, status):
    host = f"{name}:{plain.port}"
    assert plain.http.post(CHAT, json=BODY, headers={"host": host, "origin": f"http://{host}"}).status_code == status


def test_an_allowed_page_can_read_answers_and_errors(steered):
    keyless = {"origin": FRIEND, "authorization": ""}
    responses = [
        steered.http.options(CHAT, headers=keyless | PREFLIGHT),
        steered.http.post(CHAT, json=BODY, headers=keyless),
        *(
            steered.http.post(CHAT, json=body, headers={"origin": FRIEND})
            for body in (BODY, BODY | {"stream": True}, {})
        ),
    ]
    assert [response.status_code for response in responses] == [200, 401, 200, 200, 400]
    assert {response.headers["access-control-allow-origin"] for response in responses} == {FRIEND}


def test_the_log_has_a_line_a_request_and_nothing_of_what_was_said(steered):
    steered.http.get("/start")
    start = wait_for(lambda: steered.log.partition("/start 404 unknown_url\n")[0]).count("\n") + 1
    secret = [{"role": "user", "content": "SECRET"}]
    steered.will_say("SECRET")
    steered.chat(secret)
    steered.http.get("/health")
    steered.http.post(CHAT, content='{"SECRET')
    steered.http.post(CHAT, json={"messages": [{"role": "SECRET"}]})
    steered.http.post(
        CHAT, json={"messages": secret, "tool_choice": {"type": "function", "function": {"name": "SECRET"}}}
    )
    steered.http.get("/v1/models?key=SECRET", headers={"authorization": "Bearer SECRET"})
    steered.http.get("/%1b[2J%0aend")
    wait_for(lambda: "end 404" in steered.log)
    first, *rest = (line.split(" ", 2)[2] for line in steered.log.splitlines()[start:])
    speeds = r"first after [\d.]+ s, then [\d.]+ tokens/s"
    assert re.fullmatch(rf"POST {CHAT} 200 stop: 25 in \(\d+ cached\), 7 out, {speeds}", first)
    assert rest == [
        *(f"POST {CHAT} 400 {code}" for code in ("invalid_json", "invalid_value", "invalid_request")),
        "GET /v1/models 401 invalid_api_key",
        "GET /%1B%5B2J%0Aend 404 unknown_url",
    ]
    assert KEY not in steered.log


def test_the_metrics_count_what_usage_reports(plain):
    names = ("prompt_tokens_total", "cached_tokens_total", "generated_tokens_total", "first_token_seconds_count")
    before = [plain.metric(name) for name in names]
    usages = [plain.complete("metrics " * 20, max_tokens=5, n=2).usage for _ in range(2)]
    cached = [usage.prompt_tokens_details.cached_tokens for usage in usages]
    assert cached[0] < 8 and 128 <= cached[1] < 160
    counted = [320, sum(cached), sum(usage.completion_tokens for usage in usages), 2]
    assert [plain.metric(name) - start for name, start in zip(names, before, strict=True)] == counted
    assert 128 <= plain.metric("cache_kept_tokens") <= plain.metric("cache_capacity_tokens")


def test_every_metric_is_in_the_manual(plain):
    manual = (Path(__file__).parents[2] / "docs/server.md").read_text()
    names = {family.name for family in text_string_to_metric_families(plain.http.get("/metrics").text)}
    documented = {name.removesuffix("_total") for name in re.findall(r"`(ktransformers_\w+)", manual)}
    assert {name for name in names if not name.startswith("process_")} == documented
