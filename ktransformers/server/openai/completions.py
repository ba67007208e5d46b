"""OpenAI's /v1/completions: continues text or token ids, without a chat template."""

import codecs
from collections import defaultdict
from typing import Annotated, Any

from fastapi import Response
from pydantic import PlainValidator

from ktransformers.chat.messages import ContentDelta, Json
from ktransformers.server.errors import invalid, unsupported
from ktransformers.server.fields import TopLogprobs
from ktransformers.server.generation import ChoiceUpdate, GenerationSettings
from ktransformers.server.openai.common import MAX_CHOICES, GenerationRequest, OpenAIWriter
from ktransformers.server.service import Service
from ktransformers.server.streaming import GenerationResponse, finite_logprob, token_text


def _is_prompt(given: Any) -> bool:
    if isinstance(given, list):
        return all(type(token) is int and 0 <= token < 2**31 for token in given)
    return isinstance(given, str)


def _as_prompts(given: Any) -> list[str | list[int]]:
    if _is_prompt(given):
        return [given]
    if isinstance(given, list) and all(map(_is_prompt, given)):
        return given
    raise ValueError("Input should be a string, a list of token ids, or a list of either")


class CompletionRequest(GenerationRequest):
    prompt: Annotated[list[str | list[int]], PlainValidator(_as_prompts)]
    logprobs: TopLogprobs | None = None
    echo: bool = False

    def logprobs_count(self) -> int | None:
        return self.logprobs

    def respond(self, service: Service) -> Response:
        settings, schema = self.settings(service), self.response_format.content_schema()
        prompts = [service.text_prompt(prompt, self.stop, schema) for prompt in self.prompt]
        self.check_ignore_eos(prompts[0])
        return GenerationResponse(service, prompts, settings, CompletionWriter(service, self))

    def settings(self, service: Service) -> GenerationSettings:
        if (choices := len(self.prompt) * self.n) > MAX_CHOICES:
            raise invalid("prompt", f"these prompts would have {choices} choices, and the limit is {MAX_CHOICES}.")
        if self.echo and self.logprobs is not None:
            raise unsupported("echo", "with logprobs, it needs the prompt's logprobs, which are not computed.")
        return super().settings(service)


class CompletionWriter(OpenAIWriter):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, request: CompletionRequest) -> None:
        super().__init__(service, request)
        echoed = request.prompt if request.echo else []
        texts = [prompt if isinstance(prompt, str) else service.processor.decode(prompt) for prompt in echoed]
        self._echoes = dict(enumerate(text for text in texts for _ in range(request.n)))  # until they are sent
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)

    def choice(self, update: ChoiceUpdate) -> Json:
        text = "".join(delta.text for delta in update.deltas if isinstance(delta, ContentDelta))
        return {
            "index": update.choice,
            "text": self._echoes.pop(update.choice, "") + text,
            "logprobs": self._logprobs(update) if self._has_logprobs else None,
            "finish_reason": update.finish_reason,
        }

    def _logprobs(self, update: ChoiceUpdate) -> Json:
        contents = [self._token_bytes(token.id) for token in update.tokens]
        candidates = [(*token.top_logprobs, (token.id, token.logprob)) for token in update.tokens]
        return {
            "tokens": [token_text(content) for content in contents],
            "token_logprobs": [finite_logprob(token.logprob) for token in update.tokens],
            "top_logprobs": [
                {token_text(self._token_bytes(id_)): finite_logprob(lp) for id_, lp in each} for each in candidates
            ],
            "text_offset": [self._offsets[update.choice].place(content) for content in contents],
        }


class _Offsets:
    """Where each token of one choice starts in its text, in characters."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._length = 0

    def place(self, token: bytes) -> int:
        start = self._length
        self._length += len(self._decoder.decode(token))
        return start
