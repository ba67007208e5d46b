"""The answers of /v1/chat/completions."""

from collections.abc import Sequence

from ktransformers.engine.chat.messages import CallArguments, CallStart, Content, Piece, Reasoning
from ktransformers.server.generation import Update
from ktransformers.server.logprobs import entries
from ktransformers.server.openai.chat_request import ChatRequest
from ktransformers.server.openai.wording import OpenAIWording
from ktransformers.server.replies import Json
from ktransformers.server.service import Service


class ChatWording(OpenAIWording):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, request: ChatRequest) -> None:
        super().__init__(service, request)
        self._calls_field = "function_call" if request.functions else "tool_calls"  # and their finish reason
        self._calling: set[int] = set()  # choices
        self._unopened = range(request.n)

    def update(self, update: Update) -> str:
        """OpenAI's client adds a stream up only if its choices open in order.

        They open with the first token, and no sooner, as load testers take the first chunk for that token.
        """
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        events = [self.chunk({"index": index, **opening}) for index in self._unopened]
        self._unopened = range(0)
        return "".join(events) + super().update(update)

    def choice(self, update: Update) -> Json:
        message, calls = _gather(update.pieces)
        if calls:
            self._calling.add(update.choice)
            message[self._calls_field] = self._calls(calls)
        is_calling = update.choice in self._calling
        if not self._is_streamed:
            message = {"role": "assistant", "content": None if is_calling else "", **message}
        logprobs = {"content": entries(update.tokens, self._token_bytes), "refusal": None}
        return {
            "index": update.choice,
            "delta" if self._is_streamed else "message": message,
            "logprobs": logprobs if self._has_logprobs else None,
            "finish_reason": self._calls_field if is_calling and update.finish == "stop" else update.finish,
        }

    def _calls(self, calls: dict[int, Json]) -> Json | list[Json]:
        if self._calls_field == "function_call":
            return calls[0]["function"]
        return [{"index": index, **call} if self._is_streamed else call for index, call in calls.items()]


def _gather(pieces: Sequence[Piece]) -> tuple[Json, dict[int, Json]]:
    """The texts by their field, and the calls by their index."""
    texts: Json = {}
    calls: dict[int, Json] = {}
    for piece in pieces:
        match piece:
            case Content(text):
                texts["content"] = texts.get("content", "") + text
            case Reasoning(text):
                texts["reasoning_content"] = texts.get("reasoning_content", "") + text
            case CallStart(index, call_id, name):
                calls[index] = {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
            case CallArguments(index, text):
                calls.setdefault(index, {"function": {"arguments": ""}})["function"]["arguments"] += text
    return texts, calls
