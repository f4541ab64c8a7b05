"""How time and memory grow with the number of clients and with a prompt's length."""

import asyncio
import itertools
import random
import time
from dataclasses import dataclass

import aiohttp

from benchmarks.soak import traffic

_REPLY_TOKENS = 64
_rng = random.Random(1)


@dataclass(frozen=True)
class LongPrompt:
    tokens: int
    seconds: float
    longest_gap_s: float
    """Between two tokens of a stream that ran meanwhile."""


async def throughput(session: aiohttp.ClientSession, clients: int, requests: int) -> float:
    """Generated tokens per second, for the same work whatever the number of clients."""
    options = {"max_tokens": _REPLY_TOKENS, "ignore_eos": True, "temperature": 0}
    bodies = iter([traffic.question(_rng, 16, **options) for _ in range(requests)])

    async def client() -> None:
        for body in bodies:
            await traffic.ask(session, body)

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return requests * _REPLY_TOKENS / (time.perf_counter() - start)


async def long_prompt(session: aiohttp.ClientSession, words: int) -> LongPrompt:
    endless = traffic.question(_rng, 2, max_tokens=4000, ignore_eos=True, temperature=1, seed=1)
    # With logprobs every token is a chunk, also one that has no text.
    stream = traffic.pieces(await traffic.send(session, endless | {"logprobs": True}))
    await anext(stream)
    arrivals = [time.perf_counter()]

    async def listen() -> None:
        async for _ in stream:
            arrivals.append(time.perf_counter())

    listening = asyncio.create_task(listen())
    body = traffic.question(_rng, words, max_tokens=1, stream=False)
    usage = (await (await traffic.send(session, body)).json())["usage"]
    arrivals.append(time.perf_counter())
    listening.cancel()
    longest_gap = max(later - earlier for earlier, later in itertools.pairwise(arrivals))
    return LongPrompt(usage["prompt_tokens"], arrivals[-1] - arrivals[0], longest_gap)
