"""From a request's bytes to checked fields."""

import asyncio
import codecs
import re
from functools import partial
from typing import Annotated, Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from ktransformers.server.failures import Failure, invalid

MAX_BYTES = 16 * 2**20

# An escaped backslash, a surrogate pair, or (in the group) half of a pair.
_ESCAPE = re.compile(rb"(?i)\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f][0-9a-f]{2})")

_Item = TypeVar("_Item")
Array = Annotated[list[_Item], Field(fail_fast=True)]  # or a million wrong items would make a million errors


class Fields(BaseModel):
    """A JSON object. Nothing is coerced, null means absent, and unknown fields are dropped."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("Input should be an object")
        return {name: value for name, value in given.items() if value is not None}


_Body = TypeVar("_Body", bound=Fields)


async def read_body(request: Request, kind: type[_Body]) -> _Body:
    """Takes JSON whatever the Content-Type says, as `curl -d` calls it a form. Origins keep web forms out."""
    _check_size(int(request.headers.get("content-length", 0)))
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        _check_size(len(content))
    return await asyncio.to_thread(_parse, content.removeprefix(codecs.BOM_UTF8), kind)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise Failure(413, "body_too_large", f"the body is over the limit of {MAX_BYTES >> 20} MiB.")


def _parse(content: bytearray, kind: type[_Body]) -> _Body:
    try:
        given = _from_json(content)
    except ValueError as error:
        raise Failure(400, "invalid_json", f"the body is not valid JSON: {error}.") from None
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.60}" for step in first["loc"])
        raise invalid(path[1:] or "body", first["msg"].removeprefix("Value error, ") + ".") from None


def _from_json(content: bytes | bytearray) -> Any:
    """Unlike `json`, this parser bounds the depth, and lets through no string that UTF-8 cannot hold."""
    parse = partial(from_json, allow_inf_nan=False, cache_strings="keys")
    try:
        return parse(content)
    except ValueError:
        # JavaScript clients cut a tool's output inside an emoji, and then send it again with every turn.
        return parse(_ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], content))
