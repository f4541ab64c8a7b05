"""Reads an HTTP body, up to a limit."""

import asyncio
import gzip
import io
import zlib

from starlette.requests import Request

from mlserver_llm.errors import InvalidRequest
from mlserver_llm.generation.limits import MOST_BODY_BYTES


async def read_body(http: Request) -> bytes:
    body = bytearray()
    async for part in http.stream():
        _check_size(len(body) + len(part))
        body += part
    if "gzip" in http.headers.getlist("content-encoding"):
        return await asyncio.to_thread(_unzip, body)
    return bytes(body)


def _unzip(body: bytearray) -> bytes:
    try:
        plain = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MOST_BODY_BYTES + 1)
    except (OSError, EOFError, zlib.error):
        raise InvalidRequest("The body is not gzip, as `Content-Encoding` says it is.") from None
    _check_size(len(plain))
    return plain


def _check_size(size: int) -> None:
    if size > MOST_BODY_BYTES:
        raise InvalidRequest(f"The body is larger than the limit of {MOST_BODY_BYTES >> 20} MiB.")
