"""Seeded requests of mixed kinds and lengths, and the clients that send them."""

import json
import random
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

from benchmarks.servers import MODEL_NAME

Body = dict[str, Any]

_WORDS = [
    "river",
    "stone",
    "lamp",
    "orchard",
    "winter",
    "copper",
    "signal",
    "harbour",
    "thread",
    "meadow",
    "engine",
    "letter",
]
_SCHEMA = {
    "type": "object",
    "properties": {"title": {"type": "string", "maxLength": 40}, "year": {"type": "integer"}},
    "required": ["title", "year"],
    "additionalProperties": False,
}
_KINDS: list[Body] = [
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.9},
    {"temperature": 1, "repetition_penalty": 1.2, "frequency_penalty": 0.5, "presence_penalty": 1},
    {
        "temperature": 1,
        "response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}},
    },
    {"temperature": 0.7, "stop": ["the the", "\n\n"], "priority": -1},
    {"temperature": 1, "logprobs": True, "top_logprobs": 5, "priority": 1},
]


class Failed(Exception):
    pass


def question(rng: random.Random, words: int, **options: Any) -> Body:
    content = f"Write a story with these words: {' '.join(rng.choices(_WORDS, k=words))}"
    messages = [{"role": "user", "content": content}]
    return {"model": MODEL_NAME, "messages": messages, "stream": True, **options}


def mixed_requests(rng: random.Random, count: int) -> list[Body]:
    return [
        question(
            rng,
            rng.choice([2, 8, 8, 30, 30, 120]),
            max_tokens=rng.choice([4, 16, 48, 48, 160]),
            seed=number,
            **_KINDS[number % len(_KINDS)],
        )
        for number in range(count)
    ]


def connect(url: str) -> aiohttp.ClientSession:
    no_limit = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(url, connector=no_limit, timeout=aiohttp.ClientTimeout(total=None))


async def send(session: aiohttp.ClientSession, body: Body) -> aiohttp.ClientResponse:
    response = await session.post("/v1/chat/completions", json=body)
    if response.status != 200:
        raise Failed(f"{response.status} {await response.text()}")
    return response


async def pieces(response: aiohttp.ClientResponse) -> AsyncIterator[str]:
    """The reply's text, and at its end the finish reason."""
    async with response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                if "error" in (chunk := json.loads(line[6:])):
                    raise Failed(chunk["error"]["message"])
                [choice] = chunk["choices"]
                reason = choice["finish_reason"]
                yield (choice["delta"].get("content") or "") + (f"<{reason}>" if reason else "")


async def read(response: aiohttp.ClientResponse) -> str:
    return "".join([piece async for piece in pieces(response)])


async def ask(session: aiohttp.ClientSession, body: Body) -> str:
    return await read(await send(session, body))
