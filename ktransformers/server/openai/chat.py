"""OpenAI's /v1/chat/completions: its request, the conversion to a `Chat`, and its response."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Response
from pydantic import AliasChoices, BeforeValidator, Field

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
from ktransformers.chat.reasoning import Effort, thinking_kwargs
from ktransformers.server.bodies import Array, RequestModel, UnsupportedFields, by_type
from ktransformers.server.errors import invalid, unsupported
from ktransformers.server.fields import (
    AS_PARTS,
    ONLY_TEXT,
    Function,
    FunctionTool,
    Name,
    Text,
    TopLogprobs,
    as_typed,
    filter_tools,
    join_parts,
    logprobs_count,
    tool_output,
)
from ktransformers.server.generation import ChoiceUpdate
from ktransformers.server.openai.common import GenerationRequest, OpenAIWriter
from ktransformers.server.service import Service
from ktransformers.server.streaming import GenerationResponse, logprob_entries

_Part = Annotated[Text, by_type({"text": Text, "refusal": Text}, ONLY_TEXT)]
_ROLES: dict[str, Any] = {"developer": "system", "function": "tool"}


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
    content: Annotated[Array[_Part], AS_PARTS] | None = None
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


class ChatCompletionRequest(GenerationRequest):
    messages: Array[_Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Array[FunctionTool] = Field([])
    tool_choice: Annotated[_ToolChoice, BeforeValidator(as_typed)] | None = None
    parallel_tool_calls: bool = True
    functions: Array[Function] = Field([])
    function_call: Annotated[_ToolChoice, BeforeValidator(_function_call_as_tool_choice)] | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    echo: bool = False

    def logprobs_count(self) -> int | None:
        return logprobs_count(self.logprobs, self.top_logprobs)

    def respond(self, service: Service) -> Response:
        settings, prompt = self.settings(service), service.chat_prompt(self.to_chat())
        self.check_ignore_eos(prompt)
        return GenerationResponse(service, [prompt], settings, ChatCompletionWriter(service, self))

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
            template_kwargs=thinking_kwargs(self.reasoning_effort) | self.chat_template_kwargs,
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


class ChatCompletionWriter(OpenAIWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, request: ChatCompletionRequest) -> None:
        super().__init__(service, request)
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
        if not self._is_streamed:
            message = {"role": "assistant", "content": None if is_calling else "", **message}
        logprobs = {"content": logprob_entries(update.tokens, self._token_bytes), "refusal": None}
        return {
            "index": update.choice,
            "delta" if self._is_streamed else "message": message,
            "logprobs": logprobs if self._has_logprobs else None,
            "finish_reason": self._calls_field
            if is_calling and update.finish_reason == "stop"
            else update.finish_reason,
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
