"""One call to an OpenAI route: finding its model, streaming, usage and errors."""

import asyncio
import time
import uuid
from abc import abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response, StreamingResponse

from mlserver_llm.errors import InvalidRequest, shorten
from mlserver_llm.generation.generator import Generator, Prepared
from mlserver_llm.generation.request import Delta, Finish, Request
from mlserver_llm.protocols import registry
from mlserver_llm.protocols.failures import explain
from mlserver_llm.protocols.rows import collect_rows, stream_rows
from mlserver_llm.validation import Whole, describe

DEFAULT_TEMPERATURE = 1.0
TopCount = Annotated[Whole, Field(ge=0, le=20)]

_INVALID = 400
_CLIENT_LEFT = 499


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class Call(BaseModel):
    """A request's body, which also knows the shape of its reply."""

    model_config = ConfigDict(extra="allow")  # the rest are generation options

    id_prefix: ClassVar[str]
    reply_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @abstractmethod
    def requests(self) -> list[Request]:
        """One for each choice."""

    @abstractmethod
    def choice(self, delta: Delta, first: bool) -> dict[str, Any]:
        """A choice's own fields, for a whole reply or a chunk of one."""


async def answer(http: HttpRequest, route: type[Call]) -> Response:
    try:
        call, requests = await asyncio.to_thread(_read, route, await http.body())
        models = registry.models()
        name = call.model or (next(iter(models)) if len(models) == 1 else "")
        if name not in models:
            message = f"`model` {shorten(name)!r} is not loaded; these are: {sorted(models)}."
            return JSONResponse(_error(404, message, "model_not_found"), 404)
        generator = models[name]
        rows = await generator.prepare(requests)
        if call.stream:
            events = _stream(generator, rows, call, _envelope(call, name))
            return StreamingResponse(events, media_type="text/event-stream")
        replies = await _collect_unless_left(generator, rows, http)
    except Exception as error:
        status, message = explain(error, _INVALID)
        headers = {"Retry-After": "1"} if status == 429 else None
        return JSONResponse(_error(status, message), status, headers)
    if replies is None:
        return Response(status_code=_CLIENT_LEFT)
    if any(reply.tokens for reply in replies):
        # Logprobs can run to megabytes, and other streams must not wait for them.
        return await asyncio.to_thread(_whole, call, name, replies)
    return _whole(call, name, replies)


def _read(route: type[Call], content: bytes) -> tuple[Call, list[Request]]:
    try:
        call = route.model_validate_json(content)
    except ValidationError as error:
        raise InvalidRequest(f"Wrong request {describe(error).replace('``', 'body')}") from None
    return call, call.requests()


async def _collect_unless_left(
    generator: Generator, rows: list[Prepared], http: HttpRequest
) -> list[Delta] | None:
    replies = asyncio.ensure_future(collect_rows(generator, rows))
    # The body has been read, so the only message left is the disconnect.
    left = asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([replies, left], return_when=asyncio.FIRST_COMPLETED)
        return replies.result() if replies.done() else None
    finally:
        replies.cancel()
        left.cancel()


def _whole(call: Call, model: str, replies: list[Delta]) -> Response:
    choices = [_choice(call, row, reply, first=True) for row, reply in enumerate(replies)]
    usage = _usage([reply.finish for reply in replies if reply.finish])
    body = {**_envelope(call, model), "choices": choices, "usage": usage}
    return Response(to_json(body), media_type="application/json")


async def _stream(
    generator: Generator, rows: list[Prepared], call: Call, envelope: dict[str, Any]
) -> AsyncGenerator[bytes, None]:
    begun: set[int] = set()
    finishes = []
    try:
        async with aclosing(stream_rows(generator, rows)) as rounds:
            async for deltas in rounds:
                for row, delta in deltas.items():
                    choice = _choice(call, row, delta, first=row not in begun)
                    yield _event({**envelope, "choices": [choice]})
                    begun.add(row)
                    if delta.finish:
                        finishes.append(delta.finish)
        if call.stream_options and call.stream_options.include_usage:
            yield _event({**envelope, "choices": [], "usage": _usage(finishes)})
    except Exception as error:
        yield _event(_error(*explain(error, _INVALID)))
    yield b"data: [DONE]\n\n"


def _event(data: dict[str, Any]) -> bytes:
    return b"data: " + to_json(data) + b"\n\n"


def _envelope(call: Call, model: str) -> dict[str, Any]:
    identity = f"{call.id_prefix}-{uuid.uuid4().hex}"
    kind = call.chunk_kind if call.stream else call.reply_kind
    return {"id": identity, "object": kind, "created": int(time.time()), "model": model}


def _choice(call: Call, row: int, delta: Delta, first: bool) -> dict[str, Any]:
    reason = delta.finish.reason if delta.finish else None
    return {"index": row, **call.choice(delta, first), "finish_reason": reason}


def _usage(finishes: list[Finish]) -> dict[str, Any]:
    prompt = sum(finish.prompt_tokens for finish in finishes)
    completion = sum(finish.completion_tokens for finish in finishes)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(f.cached_tokens for f in finishes)},
    }


def _error(status: int, message: str, code: str | None = None) -> dict[str, Any]:
    kinds = {408: "timeout_error", 429: "rate_limit_error", 500: "server_error"}
    kind = kinds.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
