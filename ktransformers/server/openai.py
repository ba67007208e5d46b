"""OpenAI's /v1/chat/completions, /v1/completions and /v1/models."""

import codecs
import secrets
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Response
from pydantic import AliasChoices, BeforeValidator, Field, PlainValidator

from ktransformers.chat.messages import (
    ArgumentsDelta,
    Chat,
    ContentDelta,
    Delta,
    Json,
    Message,
    ReasoningDelta,
    Tool,
    ToolCall,
    ToolCallStart,
)
from ktransformers.chat.processor import Prompt
from ktransformers.chat.reasoning import Effort, thinking_kwargs, with_thinking_switches
from ktransformers.engine.requests import Token
from ktransformers.server.bodies import Array, Object, RequestModel, UnsupportedFields, by_type
from ktransformers.server.errors import ApiError, invalid, openai_error, unsupported
from ktransformers.server.fields import (
    ONLY_TEXT,
    OTHER_SAMPLER,
    ApiRequest,
    Count,
    Function,
    FunctionTool,
    Name,
    Parts,
    SamplingFields,
    StopStrings,
    Text,
    TopLogprobs,
    filter_tools,
    if_string,
    join_parts,
    logprobs_count,
    tool_output,
)
from ktransformers.server.generation import ChoiceUpdate, GenerationSettings, Usage
from ktransformers.server.service import Service
from ktransformers.server.streaming import GenerationResponse, ResponseWriter, to_json

_MAX_CHOICES = 128

_TokenId = Annotated[int, Field(ge=0, lt=2**31)]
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
    "typical_p": ((1,), OTHER_SAMPLER),
    "mirostat": ((0,), OTHER_SAMPLER),
    **dict.fromkeys(("grammar", "json_schema", "structured_outputs"), (("",), "use response_format.")),
    **{f"guided_{kind}": (("",), "use response_format.") for kind in ("choice", "grammar", "json", "regex")},
}

_ROLES: dict[str, Any] = {"developer": "system", "function": "tool"}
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


class _GenerationRequest(SamplingFields, ApiRequest):
    """Fields that cannot change the output, such as `user` and `metadata`, are ignored like unknown ones."""

    unsupported_fields = _UNSUPPORTED

    model: str = ""  # any name gets the one model, as many clients send a placeholder
    n: int = Field(1, ge=1, le=_MAX_CHOICES)
    best_of: Count = 1
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: StopStrings = Field([])
    stop_token_ids: Array[_TokenId] = Field([])
    ignore_eos: bool = False
    response_format: _ResponseFormat = _ResponseFormat.model_validate({"type": "text"})
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logit_bias: _Biases = Field({})
    return_speed: bool = False  # KTransformers' own

    def settings(self, service: Service, logprobs: int | None) -> GenerationSettings:
        if self.best_of not in (1, self.n):
            raise unsupported("best_of", "ask for n choices with logprobs, and pick among them.")
        if max(self.stop_token_ids, default=0) >= service.engine.vocab_size:
            raise invalid("stop_token_ids", f"the model has only {service.engine.vocab_size} tokens.")
        return replace(
            self.base_settings(service, {int(token): bias for token, bias in self.logit_bias.items()}),
            stop_token_ids={*self.stop_token_ids, *(() if self.ignore_eos else service.processor.stop_token_ids)},
            choices=self.n,
            max_tokens=min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None),
            logprobs=logprobs,
            is_streamed=self.stream,
        )

    def check_ignore_eos(self, prompt: Prompt) -> None:
        if self.ignore_eos and prompt.new_constraint():
            raise unsupported("ignore_eos", "a schema or a required tool call decides where the output ends.")


class _OpenAIWriter(ResponseWriter):
    """A chunk and a full response have the same shape, except that a chat's `message` is a chunk's `delta`."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, service: Service, request: _GenerationRequest, has_logprobs: bool) -> None:
        self._token_bytes = service.processor.token_bytes
        self._is_streamed = request.stream
        self._includes_usage = request.stream_options.include_usage or request.return_speed
        self._has_times = request.return_speed
        self._has_logprobs = has_logprobs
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


def _function_call_as_tool_choice(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else {"type": "function", "function": choice}


class _FunctionCall(RequestModel):
    name: Name
    arguments: str = "{}"


class _ToolCall(RequestModel):
    type: Literal["function"] = "function"
    id: str
    function: _FunctionCall


class _Message(RequestModel):
    unsupported_fields: ClassVar[UnsupportedFields] = {"audio": ((), f"{ONLY_TEXT}.")}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Parts[Annotated[Text, by_type({"text": Text, "refusal": Text}, ONLY_TEXT)]] | None = None
    name: str | None = None
    refusal: str = ""
    reasoning: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Array[_ToolCall] = Field([])
    function_call: _FunctionCall | None = None
    tool_call_id: str | None = None

    def text(self, path: str) -> str:
        if self.content is None and self.role not in ("assistant", "function"):
            raise invalid(f"{path}.content", "Field required.")
        join = tool_output if self.role in ("tool", "function") else join_parts
        return join(self.content or ()) + self.refusal


class _AllowedTools(RequestModel):
    mode: Literal["auto", "required"]
    tools: Array[FunctionTool]


class _ToolChoice(RequestModel):
    type: Literal["auto", "none", "required", "function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: _AllowedTools | None = None


class ChatCompletionRequest(_GenerationRequest):
    messages: Array[_Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Array[FunctionTool] = Field([])
    tool_choice: Annotated[_ToolChoice, if_string(lambda mode: {"type": mode})] | None = None
    parallel_tool_calls: bool = True
    functions: Array[Function] = Field([])
    function_call: Annotated[_ToolChoice, BeforeValidator(_function_call_as_tool_choice)] | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    echo: bool = False

    def respond(self, service: Service) -> Response:
        settings = self.settings(service, logprobs_count(self.logprobs, self.top_logprobs))
        prompt = service.chat_prompt(self.to_chat())
        self.check_ignore_eos(prompt)
        return GenerationResponse(service, [prompt], settings, _ChatCompletionWriter(service, self))

    def to_chat(self) -> Chat:
        if self.echo:
            raise unsupported("echo", "only /v1/completions has it.")
        tools, tool_choice, required_tool = self._tools()
        return Chat(
            list(self._history()),
            tools,
            tool_choice,
            required_tool,
            parallel_tool_calls=self.parallel_tool_calls and not self.functions,
            schema=self.response_format.content_schema(),
            stop=self.stop,
            template_kwargs=thinking_kwargs(self.reasoning_effort) | with_thinking_switches(self.chat_template_kwargs),
        )

    def _history(self) -> Iterator[Message]:
        legacy_id = None  # `function` messages answer the last `function_call`; neither has an id
        for index, message in enumerate(self.messages):
            path = f"messages[{index}]"
            calls = [ToolCall(call.id, call.function.name, call.function.arguments) for call in message.tool_calls]
            if function := message.function_call:
                calls.append(ToolCall(legacy_id := f"call_{index}", function.name, function.arguments))
            if calls and message.role != "assistant":
                raise invalid(path, "only an assistant message can have tool calls.")
            call_id = legacy_id if message.role == "function" else message.tool_call_id
            role = _ROLES.get(message.role, message.role)
            yield Message(role, message.text(path), message.name, message.reasoning, calls, call_id)

    def _tools(self) -> tuple[list[Tool], Literal["auto", "none", "required"], str | None]:
        if self.functions and self.tools:
            raise invalid("functions", "give either tools or functions.")
        if self.function_call and self.tool_choice:
            raise invalid("function_call", "give either tool_choice or function_call.")
        tools = [function.tool() for function in self.functions or [tool.function for tool in self.tools]]
        match self.tool_choice or self.function_call or _ToolChoice(type="auto"):
            case _ToolChoice(type="auto" | "none" | "required" as mode):
                return tools, mode, None
            case _ToolChoice(type="function", function=Function(name=name)):
                return tools, "required", name
            case _ToolChoice(type="allowed_tools", allowed_tools=_AllowedTools() as allowed):
                return filter_tools(tools, {tool.function.name for tool in allowed.tools}), allowed.mode, None
            case incomplete:
                raise invalid(f"tool_choice.{incomplete.type}", "Field required.")


class _ChatCompletionWriter(_OpenAIWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, request: ChatCompletionRequest) -> None:
        super().__init__(service, request, has_logprobs=request.logprobs)
        self._calls_field = "function_call" if request.functions else "tool_calls"  # also the finish reason
        self._calling: set[int] = set()  # the choices that have made a tool call
        self._unopened = range(request.n)

    def update(self, update: ChoiceUpdate) -> str:
        """Opens all choices in order before the first delta, which OpenAI's client needs to accumulate a stream.

        They open no sooner, because load testers take the first chunk for the first token.
        """
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        events = [self.chunk({"index": index, **opening}) for index in self._unopened]
        self._unopened = range(0)
        return "".join(events) + super().update(update)

    def choice(self, update: ChoiceUpdate) -> Json:
        message, calls = _gather(update.deltas)
        if calls:
            self._calling.add(update.choice)
            message[self._calls_field] = self._calls(calls)
        is_calling = update.choice in self._calling
        reason = self._calls_field if is_calling and update.finish_reason == "stop" else update.finish_reason
        if not self._is_streamed:
            message = {"role": "assistant", "content": None if is_calling else "", **message}
        logprobs = {"content": logprob_entries(update.tokens, self._token_bytes), "refusal": None}
        return {
            "index": update.choice,
            "delta" if self._is_streamed else "message": message,
            "logprobs": logprobs if self._has_logprobs else None,
            "finish_reason": reason,
        }

    def _calls(self, calls: dict[int, Json]) -> Json | list[Json]:
        if self._calls_field == "function_call":
            return calls[0]["function"]
        return [{"index": index, **call} if self._is_streamed else call for index, call in calls.items()]


def _gather(deltas: Sequence[Delta]) -> tuple[Json, dict[int, Json]]:
    """Merges deltas into the message's text fields, and its tool calls by index."""
    texts: Json = {}
    calls: dict[int, Json] = {}
    for delta in deltas:
        match delta:
            case ContentDelta(text):
                texts["content"] = texts.get("content", "") + text
            case ReasoningDelta(text):
                texts["reasoning_content"] = texts.get("reasoning_content", "") + text
            case ToolCallStart(index, call_id, name):
                calls[index] = {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
            case ArgumentsDelta(index, text):
                calls.setdefault(index, {"function": {"arguments": ""}})["function"]["arguments"] += text
    return texts, calls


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


class CompletionRequest(_GenerationRequest):
    prompt: Annotated[list[str | list[int]], PlainValidator(_as_prompts)]
    logprobs: TopLogprobs | None = None
    echo: bool = False

    def respond(self, service: Service) -> Response:
        if (choices := len(self.prompt) * self.n) > _MAX_CHOICES:
            raise invalid("prompt", f"these prompts would have {choices} choices, and the limit is {_MAX_CHOICES}.")
        if self.echo and self.logprobs is not None:
            raise unsupported("echo", "with logprobs, it needs the prompt's logprobs, which are not computed.")
        settings, schema = self.settings(service, self.logprobs), self.response_format.content_schema()
        prompts = [service.text_prompt(prompt, self.stop, schema) for prompt in self.prompt]
        self.check_ignore_eos(prompts[0])
        return GenerationResponse(service, prompts, settings, _CompletionWriter(service, self))


class _CompletionWriter(_OpenAIWriter):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, request: CompletionRequest) -> None:
        super().__init__(service, request, has_logprobs=request.logprobs is not None)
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
            "tokens": [_token_text(content) for content in contents],
            "token_logprobs": [_finite_logprob(token.logprob) for token in update.tokens],
            "top_logprobs": [
                {_token_text(self._token_bytes(token)): _finite_logprob(logprob) for token, logprob in each}
                for each in candidates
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


def logprob_entries(tokens: Sequence[Token], token_bytes: Callable[[int], bytes]) -> list[Json]:
    """The tokens' logprobs, in the format of OpenAI's chat completions."""

    def entry(token: int, logprob: float | None) -> Json:
        content = token_bytes(token)
        return {"token": _token_text(content), "logprob": _finite_logprob(logprob), "bytes": list(content)}

    return [
        {**entry(token.id, token.logprob), "top_logprobs": [entry(*each) for each in token.top_logprobs]}
        for token in tokens
    ]


def _finite_logprob(logprob: float | None) -> float:
    """JSON has no infinity, so OpenAI writes -9999 for an impossible token."""
    return logprob if logprob is not None and logprob > -9999 else -9999.0


def _token_text(token: bytes) -> str:
    """Writes the bytes of an incomplete character as escapes, so that different tokens have different texts."""
    return token.decode(errors="backslashreplace")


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
