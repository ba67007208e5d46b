"""The body of /v1/chat/completions, and the chat that it stands for."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from ktransformers.engine.chat.messages import Call, Chat, Message, Tool
from ktransformers.server.bodies import Array, Fields
from ktransformers.server.failures import invalid, unsupported
from ktransformers.server.openai.request import GenerationRequest, Likeliest

_Name = Annotated[str, Field(min_length=1)]
_ROLES: dict[str, Any] = {"developer": "system", "function": "tool"}


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("Input should be a string or a list of parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _as_tool_choice(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else choice


def _function_call_as_tool_choice(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else {"type": "function", "function": choice}


class _Part(Fields):
    type: str
    text: str | None = Field(None, validation_alias=AliasChoices("text", "refusal"))

    def read(self, path: str) -> str:
        if self.type not in ("text", "refusal"):
            raise unsupported(path, f"the model reads only text, and this part is {self.type!r:.40}.")
        if self.text is None:
            raise invalid(f"{path}.{self.type}", "Field required.")
        return self.text


class _FunctionCall(Fields):
    name: _Name
    arguments: str = "{}"


class _ToolCall(Fields):
    type: Literal["function"] = "function"
    id: str
    function: _FunctionCall


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[Array[_Part], BeforeValidator(_as_parts)] | None = None
    name: str | None = None
    refusal: str = ""
    reasoning: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Array[_ToolCall] = Field([])
    function_call: _FunctionCall | None = None
    tool_call_id: str | None = None
    audio: Any = None

    def text(self, path: str) -> str:
        if self.audio is not None:
            raise unsupported(f"{path}.audio", "the model reads only text.")
        if self.content is None and self.role not in ("assistant", "function"):
            raise invalid(f"{path}.content", "Field required.")
        parts = (part.read(f"{path}.content[{index}]") for index, part in enumerate(self.content or ()))
        return "".join(parts) + self.refusal


class _Function(Fields):
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class _Tool(Fields):
    type: Literal["function"] = "function"
    function: _Function


class _AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Array[_Tool]


class _ToolChoice(Fields):
    type: Literal["auto", "none", "required", "function", "allowed_tools"]
    function: _Function | None = None
    allowed_tools: _AllowedTools | None = None


class ChatRequest(GenerationRequest):
    messages: Array[_Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Likeliest = 0
    tools: Array[_Tool] = Field([])
    tool_choice: Annotated[_ToolChoice, BeforeValidator(_as_tool_choice)] | None = None
    parallel_tool_calls: bool = True
    functions: Array[_Function] = Field([])
    function_call: Annotated[_ToolChoice, BeforeValidator(_function_call_as_tool_choice)] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    echo: bool = False

    def likeliest(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true.")
        return self.top_logprobs if self.logprobs else None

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
            template_options=self._effort_options() | self.chat_template_kwargs,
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
        functions = self.functions or [tool.function for tool in self.tools]
        tools = [Tool(each.name, each.description, each.parameters, each.strict) for each in functions]
        match self.tool_choice or self.function_call or _ToolChoice(type="auto"):
            case _ToolChoice(type="auto" | "none" | "required" as mode):
                return tools, mode, None
            case _ToolChoice(type="function", function=_Function(name=name)):
                return tools, "required", name
            case _ToolChoice(type="allowed_tools", allowed_tools=_AllowedTools() as allowed):
                names = {tool.function.name for tool in allowed.tools}
                if unknown := names - {tool.name for tool in tools}:
                    raise invalid("tool_choice", f"it allows {min(unknown)!r:.70}, which is not among the tools.")
                return [tool for tool in tools if tool.name in names], allowed.mode, None
            case incomplete:
                raise invalid(f"tool_choice.{incomplete.type}", "Field required.")

    def _effort_options(self) -> dict[str, Any]:
        """Most templates know no levels, only a switch, which goes by one of two names."""
        if self.reasoning_effort is None:
            return {}
        thinks = self.reasoning_effort != "none"
        return {"reasoning_effort": self.reasoning_effort, "enable_thinking": thinks, "thinking": thinks}
