"""What /v1/chat/completions and /v1/completions share: request fields, chunks and usage. Also /v1/models."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ktransformers.chat.messages import Json
from ktransformers.chat.processor import Prompt
from ktransformers.server.bodies import Array, Object, RequestModel, UnsupportedFields
from ktransformers.server.errors import ApiError, invalid, openai_error, unsupported
from ktransformers.server.fields import OTHER_SAMPLERS, ApiRequest, Count, SamplingFields, StopStrings
from ktransformers.server.generation import ChoiceUpdate, GenerationSettings, Usage
from ktransformers.server.service import Service
from ktransformers.server.streaming import ResponseWriter, to_json

MAX_CHOICES = 128

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
_Biases = Object[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]]

# Fields of OpenAI, vLLM and llama.cpp that we do not support.
_UNSUPPORTED: UnsupportedFields = {
    "audio": ((), "only text output is supported."),
    "modalities": (([], ["text"]), "only text output is supported."),
    "moderation": ((), "there is no moderation model."),
    "store": ((False,), "completions are not stored."),
    "verbosity": (("medium",), "ask for a length in a message."),
    "web_search_options": ((), "the server does not search the web."),
    "suffix": (("",), "write the model's fill-in-the-middle tokens into the prompt."),
    "add_generation_prompt": ((True,), "send the text that you want continued to /v1/completions."),
    "continue_final_message": ((False,), "send the text that you want continued to /v1/completions."),
    "chat_template": (("",), "the model's own template is used."),
    "min_tokens": ((0,), "see ignore_eos."),
    "prompt_logprobs": ((), "only generated tokens have log-probabilities."),
    "use_beam_search": ((False,), "use n for several samples."),
    "bad_words": (([],), "use logit_bias."),
    "allowed_token_ids": ((), "use logit_bias."),
    "include_stop_str_in_output": ((False,), "the stop string is never included."),
    "skip_special_tokens": ((True,), "special tokens are always skipped; logprobs shows them."),
    **OTHER_SAMPLERS,
    **dict.fromkeys(
        (
            "grammar",
            "json_schema",
            "structured_outputs",
            *(f"guided_{x}" for x in ("choice", "grammar", "json", "regex")),
        ),
        (("",), "use response_format."),
    ),
}

_DONE = "data: [DONE]\n\n"


class _JsonSchema(RequestModel):
    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")


class _ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None
    bare_schema: dict[str, Any] = Field({"type": "object"}, alias="schema")  # llama.cpp's, beside "json_object"

    def content_schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return None if self.type == "text" else self.bare_schema
        if self.json_schema is None:
            raise invalid("response_format.json_schema", "Field required.")
        return self.json_schema.definition


class StreamOptions(RequestModel):
    unsupported_fields: ClassVar[UnsupportedFields] = {"include_obfuscation": ((False,), "a stream is not padded.")}

    include_usage: bool = False


class GenerationRequest(SamplingFields, ApiRequest):
    """Fields that cannot change the output, such as `user` and `metadata`, are ignored like unknown ones."""

    unsupported_fields = _UNSUPPORTED

    model: str = ""  # any name gets the one model, as many clients send a placeholder
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    best_of: Count = 1
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: StopStrings = Field([])
    stop_token_ids: Array[TokenId] = Field([])
    ignore_eos: bool = False
    response_format: _ResponseFormat = _ResponseFormat.model_validate({"type": "text"})
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logit_bias: _Biases = Field({})
    return_speed: bool = False  # KTransformers' own

    @abstractmethod
    def logprobs_count(self) -> int | None:
        """The value for `Request.logprobs`. The two routes have different fields for it."""

    def settings(self, service: Service) -> GenerationSettings:
        if self.best_of not in (1, self.n):
            raise unsupported("best_of", "ask for n choices with logprobs, and pick among them.")
        if max(self.stop_token_ids, default=0) >= service.engine.vocab_size:
            raise invalid("stop_token_ids", f"the model has only {service.engine.vocab_size} tokens.")
        return replace(
            self.base_settings(service, {int(token): bias for token, bias in self.logit_bias.items()}),
            stop_token_ids={*self.stop_token_ids, *(() if self.ignore_eos else service.processor.stop_token_ids)},
            choices=self.n,
            max_tokens=min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None),
            logprobs=self.logprobs_count(),
            is_streamed=self.stream,
        )

    def check_ignore_eos(self, prompt: Prompt) -> None:
        if self.ignore_eos and prompt.new_constraint():
            raise unsupported("ignore_eos", "a schema or a required tool call decides where the output ends.")


class OpenAIWriter(ResponseWriter):
    """A chunk and a full response have the same shape, except that a chat's `message` is a chunk's `delta`."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, service: Service, request: GenerationRequest) -> None:
        self._token_bytes = service.processor.token_bytes
        self._is_streamed = request.stream
        self._includes_usage = request.stream_options.include_usage or request.return_speed
        self._has_times = request.return_speed
        self._has_logprobs = request.logprobs_count() is not None
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": service.name,
            **({"usage": None} if self._includes_usage else {}),
        }

    @abstractmethod
    def choice(self, update: ChoiceUpdate) -> Json: ...

    def update(self, update: ChoiceUpdate) -> str:
        return self.chunk(self.choice(update))

    def chunk(self, choice: Json) -> str:
        return _event({**self._head, "choices": [choice]})

    def end(self, usage: Usage) -> str:
        return _event(self.full_response([], usage)) + _DONE if self._includes_usage else _DONE

    def error(self, error: ApiError) -> str:
        return _event(openai_error(error)) + _DONE

    def full_response(self, choices: Sequence[ChoiceUpdate], usage: Usage) -> Json:
        times = {"prefill_time": usage.prefill_seconds, "decode_time": usage.decode_seconds}
        return {
            **self._head,
            "choices": [self.choice(update) for update in choices],
            "usage": {
                "prompt_tokens": usage.prompt_tokens,
                "completion_tokens": usage.output_tokens,
                "total_tokens": usage.prompt_tokens + usage.output_tokens,
                "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
                "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                **(times if self._has_times else {}),
            },
        }


def _event(content: Json) -> str:
    return f"data: {to_json(content)}\n\n"


def list_models(service: Service) -> Json:
    return {"object": "list", "data": [model_entry(service, service.name)], "has_more": False}


def model_entry(service: Service, name: str) -> Json:
    if name not in (service.name, service.alias):
        raise ApiError(404, "model_not_found", f"the only model here is {service.name!r}.", "model")
    return {
        "id": service.name,
        "object": "model",
        "created": service.created,
        "owned_by": "ktransformers",
        "max_model_len": service.engine.limits.context,  # vLLM's name for it, which clients look for
        # Anthropic's API has the same route.
        "type": "model",
        "display_name": service.name,
        "created_at": datetime.fromtimestamp(service.created, timezone.utc).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": service.engine.limits.context,
    }
