"""A multi-turn chat with one user, as in `ktransformers chat`. It steps the scheduler on the calling thread."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ktransformers.chat.detokenizer import Detokenizer
from ktransformers.chat.messages import Chat, ContentDelta, Delta, Message, ReasoningDelta
from ktransformers.chat.processor import ChatProcessor
from ktransformers.engine.defaults import RequestDefaults
from ktransformers.engine.requests import Request, RequestResult, Token
from ktransformers.engine.scheduler import Scheduler


@dataclass(frozen=True)
class ChatTurn:
    text: str  # as it was shown
    result: RequestResult
    prompt_tokens: int  # without those that came from the prefix cache
    prefill_seconds: float
    decode_seconds: float  # for all output tokens but the first, which comes from the prefill


class Conversation:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        defaults: RequestDefaults,
        *,
        system: str | None = None,
        max_context: int | None = None,
        chunk_size: int | None = None,
    ) -> None:
        self.defaults = defaults
        self._start = [Message("system", system)] if system else []
        self.messages = self._start
        self._scheduler = Scheduler(model, max_context=max_context, chunk_size=chunk_size, max_running=1)
        sizes = self._scheduler.vocab_size, self._scheduler.limits.context
        self._processor = ChatProcessor(tokenizer, defaults.stop_token_ids, *sizes, defaults.template_kwargs)
        self._decoding: Request | None = None  # set once its prefill is done

    def clear(self) -> None:
        self.messages = self._start
        self._scheduler.reset()

    def stop(self) -> bool:
        """Ends the reply after the next token, and keeps it in the history. Returns False during the prefill."""
        if request := self._decoding:
            request.cancelled.set()
        return request is not None

    def reply(self, message: str, on_text: Callable[[str], None]) -> ChatTurn:
        """Streams the reply to `on_text`. If this raises, the history is unchanged."""
        messages, defaults = [*self.messages, Message("user", message)], self.defaults
        prompt = self._processor.chat_prompt(
            Chat(messages, stop=defaults.stop_strings, force_think=defaults.force_think)
        )
        listener = _TurnListener(prompt.new_detokenizer(), on_text)
        request = Request(
            prompt.ids,
            listener,
            defaults.sampling(),
            max_tokens=defaults.max_tokens,
            stop_token_ids=self._processor.stop_token_ids,
        )
        started = time.perf_counter()
        result = self._run(request, listener)
        if result.error:
            raise result.error
        listener.finish()
        self.messages = [*messages, Message("assistant", listener.content, reasoning=listener.reasoning or None)]
        first, last = listener.times[0], listener.times[-1]
        return ChatTurn(listener.shown, result, len(prompt.ids) - result.cached_tokens, first - started, last - first)

    def _run(self, request: Request, listener: "_TurnListener") -> RequestResult:
        sequence = self._scheduler.prepare(request)
        try:
            self._scheduler.waiting.append(sequence)
            while listener.result is None:
                self._scheduler.step()
                self._decoding = request if listener.times else None
        except BaseException:  # Ctrl-C may come anywhere
            self._scheduler.reset()
            raise
        finally:
            self._decoding = None
        return listener.result


class _TurnListener:
    """Times the tokens and shows their text, with any reasoning between <think> and </think>."""

    def __init__(self, detokenizer: Detokenizer, on_text: Callable[[str], None]) -> None:
        self.content = self.reasoning = self.shown = ""
        self.times: list[float] = []
        self.result: RequestResult | None = None
        self._detokenizer, self._on_text = detokenizer, on_text
        self._is_reasoning = False

    def on_token(self, token: Token) -> bool:
        self.times.append(time.perf_counter())
        self._take(self._detokenizer.feed(token.id))
        return self._detokenizer.is_stopped

    def on_finish(self, result: RequestResult) -> None:
        if len(self.times) < result.output_tokens:  # the stop token
            self.times.append(time.perf_counter())
        self.result = result

    def finish(self) -> None:
        self._take(self._detokenizer.finish())
        self._show("", is_reasoning=False)

    def _take(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            if isinstance(delta, ReasoningDelta):
                self.reasoning += delta.text
                self._show(delta.text, is_reasoning=True)
            elif isinstance(delta, ContentDelta):
                self.content += delta.text
                self._show(delta.text, is_reasoning=False)

    def _show(self, text: str, is_reasoning: bool) -> None:
        if is_reasoning != self._is_reasoning:
            text = ("<think>\n" if is_reasoning else "\n</think>\n\n") + text
        self._is_reasoning = is_reasoning
        self.shown += text
        self._on_text(text)
