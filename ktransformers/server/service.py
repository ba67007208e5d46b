"""The loaded model, as every protocol sees it."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from ktransformers.engine.batching.engine import Engine
from ktransformers.engine.batching.requests import ContextExceeded
from ktransformers.engine.chat.language import Language, Prompt
from ktransformers.engine.chat.messages import Chat
from ktransformers.engine.defaults import Defaults
from ktransformers.server.card import ModelCard
from ktransformers.server.failures import Failure, shutting_down
from ktransformers.server.generation import Generation, Settings
from ktransformers.server.metrics import Metrics


class Service:
    def __init__(self, name: str, engine: Engine, language: Language, defaults: Defaults, card: ModelCard) -> None:
        self.name, self.engine, self.language, self.defaults, self.card = name, engine, language, defaults, card
        self.created = int(time.time())
        self.metrics = Metrics(engine)
        self.is_closing = False
        self._in_flight: set[Generation] = set()
        self._idle = asyncio.Event()

    def check_health(self) -> None:
        if self.is_closing:
            raise shutting_down()
        if not self.engine.is_alive:
            raise Failure(503, "engine_stopped", "the engine has stopped. Restart the server.")

    def chat_prompt(self, chat: Chat) -> Prompt:
        """Like `text_prompt`, it renders, tokenises and compiles, so it is not for the loop."""
        stop, force_think = [*chat.stop, *self.defaults.stop_strings], chat.force_think or self.defaults.force_think
        prompt = self.language.chat(replace(chat, stop=stop, force_think=force_think))
        if len(prompt.ids) >= (context := self.engine.limits.context):
            raise ContextExceeded(len(prompt.ids), context)
        return prompt

    def text_prompt(self, prompt: str | list[int], stop: Sequence[str], schema: Mapping[str, Any] | None) -> Prompt:
        return self.language.text(prompt, [*stop, *self.defaults.stop_strings], schema)

    @asynccontextmanager
    async def generate(self, prompts: Sequence[Prompt], settings: Settings) -> AsyncIterator[Generation]:
        """Entering raises if the engine refuses the request. Leaving cancels what is left of it."""
        settings = replace(settings, max_tokens=self.defaults.capped(settings.max_tokens))
        generation = await asyncio.to_thread(Generation, prompts, settings, self.metrics, asyncio.get_running_loop())
        try:
            self.check_health()
            self.engine.submit(generation.requests)
            self._in_flight.add(generation)
            self._idle.clear()
            yield generation
        finally:
            generation.close()
            self._in_flight.discard(generation)
            if not self._in_flight:
                self._idle.set()

    async def drain(self) -> None:
        """Refuses new requests, and waits for those in flight."""
        self.is_closing = True
        if self._in_flight:
            await self._idle.wait()

    def end_requests(self) -> None:
        self.is_closing = True
        for generation in self._in_flight:
            generation.fail(shutting_down())
