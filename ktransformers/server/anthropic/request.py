"""The body of /v1/messages, and the chat that it stands for."""

import json
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ktransformers.engine.chat.messages import Chat, Tool
from ktransformers.server.anthropic.history import EffortConfig, Texts, Turn, history
from ktransformers.server.bodies import Array, Fields, Refused, by_type
from ktransformers.server.chats import SERVER_SIDE_TOOL_USE, Name, paragraphs
from ktransformers.server.failures import invalid
from ktransformers.server.fields import Count, SamplingFields, Stops, thinking_options
from ktransformers.server.generation import Settings
from ktransformers.server.replies import Json
from ktransformers.server.service import Service

_AS_SENT = "the history is read as it is sent"


class _Tool(Fields):
    refused = SERVER_SIDE_TOOL_USE

    name: Name
    description: str | None = None
    input_schema: Json
    input_examples: Array[Json] = Field([])
    strict: bool = False
    eager_input_streaming: bool = False

    def tool(self) -> Tool:
        examples = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        return Tool(self.name, paragraphs([self.description, *examples]) or None, self.input_schema, self.strict)


_AnyTool = Annotated[_Tool, by_type({None: _Tool, "custom": _Tool}, "a tool needs an input_schema of its own")]


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]  # the last is off, but for notes on progress
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"  # the others show no reasoning


class _Format(Fields):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class _OutputConfig(EffortConfig):
    refused: ClassVar[Refused] = {"task_budget": ((), "use max_tokens.")}

    format: _Format | None = None


class _KeepThinking(Fields):
    """The edit that Claude Code asks for, which changes nothing."""

    refused: ClassVar[Refused] = {"keep": (("all", {"type": "all"}), f"{_AS_SENT}.")}

    keep: Any


class _ContextManagement(Fields):
    edits: Array[Annotated[Fields, by_type({"clear_thinking_20251015": _KeepThinking}, _AS_SENT)]] = Field([])


class MessagesRequest(SamplingFields):
    """`cache_control` is dropped with the unknown fields, as every prompt is cached."""

    refused: ClassVar[Refused] = {
        "container": ((), "the server runs no code."),
        "mcp_servers": (([],), "the server calls no tools itself."),
        **dict.fromkeys(("compaction", "resumption", "thread"), ((), f"{_AS_SENT}.")),
    }

    model: str = ""
    system: Texts = Field([])
    messages: Array[Turn] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=0, lt=2**63)
    stop_sequences: Stops = Field([])
    stream: bool = False
    tools: Array[_AnyTool] = Field([])
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # the older place of output_config.format
    context_management: _ContextManagement | None = None

    def chat(self) -> Chat:
        choice, answer_format = self.tool_choice, self.output_config.format or self.output_format
        if choice.type == "tool" and choice.name is None:
            raise invalid("tool_choice.name", "Field required.")
        options = thinking_options(self.thinking.type in ("enabled", "adaptive") if self.thinking else None)
        for config in (self.output_config, *(turn.output_config for turn in self.messages)):
            if config.effort:  # the last one holds, and does not turn thinking on
                options["reasoning_effort"] = config.effort
        return Chat(
            history(self.system, self.messages),
            [tool.tool() for tool in self.tools],
            "auto" if choice.type == "auto" else "none" if choice.type == "none" else "required",
            required_tool=choice.name if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            schema=answer_format.definition if answer_format else None,
            stop=self.stop_sequences,
            template_options=options,
        )

    def settings(self, service: Service) -> Settings:
        return replace(
            self.sampled(service),
            max_tokens=self.max_tokens,
            reasoning_budget=self.thinking.budget_tokens if self.thinking else None,
            is_streamed=self.stream,
        )
