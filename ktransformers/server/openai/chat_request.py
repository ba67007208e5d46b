"""The body of /v1/chat/completions, and the chat that it stands for."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from ktransformers.engine.chat.messages import Call, Chat, Message, Tool
from ktransformers.server.bodies import Array, Fields, Refused, by_type
from ktransformers.server.chats import (
    AS_PARTS,
    ONLY_TEXT,
    Function,
    FunctionTool,
    Name,
    Text,
    as_typed,
    joined,
    only,
    tool_output,
)
from ktransformers.server.failures import invalid, unsupported
from ktransformers.server.fields import Effort, Likeliest, likeliest, thinking_options
from ktransformers.server.openai.request import GenerationRequest

_Part = Annotated[Text, by_type({"text": Text, "refusal": Text}, ONLY_TEXT)]
_ROLES: dict[str, Any] = {"developer": "system", "function": "tool"}


def _function_call_as_tool_choice(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else {"type": "function", "function": choice}


class _FunctionCall(Fields):
    name: Name
    arguments: str = "{}"


class _ToolCall(Fields):
    type: Literal["function"] = "function"
    id: str
    function: _FunctionCall


class _Message(Fields):
    refused: ClassVar[Refused] = {"audio": ((), f"{ONLY_TEXT}.")}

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
        join = tool_output if self.role in ("tool", "function") else joined
        return join(self.content or ()) + self.refusal


class _AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Array[FunctionTool]


class _ToolChoice(Fields):
    type: Literal["auto", "none", "required", "function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: _AllowedTools | None = None


class ChatRequest(GenerationRequest):
    messages: Array[_Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Likeliest = 0
    tools: Array[FunctionTool] = Field([])
    tool_choice: Annotated[_ToolChoice, BeforeValidator(as_typed)] | None = None
    parallel_tool_calls: bool = True
    functions: Array[Function] = Field([])
    function_call: Annotated[_ToolChoice, BeforeValidator(_function_call_as_tool_choice)] | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    echo: bool = False

    def likeliest(self) -> int | None:
        return likeliest(self.logprobs, self.top_logprobs)

    def chat(self) -> Chat:
        if self.echo:
            raise unsupported("echo", "only /v1/completions has it.")
        tools, tool_choice, required_tool = self._tools()
        return Chat(
            list(self._history()),
            tools,
            tool_choice,
            required_tool,
            parallel_calls=self.parallel_tool_calls and not self.functions,
            schema=self.response_format.content_schema(),
            stop=self.stop,
            template_options=thinking_options(self.reasoning_effort) | self.chat_template_kwargs,
        )

    def _history(self) -> Iterator[Message]:
        legacy_id = None  # `function` messages answer the last `function_call`; neither has an id
        for index, message in enumerate(self.messages):
            path = f"messages[{index}]"
            calls = [Call(call.id, call.function.name, call.function.arguments) for call in message.tool_calls]
            if function := message.function_call:
                calls.append(Call(legacy_id := f"call_{index}", function.name, function.arguments))
            if calls and message.role != "assistant":
                raise invalid(path, "only the assistant calls tools.")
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
                return only(tools, {tool.function.name for tool in allowed.tools}), allowed.mode, None
            case incomplete:
                raise invalid(f"tool_choice.{incomplete.type}", "Field required.")
