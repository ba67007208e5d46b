"""One of the soak's clients. Each of its acts checks what comes back, and raises if that is wrong."""

import json
import random
import socket
import struct
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import jsonschema
from server_process import CONTEXT, TEXT, Answer, Server
from soak_protocols import CHAT, OLLAMA, PROTOCOLS, SCHEMA, Json, Protocol, Reply, expect

# The character that brings each fault on, and words of the error that must follow.
FAULTS = {"NaN": ("\x01", "finite"), "exception": ("\x02", "injected exception"), "allocation": ("\x03", "allocate")}

_NO_TRIGGERS = {ord(character): None for character, _ in FAULTS.values()}
_DRIFT = 0.25  # of a token's probability, between a batch and a lone run. Rounding gives a few hundredths.
_HEADERS = {"Content-Type": "application/json"}
_QUESTIONS = ["What is this about?", "Go on.", "Say it more briefly.", "Übersetze das.", "これは何ですか 🤔"]


def fixed_answer(server: Server) -> Answer:
    """Its prompt is longer than a KV cache block, so that some of it may come from shared ones."""
    return server.chat([_user(f"{TEXT[:900]}\n\nWhich licence is this, and which version?")], 24)


class Refusal(Exception):
    """An error in its protocol's shape. The status is 200 if it came within a stream."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status, self.message = status, message


class Client:
    def __init__(self, server: Server, seed: str, triggers: dict[str, int], first_answer: Answer) -> None:
        self.counts: Counter[str] = Counter()
        self.drift = 0.0
        self._server, self._triggers, self._first_answer = server, triggers, first_answer
        self._random = random.Random(seed)
        self._protocol: Protocol = CHAT
        self._history: list[Json] = []
        self._acts: list[Callable[[], None]] = []

    def act(self) -> None:
        """It goes through all its acts in a random order, again and again."""
        if not self._acts:
            self._acts = [self._short, self._long, self._turn, self._turn, self._turn, self._tools, self._schema]
            self._acts += [self._short, self._choices, self._fixed, self._leave, self._bad, self._fault]
            self._random.shuffle(self._acts)
        self._protocol = self._random.choice(PROTOCOLS)
        self._acts.pop()()

    def _short(self) -> None:
        self._ask([_user(self._short_text())])
        self.counts["Short prompts"] += 1

    def _long(self) -> None:
        self._ask([_user(self._long_text())])
        self.counts["Long prompts"] += 1

    def _turn(self) -> None:
        """One chat goes on through all protocols. Now and then its last turn is edited, or it starts anew."""
        if len(self._history) >= 24 or self._random.random() < 0.2:
            del self._history[0 if len(self._history) >= 24 else -2 :]
        question = _user(self._random.choice(_QUESTIONS) if self._history else self._short_text())
        answer = self._ask([*self._history, question]).text.translate(_NO_TRIGGERS).strip() or "Yes."
        self._history += [question, {"role": "assistant", "content": answer}]
        self.counts["Turns of long chats"] += 1

    def _tools(self) -> None:
        history, fields = [_user(self._weather_question())], self._protocol.tool_fields
        reply = self._ask(history, limit=100, **fields)
        self.counts["Requests with tools"] += 1
        if reply.is_cut or (self._protocol is OLLAMA and not reply.calls):  # which cannot demand one
            return
        expect(reply.calls, f"a call was demanded, and the answer is {reply}")
        if self._protocol is not OLLAMA:
            jsonschema.validate(json.loads(reply.calls[0]), SCHEMA)
        self._ask([*history, *self._protocol.call_and_result(reply.calls[0])], tools=fields["tools"])
        self.counts["Requests with tools, whose call got its result"] += 1

    def _schema(self) -> None:
        schema = SCHEMA | {"title": str(self._random.random())}  # a new grammar each time
        reply = self._ask([_user(self._weather_question())], limit=100, **self._protocol.schema_fields(schema))
        self.counts["Requests with a schema"] += 1
        if not reply.is_cut:
            jsonschema.validate(json.loads(reply.text), SCHEMA)
            self.counts["Requests with a schema, whole and valid"] += 1

    def _choices(self) -> None:
        fields = {"n": 3, "temperature": 1, "top_p": 0.9, "logprobs": 3}
        fields |= self._random.choice([{"max_tokens": 20, "stop": "."}, {"max_tokens": 150, "ignore_eos": True}])
        events = self._server.stream("completions", prompt=self._short_text(), **fields)
        ended = [choice["index"] for _, event in events for choice in event["choices"] if choice["finish_reason"]]
        expect(sorted(ended) == [0, 1, 2], f"of three choices, {ended} have ended")
        self.counts["Completions with three choices"] += 1

    def _fixed(self) -> None:
        answer = fixed_answer(self._server)
        self.drift = max(self.drift, drift := max(answer.differences(self._first_answer)))
        expect(drift <= _DRIFT, f"a probability in the fixed answer is off by {drift:.2f}: {answer.text!r}")
        self.counts["Fixed requests among the others"] += 1

    def _leave(self) -> None:
        """In the middle of the body, while it waits, or in the middle of the answer. With a goodbye or a reset."""
        text = self._random.choice([self._short_text, self._short_text, self._long_text])()
        when = self._random.choice(["sending", "waiting", "reading", "reading"])
        is_streamed = when == "reading" or self._random.random() < 0.5
        body = json.dumps(self._protocol.body([_user(text)], 1000, 1) | {"stream": is_streamed}).encode()
        with self._server.connect() as connection:
            sent = body[: len(body) // 2] if when == "sending" else body
            connection.request("POST", self._protocol.path, sent, _HEADERS | {"Content-Length": str(len(body))})
            if self._random.random() < 0.5:
                connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            if when == "reading":
                with connection.getresponse() as response:
                    expect(response.status == 200, f"a stream has the status {response.status}")
                    response.read(self._random.randrange(2000))
            elif when == "waiting":
                connection.sock.settimeout(self._random.uniform(0.001, 1))
                with suppress(TimeoutError):
                    connection.sock.recv(1)
        self.counts["Disconnects"] += 1

    def _bad(self) -> None:
        protocol, hello = self._protocol, [_user("Hello")]
        good = protocol.body(hello, 5, 1) | {"stream": False}
        bodies = [
            good | {"stream": "yes"},
            good | protocol.body([{"role": "user", "content": 7}], 5, 1),
            good | protocol.body([_user(TEXT[: 8 * CONTEXT])], 5, 1),
            good | protocol.body(hello, 5, -1),
            good | protocol.schema_fields({"$ref": "#/nowhere"}),
            [good],
        ]
        contents = [*(json.dumps(body).encode() for body in bodies), b'{"messages": [', b"\xff\xfe", b"[" * 5000]
        refusal = self._refusal(self._send, self._random.choice(contents), is_streamed=False)
        expect(refusal.status == 400, refusal)
        self.counts["Bad requests"] += 1

    def _fault(self) -> None:
        """Somewhere in a prompt that may start like a sound one or, through `logit_bias`, in the answer."""
        fault = self._random.choice(list(FAULTS))
        (character, words), fields = FAULTS[fault], {}
        text = self._random.choice([self._short_text, self._short_text, self._long_text])()
        if self._protocol is CHAT and self._random.random() < 0.7:
            fields["logit_bias"] = {self._triggers[fault]: 100}
        else:
            place = self._random.randrange(len(text))
            text = f"{text[:place]}a{character}a{text[place:]}"  # between letters, it merges with nothing
        self.counts[f"Injected faults: {fault}"] += 1
        refusal = self._refusal(self._ask, [_user(text)], **fields)
        expect(refusal.status in (200, 502) and words in refusal.message, refusal)
        self.counts["Injected faults that got a 502, the others being streams"] += refusal.status == 502

    def _short_text(self) -> str:
        start = self._random.randrange(len(TEXT) - 300)
        return f"{TEXT[start : start + self._random.randrange(1, 300)]}\n\n{self._random.choice(_QUESTIONS)}"

    def _long_text(self) -> str:
        """Many share their start with others."""
        start = self._random.choice([0, 20_000, self._random.randrange(len(TEXT) - 7000)])
        return f"{TEXT[start : start + self._random.randrange(2000, 7000)]}\n\n{self._random.choice(_QUESTIONS)}"

    def _weather_question(self) -> str:
        return f"What is the weather in {self._random.choice(SCHEMA['properties']['city']['enum'])}, in Celsius?"

    def _ask(self, messages: list[Json], limit: int | None = None, **fields: object) -> Reply:
        is_streamed = self._random.random() < 0.5
        body = self._protocol.body(messages, limit or self._random.randrange(2, 40), self._random.choice([0, 0.7, 1]))
        reply = self._send(json.dumps(body | fields | {"stream": is_streamed}).encode(), is_streamed)
        self.counts[f"Answers of {self._protocol.path}"] += 1
        return reply

    def _send(self, body: bytes, is_streamed: bool) -> Reply:
        protocol = self._protocol
        with self._server.connect() as connection:
            connection.request("POST", protocol.path, body, _HEADERS)
            response = connection.getresponse()
            content = response.read()
        if response.status != 200:
            raise Refusal(response.status, protocol.error(json.loads(content)))
        if not is_streamed:
            return protocol.whole(json.loads(content))
        events = protocol.events(content)
        if (message := protocol.streamed_error(events)) is not None:
            raise Refusal(200, message)
        return protocol.streamed(events)

    def _refusal(self, request: Callable[..., Reply], *args: object, **kwargs: object) -> Refusal:
        try:
            reply = request(*args, **kwargs)
        except Refusal as refusal:
            return refusal
        raise ValueError(f"{self._protocol.path} should have refused {args!r:.300}, and has answered {reply}")


def _user(text: str) -> Json:
    return {"role": "user", "content": text}
