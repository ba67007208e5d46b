"""Each request's line in the log and its share of the metrics. No body, header or query reaches either."""

import logging
import time
import traceback
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ktransformers.server.errors import Failure

if TYPE_CHECKING:
    from ktransformers.server.generation import Generation
    from ktransformers.server.metrics import Metrics

log = logging.getLogger("ktransformers.server")

_UNLOGGED = ("/health", "/metrics", "/page/")  # unless they fail


@dataclass
class Record:
    arrival: float = field(default_factory=time.perf_counter)
    status: int | None = None  # once the headers are out
    failure_code: str | None = None
    generation: "Generation | None" = None
    skipped_tools: Collection[str] = ()  # their types

    @staticmethod
    def of(scope: Scope) -> "Record":
        return scope.setdefault("ktransformers.record", Record())

    def note(self, failure: Failure) -> Failure:
        """Logs where a fault arose, but not its message, which may quote the prompt or the answer."""
        self.failure_code = failure.code
        if fault := failure.fault:
            frames = "".join(traceback.format_tb(fault.__traceback__))
            log.error("%s, whose message is kept out of the log, at:\n%s", type(fault).__name__, frames.rstrip())
        return failure


class Recorder:
    """Middleware, outside all the rest."""

    def __init__(self, app: ASGIApp, metrics: "Metrics") -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = Record.of(scope)

        async def send_and_record(message: Message) -> None:
            record.status = record.status or message["status"]
            await send(message)

        try:
            await self._app(scope, receive, send_and_record)
        finally:
            self._measure(record)
            if record.failure_code or not scope["path"].startswith(_UNLOGGED):
                log.info("%.10s %.60s %s", scope["method"], quote(scope["path"]), _outcome(record))
            record.generation = None  # the scope lives as long as its connection

    def _measure(self, record: Record) -> None:
        self._metrics.responses.labels(record.status).inc()
        if (generation := record.generation) and generation.first_token_at:
            self._metrics.first_token.observe(generation.first_token_at - record.arrival)
            if not record.failure_code:
                usage = generation.usage()
                self._metrics.prompt_tokens.inc(usage.prompt_tokens)
                self._metrics.cached_tokens.inc(usage.cached_tokens)


def _outcome(record: Record) -> str:
    if not (generation := record.generation):
        return f"{record.status} {record.failure_code or ''}".rstrip()
    usage = generation.usage()
    line = f"{record.status} {record.failure_code or '+'.join(sorted(generation.reasons))}: {usage.prompt_tokens} in"
    if not record.failure_code:
        line += f" ({usage.cached_tokens} cached)"
    line += f", {usage.output_tokens} out"
    if first := generation.first_token_at:
        line += f", first after {first - record.arrival:.2f} s"
        if generation.last_token_at > first:
            line += f", then {(usage.output_tokens - 1) / (generation.last_token_at - first):.1f} tokens/s"
    if record.skipped_tools:
        line += f", without its tools of type {quote(','.join(sorted(record.skipped_tools))[:100], safe=',')}"
    return line
