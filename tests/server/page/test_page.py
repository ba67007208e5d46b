"""The chat page, in headless Chromium. It is one file, so that all its tests share a browser and a server."""

import json
import re
import shutil
from fnmatch import fnmatch
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.conftest import KEY
from tests.server.operators import RAISE, WAIT
from tests.server.page import samples
from tests.server.page.outline import commonmark, outline
from tests.server.support import PATIENCE, assert_error, wait_for

ROOT = Path(__file__).parents[3]
STATIC = ROOT / "ktransformers/server/page/static"
NAME = "workstation.test"  # the browser finds the server under it, and can look up no other name
CHAT = "**/v1/chat/completions"
KEYLESS = {"authorization": ""}
SETTINGS = json.dumps({"version": 1, "key": KEY})

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {NAME} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

STORE = """([settings, chat]) => {
  document.onvisibilitychange = null; // or the page would store its own chat as it leaves
  localStorage.setItem("ktransformers.settings", settings);
  sessionStorage.setItem("ktransformers.chat", chat);
}"""

EMPTY = """(settings) => {
  document.getElementById("new-chat").click();
  document.getElementById("draft").value = "";
  return localStorage.getItem("ktransformers.settings") === settings && !document.querySelector(":invalid");
}"""

FILL = """(form, values) => {
  for (const [name, value] of Object.entries(values)) form.elements[name].value = value;
  form.dispatchEvent(new Event("input"));
}"""

# Streams each text in pieces of `step` characters. Gives the HTML, and how many characters were drawn on the way.
RENDER = """async ([texts, step]) => {
  const { Markdown } = await import("./page/markdown.js");
  return texts.map((text) => {
    const markdown = new Markdown();
    const observer = new MutationObserver(() => {});
    observer.observe(markdown.node, { childList: true, subtree: true });
    let drawn = 0;
    for (let start = 0; start < text.length; start += step) {
      markdown.add(text.slice(start, start + step));
      markdown.draw();
      for (const { addedNodes } of observer.takeRecords()) drawn += addedNodes[0]?.textContent.length ?? 0;
    }
    markdown.end();
    markdown.draw();
    return { html: markdown.node.innerHTML, drawn };
  });
}"""


class Tab:
    """The page, as its user works it."""

    def __init__(self, page, server):
        self.page, self.server = page, server
        self.box = page.get_by_label("Message")
        self.questions, self.answers = page.locator(".question"), page.locator(".answer")
        self.problem, self.note = page.locator("#problem"), page.locator(".note").last

    def open(self, url=None, settings=SETTINGS, chat=""):
        """Loads it, with these in its storage."""
        url = url or self.server.url
        if not self.page.url.startswith(url):
            self.page.goto(f"{url}/page/icon.svg")
        self.page.evaluate(STORE, [settings, chat])
        self.page.goto(url)
        return self

    def fresh(self):
        """As `open`, but a page that has the default settings is only emptied, which takes far less time."""
        if not (self.page.url.startswith(self.server.url) and self.page.evaluate(EMPTY, SETTINGS)):
            self.open()
        return self

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def say(self, text):
        """Gives the request's body."""
        self.box.fill(text)
        with self.page.expect_request(CHAT) as request:
            self.box.press("Enter")
        return request.value.post_data_json

    def chat(self, text, *answer):
        self.server.will_say(*answer)
        body = self.say(text)
        expect(self.note).to_contain_text("first after")
        expect(self.button("Send")).to_be_visible()
        return body

    def set(self, **values):
        self.button("Settings").click()
        self.page.get_by_role("dialog").locator("form").evaluate(FILL, values)
        self.button("Done").click()

    def render(self, texts, step=10**9):
        return self.page.evaluate(RENDER, [texts, step])

    def paste(self):
        self.box.fill("")
        self.box.press("ControlOrMeta+v")
        return self.box.input_value()


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=FLAGS) as browser:
        yield browser


@pytest.fixture(scope="module")
def page(browser):
    return browser.new_page(viewport={"width": 600, "height": 400}, reduced_motion="reduce")  # little to paint


@pytest.fixture
def tab(page, steered):
    """No test may end with an uncaught error, or with anything that the content security policy had to stop."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda message: re.search("Security Policy|Trusted", message.text) and faults.append(message),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    yield Tab(page, steered)
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    page.unroute_all()
    assert not faults


def test_only_the_pages_own_files_need_no_key(steered):
    for path in ("/", *(f"/page/{file.name}" for file in STATIC.iterdir() if file.suffix != ".html")):
        got, head = (steered.http.request(method, path, headers=KEYLESS) for method in ("GET", "HEAD"))
        assert got.content == (STATIC / (Path(path).name or "index.html")).read_bytes()
        assert (head.status_code, head.content, head.headers["content-length"]) == (200, b"", str(len(got.content)))
        assert (got.headers["x-content-type-options"], got.headers["x-frame-options"]) == ("nosniff", "DENY")
        assert {"default-src 'none'", "script-src 'self'"} < set(got.headers["content-security-policy"].split("; "))
        assert_error(steered.http.post(path, headers=KEYLESS), 401, "invalid_api_key")
    for path in ("/page/", "/page/other.js", "/page/%2e%2e/__init__.py", "/page/%2e%2e/metrics", "/web/other"):
        assert_error(steered.http.get(path, headers=KEYLESS), 401, "invalid_api_key")
        assert_error(steered.http.get(path), 404, "unknown_url")


@pytest.mark.parametrize("path", ["/web", "/web/", "/web/index.html"])
def test_ktransformers_addresses_lead_to_it(steered, path):
    response = steered.http.get(path, headers=KEYLESS, follow_redirects=True)
    assert (response.status_code, response.url.path) == (200, "/")


@pytest.mark.parametrize(("name", "status"), [("[::1]", 200), ("localhost", 200), (NAME, 403)])
def test_its_origin_is_the_servers_own_over_tls_too(steered, name, status):
    headers = {"host": f"{name}:8443", "origin": f"https://{name}:8443"}
    assert steered.http.get("/v1/models", headers=headers).status_code == status


def test_its_files_are_package_data():
    patterns = json.loads(re.search(r"^ktransformers = (\[.*\])$", (ROOT / "pyproject.toml").read_text(), re.M)[1])
    for file in STATIC.iterdir():
        assert any(fnmatch(file.relative_to(ROOT / "ktransformers"), pattern) for pattern in patterns)


def test_tokens_a_second_count_from_the_first_token_to_the_last(tab):
    summaries = tab.fresh().page.evaluate("""async () => {
      const { Meter } = await import("./page/meter.js");
      const times = [1000, 3500, 4000, 7500];
      performance.now = () => times.shift();
      const meter = new Meter();
      for (const finish_reason of [null, null, "length"]) meter.note({ choices: [{ finish_reason }], usage: null });
      meter.note({ choices: [], usage: { completion_tokens: 51, total_tokens: 60 } });
      delete performance.now;
      return [meter.summary(51, 60), meter.summary(99, 60), meter.summary(99, 512)];
    }""")
    limits = ("cut off by Max tokens", "the context is full", "cut off by the server's limit")
    assert summaries == [f"51 tokens · 12.5 tokens/s · first after 2.5 s · {limit}" for limit in limits]


def test_reasoning_is_open_until_the_answer_begins(tab):
    fold = tab.fresh().page.locator("details")
    tab.server.will_say("<think>*Hm*", WAIT, "</think>Yes")
    with tab.server.holding():
        tab.say("Hi")
        expect(fold.locator("em")).to_be_visible()
        expect(fold.locator("summary")).to_have_text("Thinking")
    expect(tab.answers).to_have_text("Yes")
    expect(fold.locator("em")).to_be_hidden()
    fold.get_by_text("Reasoning").press("Enter")
    expect(fold.locator("em")).to_be_visible()


def test_half_streamed_code_can_be_copied_and_stopped_and_regenerated(tab):
    tab.fresh().server.will_say("```sh\nls\n\tx", WAIT, "never")
    cancelled = tab.server.metric("choices_total", reason="cancelled")
    with tab.server.holding():
        body = tab.say("Hi")
        expect(tab.answers.locator("pre")).to_contain_text(f"<{WAIT}>")
        tab.button("Copy").click()
        expect(tab.button("Copied")).to_be_visible()
        assert tab.paste() == f"ls\n\tx<{WAIT}>"
        tab.box.press("Enter")  # sends nothing while an answer is running
        tab.button("Stop").click()
        expect(tab.note).to_have_text("Stopped")
        wait_for(lambda: "disconnected" in tab.server.log.splitlines()[-1])
    wait_for(lambda: tab.server.metric("choices_total", reason="cancelled") == cancelled + 1)
    expect(tab.answers.locator("pre")).to_have_text(f"ls x<{WAIT}>")

    tab.server.will_say("Again")
    with tab.page.expect_request(CHAT) as request:
        tab.button("Regenerate").click()
    assert request.value.post_data_json == body
    expect(tab.answers).to_have_text(["Again"])


@pytest.mark.full
def test_a_new_chat_ends_the_running_answer_and_forgets_it(tab):
    tab.fresh().server.will_say("Old", WAIT)
    with tab.server.holding():
        tab.say("One")
        expect(tab.answers).to_contain_text("Old")
        tab.button("New chat").click()
        expect(tab.button("Send")).to_be_visible()
    wait_for(lambda: tab.server.metric("running") == 0)
    assert tab.chat("Two", "New")["messages"] == [{"role": "user", "content": "Two"}]
    expect(tab.answers).to_have_text(["New"])


def test_keys_that_do_not_send(tab):
    tab.fresh().box.press("Enter")
    tab.box.fill("a")
    tab.box.press("Shift+Enter")
    for composing in ({"isComposing": True}, {"keyCode": 229}):
        tab.box.dispatch_event("keydown", {"key": "Enter", **composing})
    expect(tab.box).to_have_value("a\n")
    expect(tab.questions).to_have_count(0)


def test_escape_before_the_first_token_gives_the_message_back(tab):
    tab.fresh().page.route(CHAT, lambda route: None)
    tab.say("First")
    tab.box.fill("Second")
    tab.box.press("Escape")
    expect(tab.box).to_have_value("First\n\nSecond")
    expect(tab.questions).to_have_count(0)
    expect(tab.problem).to_be_hidden()


def test_errors_are_shown_and_lose_no_text(tab):
    tab.fresh().say("x" * 600)
    expect(tab.problem).to_contain_text("512")
    expect(tab.box).to_have_value("x" * 600)

    tab.server.will_say("Half", RAISE)
    tab.say("Hi")
    expect(tab.page.locator(".turn .error")).to_contain_text("generation failed: RuntimeError")
    expect(tab.problem).to_be_hidden()

    for failure, words in (
        (lambda route: route.abort(), "cannot be reached"),
        (lambda route: route.fulfill(status=502, body="<h1>A proxy</h1>"), "502 Bad Gateway"),
        (lambda route: route.fulfill(body=": keep-alive\n\ndata: {"), "connection broke"),
    ):
        tab.page.route(CHAT, failure)
        tab.button("Regenerate").click()
        expect(tab.problem).to_contain_text(words)
        expect(tab.answers).to_contain_text(["Half"])


def test_markdown_is_as_markdown_its_whole_and_streamed(tab):
    references = {text: text for text in samples.AS_COMMONMARK} | samples.DIFFERENT
    tab.fresh()
    for step in (10**9, 7, 1):
        for reference, result in zip(references.values(), tab.render(list(references), step), strict=True):
            assert outline(result["html"]) == commonmark(reference)


def test_bold_chinese_ends_at_its_punctuation(tab):
    [result] = tab.fresh().render(["**注意：**这是"])  # noqa: RUF001
    assert outline(result["html"]) == "⟦p⟧⟦strong⟧注意：⟦/strong⟧这是⟦/p⟧"  # noqa: RUF001


def test_streaming_draws_each_line_a_few_times_however_long_its_block(tab):
    blocks = {"```\n": "let x = 1;\n", "": "- an *item*\n", "a|b\n-|-\n": "one|two\n", "> ": "Some text.\n>\n> "}
    texts = [start + line * 100 for start, line in blocks.items()]
    for text, result in zip(texts, tab.fresh().render(texts, step=5), strict=True):
        assert len(text) / 2 < result["drawn"] < 8 * len(text)


@pytest.mark.parametrize("count", [500, pytest.param(100_000, marks=pytest.mark.full)])
def test_pathological_markdown_gives_a_shallow_tree(tab, count):
    """At the larger count, quadratic work would be a hang."""
    depths = tab.fresh().page.evaluate(
        """async ([cases, count]) => {
          const { Markdown } = await import("./page/markdown.js");
          const depth = (node) => 1 + [...node.children].reduce((most, child) => Math.max(most, depth(child)), 0);
          return cases.map(([before, unit, after]) => {
            const markdown = new Markdown();
            markdown.add(`${before}${unit.repeat(count)}${after}\\n`);
            markdown.draw();
            return depth(markdown.node);
          });
        }""",
        [samples.PATHOLOGICAL, count],
    )
    assert max(depths) < 100


def test_settings_and_history_reach_the_server_and_outlast_a_reload(tab):
    numbers = {"temperature": 0, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 7, "max_tokens": 16}
    numbers |= {"repetition_penalty": 1.1, "presence_penalty": -0.5}
    tab.fresh().set(system="Be brief.", reasoning_effort="low", **numbers)
    tab.chat("One", "a</think>b")
    tab.box.fill("unsent")
    tab.page.reload()
    expect(tab.box).to_have_value("unsent")
    expect(tab.answers).to_have_text("b")

    body = tab.chat("Two", "c" * 20)
    assert body.items() >= (numbers | {"reasoning_effort": "low"}).items()
    assert body["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "One"},
        {"role": "assistant", "content": "b", "reasoning_content": "a"},
        {"role": "user", "content": "Two"},
    ]
    expect(tab.note).to_contain_text("cut off by Max tokens")


def test_a_first_visit_asks_for_the_key_and_chats(tab):
    tab.open(settings="")
    key = tab.page.get_by_label("API key")
    for complaint, typed in (("needs its API key", "wrong"), ("refused this key", f" {KEY} ")):
        expect(tab.page.get_by_role("alert")).to_contain_text(complaint)
        expect(key).to_be_focused()
        tab.page.keyboard.insert_text(typed)
        tab.page.keyboard.press("Enter")
    expect(tab.page).to_have_title("maker/tiny")

    body = tab.chat("Hi", "**Grüß** 🌍")
    assert body.keys() == {"messages", "stream", "stream_options"}
    expect(tab.answers.locator("strong")).to_have_text("Grüß")
    expect(tab.answers).to_have_text("Grüß 🌍")
    expect(tab.note).to_have_text(re.compile(r"^16 tokens · ([\d.]+ tokens/s · )?first after [\d.]+ s$"))
    expect(tab.box).to_be_focused()
    expect(tab.box).to_be_empty()


def test_text_stays_text(tab):
    turn = dict.fromkeys(("question", "reasoning", "answer", "note", "error"), samples.HOSTILE)
    tab.open(chat=json.dumps({"version": 1, "turns": [turn]}))
    expect(tab.questions).to_have_text(samples.HOSTILE)
    expect(tab.answers).to_contain_text(samples.HOSTILE.splitlines()[0])
    expect(tab.page.locator("#turns :is(script, img, iframe, style, [onclick])")).to_have_count(0)
    links = tab.answers.locator("a").evaluate_all("links => links.map((link) => [link.origin, link.rel])")
    assert links == [["https://a.example", "noopener noreferrer"]] * 2


def test_storage_of_version_1_opens(tab):
    """These records stand for what users have stored. They must never change."""
    tab.open(
        settings=f'{{"version":1,"system":"S","temperature":"0.5","key":"{KEY}","theme":"dark"}}',
        chat='{"version":1,"draft":"D","turns":[{"question":"Q","reasoning":"R","answer":"A","note":"N","error":"E"}]}',
    )
    expect(tab.page.locator(".turn")).to_have_text("QReasoningRAECopyRegenerateN")
    expect(tab.box).to_have_value("D")
    tab.page.route(CHAT, lambda route: route.abort())
    body = tab.say("Hi")
    assert (body["temperature"], body["messages"][0]["content"]) == (0.5, "S")
    expect(tab.page.locator("html")).to_have_css("color-scheme", "dark")


@pytest.mark.parametrize(
    "damaged",
    [
        '{"version":1,"turns":[null,7,{"question":{}}],"draft":[],"system":{},"top_p":"9","theme":"x","key":"é"}',
        *(
            pytest.param(each, marks=pytest.mark.full)
            for each in ("{", "null", '{"version":1,"turns":7}', '{"version":2,"system":"S","draft":"D"}')
        ),
    ],
)
def test_damaged_storage_counts_as_none(tab, damaged):
    tab.open(settings=damaged, chat=damaged).page.get_by_label("API key").fill(KEY)
    tab.button("Done").click()
    tab.page.route(CHAT, lambda route: route.abort())
    body = tab.say("Hi")
    assert (len(body), body["messages"]) == (3, [{"role": "user", "content": "Hi"}])


@pytest.mark.full
def test_the_theme_follows_the_system_unless_it_is_set(tab):
    def is_dark():
        colour = tab.page.evaluate("getComputedStyle(document.body).backgroundColor")
        return max(map(int, re.findall(r"\d+", colour))) < 64

    tab.fresh()
    assert not is_dark()
    tab.page.emulate_media(color_scheme="dark")
    assert is_dark()
    tab.set(theme="light")
    assert not is_dark()
    tab.page.emulate_media(color_scheme="light")


@pytest.mark.full
def test_on_a_phone_nothing_is_too_wide_and_enter_breaks_the_line(browser, steered):
    turn = {"question": "x" * 300, "answer": f"{samples.ANSWER}\n\n{'y' * 300}\n\n{'|wide' * 30}\n{'|-' * 30}"}
    with browser.new_page(viewport={"width": 320, "height": 600}, is_mobile=True, has_touch=True) as page:
        tab = Tab(page, steered).open(chat=json.dumps({"version": 1, "turns": [turn]}))
        expect(tab.button("Regenerate")).to_be_in_viewport()
        for part in page.locator("html, main").all():
            assert part.evaluate("part => part.scrollWidth") == 320
        tab.button("New chat").tap()
        tab.box.fill("a")
        tab.box.press("Enter")
        expect(tab.box).to_have_value("a\n")
        steered.will_say("Yes")
        tab.button("Send").tap()
        expect(tab.answers).to_have_text("Yes")
        expect(tab.note).to_contain_text("first after")


@pytest.mark.full
def test_the_view_follows_the_answer_until_the_reader_scrolls_away(tab):
    tab.fresh().server.will_say("a\n\n" * 12, WAIT, "\n\nend")
    with tab.server.holding():
        tab.say("Hi")
        expect(tab.answers.get_by_text(f"<{WAIT}>")).to_be_in_viewport()
        expect(tab.questions).not_to_be_in_viewport()
        tab.questions.scroll_into_view_if_needed()
    expect(tab.note).to_contain_text("first after")
    expect(tab.questions).to_be_in_viewport()


@pytest.mark.full
def test_a_mistyped_number_is_not_taken_for_blank(tab):
    tab.fresh().button("Settings").click()
    field = tab.page.get_by_label("Temperature")
    field.press_sequentially("1e")
    field.press("Escape")
    tab.box.fill("Hi")
    tab.box.press("Enter")
    expect(field).to_be_focused()
    expect(tab.questions).to_have_count(0)


def test_it_waits_for_the_model_to_load(tab):
    loading = {"error": {"code": "model_loading", "message": "the model is loading."}}
    tab.page.route("**/v1/models", lambda route: route.fulfill(status=503, json=loading))
    tab.open()
    expect(tab.problem).to_have_text("The model is still loading.")
    tab.page.unroute("**/v1/models")
    expect(tab.page).to_have_title("maker/tiny")
    expect(tab.problem).to_have_text("")


def test_under_a_host_name_it_loads_and_says_what_to_do(tab):
    url = f"http://{NAME}:{tab.server.port}"
    tab.open(url, chat=json.dumps({"version": 1, "turns": [{"question": "Hi", "answer": "*Yes*"}]})).say("Hi")
    expect(tab.problem).to_contain_text(f"--allow-origin {url},")
    expect(tab.box).to_have_value("Hi")

    assert tab.page.evaluate("navigator.clipboard") is None  # as on any other machine, without TLS
    tab.button("Copy").click()
    expect(tab.button("Copied")).to_be_focused()
    assert tab.paste() == "*Yes*"
