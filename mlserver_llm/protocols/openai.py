"""OpenAI's `/v1/chat/completions`."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import to_json
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response, StreamingResponse

from mlserver_llm.errors import InvalidRequest
from mlserver_llm.generation.generator import Generator, Prepared
from mlserver_llm.generation.options import parse_options
from mlserver_llm.generation.request import Delta, Finish, Request
from mlserver_llm.protocols import registry
from mlserver_llm.protocols.failures import explain
from mlserver_llm.validation import describe, shorten

_INVALID = 400
_CLIENT_LEFT = 499


class _Message(BaseModel):
    role: str
    content: str = ""
    name: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return "" if content is None else content
        for part in content:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind != "text":
                raise ValueError(
                    f"Only parts of type 'text' are supported, not {shorten(repr(kind))}"
                )
            if not isinstance(part.get("text"), str):
                raise ValueError("A text part needs a string `text`")
        return "\n".join(part["text"] for part in content)


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _Body(BaseModel):
    model_config = ConfigDict(extra="allow")  # the rest are generation options

    messages: list[_Message] = Field(min_length=1)
    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


async def chat_completions(http: HttpRequest) -> Response:
    try:
        body, request = await asyncio.to_thread(_read, await http.body())
        models = registry.models()
        name = body.model or (next(iter(models)) if len(models) == 1 else "")
        if name not in models:
            message = f"`model` {shorten(name)!r} is not loaded; these are: {sorted(models)}."
            return JSONResponse(_error(404, message, "model_not_found"), 404)
        generator = models[name]
        prepared = await generator.prepare(request)
        if body.stream:
            usage = bool(body.stream_options and body.stream_options.include_usage)
            events = _stream(generator, prepared, _envelope(name, "chat.completion.chunk"), usage)
            return StreamingResponse(events, media_type="text/event-stream")
        reply = await _complete_unless_left(generator, prepared, http)
    except Exception as error:
        status, message = explain(error, _INVALID)
        headers = {"Retry-After": "1"} if status == 429 else None
        return JSONResponse(_error(status, message), status, headers)
    if reply is None or reply.finish is None:
        return Response(status_code=_CLIENT_LEFT)
    choices = _choices("message", {"role": "assistant", "content": reply.text}, reply.finish)
    envelope = _envelope(name, "chat.completion")
    return JSONResponse({**envelope, "choices": choices, "usage": _usage(reply.finish)})


def _read(content: bytes) -> tuple[_Body, Request]:
    try:
        body = _Body.model_validate_json(content)
    except ValidationError as error:
        raise InvalidRequest(f"Wrong request {describe(error).replace('``', 'body')}") from None
    messages = [message.model_dump(exclude_none=True) for message in body.messages]
    return body, Request(messages, parse_options(body.model_extra or {}), fallback_temperature=1.0)


async def _complete_unless_left(
    generator: Generator, prepared: Prepared, http: HttpRequest
) -> Delta | None:
    reply = asyncio.ensure_future(generator.complete(prepared))
    # The body has been read, so the only message left is the disconnect.
    left = asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([reply, left], return_when=asyncio.FIRST_COMPLETED)
        return reply.result() if reply.done() else None
    finally:
        reply.cancel()
        left.cancel()


async def _stream(
    generator: Generator, prepared: Prepared, envelope: dict[str, Any], include_usage: bool
) -> AsyncGenerator[bytes, None]:
    role = {"role": "assistant"}
    try:
        async with aclosing(generator.stream(prepared)) as deltas:
            async for delta in deltas:
                choices = _choices("delta", {**role, "content": delta.text}, delta.finish)
                yield _event({**envelope, "choices": choices})
                role = {}
                if delta.finish and include_usage:
                    yield _event({**envelope, "choices": [], "usage": _usage(delta.finish)})
    except Exception as error:
        yield _event(_error(*explain(error, _INVALID)))
    yield b"data: [DONE]\n\n"


def _event(data: dict[str, Any]) -> bytes:
    return b"data: " + to_json(data) + b"\n\n"


def _envelope(model: str, kind: str) -> dict[str, Any]:
    identity = f"chatcmpl-{uuid.uuid4().hex}"
    return {"id": identity, "object": kind, "created": int(time.time()), "model": model}


def _choices(
    key: Literal["message", "delta"], message: dict[str, str], finish: Finish | None
) -> list[dict[str, Any]]:
    reason = finish.reason if finish else None
    return [{"index": 0, key: message, "logprobs": None, "finish_reason": reason}]


def _usage(finish: Finish) -> dict[str, Any]:
    return {
        "prompt_tokens": finish.prompt_tokens,
        "completion_tokens": finish.completion_tokens,
        "total_tokens": finish.prompt_tokens + finish.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": finish.cached_tokens},
    }


def _error(status: int, message: str, code: str | None = None) -> dict[str, Any]:
    kinds = {408: "timeout_error", 429: "rate_limit_error", 500: "server_error"}
    kind = kinds.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
