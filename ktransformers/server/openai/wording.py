"""What the answers of both completion routes share: the envelope, usage and errors."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from ktransformers.server.failures import Failure
from ktransformers.server.generation import Update, Usage
from ktransformers.server.openai.request import GenerationRequest
from ktransformers.server.replies import to_json
from ktransformers.server.service import Service

Json = dict[str, Any]

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_DONE = "data: [DONE]\n\n"


def error_body(failure: Failure) -> Json:
    kind = "server_error" if failure.status >= 500 else _ERROR_TYPES.get(failure.status, "invalid_request_error")
    return {"error": {"message": str(failure), "type": kind, "param": failure.field, "code": failure.code}}


def finite(logprob: float | None) -> float:
    """JSON has no infinity, so OpenAI writes -9999 for a token that cannot come."""
    return logprob if logprob is not None and logprob > -9999 else -9999.0


def spelled(token: bytes) -> str:
    """Parts of a character are written as escapes, which keeps such tokens apart."""
    return token.decode(errors="backslashreplace")


class OpenAIWording(ABC):
    """A choice looks the same in a chunk as in a whole answer, but for the name of a chat's message."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, service: Service, request: GenerationRequest) -> None:
        self._token_bytes = service.language.token_bytes
        self._is_streamed = request.stream
        self._includes_usage = request.stream_options.include_usage
        self._has_logprobs = request.likeliest() is not None
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": service.name,
            **({"usage": None} if self._includes_usage else {}),
        }

    @abstractmethod
    def choice(self, update: Update) -> Json: ...

    def update(self, update: Update) -> str:
        return self.chunk(self.choice(update))

    def chunk(self, choice: Json) -> str:
        return _event({**self._head, "choices": [choice]})

    def end(self, usage: Usage) -> str:
        return _event(self.whole([], usage)) + _DONE if self._includes_usage else _DONE

    def failure(self, failure: Failure) -> str:
        return _event(error_body(failure)) + _DONE

    def whole(self, choices: Sequence[Update], usage: Usage) -> Json:
        return {
            **self._head,
            "choices": [self.choice(update) for update in choices],
            "usage": {
                "prompt_tokens": usage.prompt_tokens,
                "completion_tokens": usage.new_tokens,
                "total_tokens": usage.prompt_tokens + usage.new_tokens,
                "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
                "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            },
        }


def _event(content: Json) -> str:
    return f"data: {to_json(content)}\n\n"
