"""A call has a row for each choice of each prompt. They are all refused or run together."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from mlserver_llm.generation.generator import Generator
from mlserver_llm.generation.preparation import Prepared
from mlserver_llm.generation.request import Delta, join

Rounds = AsyncGenerator[dict[int, Delta], None]
"""Each round has the deltas of the rows with news."""


async def collect_rows(generator: Generator, rows: list[Prepared]) -> list[Delta]:
    """Each row's whole reply."""
    parts: list[list[Delta]] = [[] for _ in rows]
    async with aclosing(stream_rows(generator, rows)) as rounds:
        async for deltas in rounds:
            for row, delta in deltas.items():
                parts[row].append(delta)
    return list(map(join, parts))


def stream_rows(generator: Generator, rows: list[Prepared]) -> Rounds:
    """As `_interleave`, but a lone row is spared a task for each token."""
    return _alone(generator, rows[0]) if len(rows) == 1 else _interleave(generator, rows)


async def _alone(generator: Generator, row: Prepared) -> Rounds:
    async with aclosing(generator.stream(row)) as deltas:
        async for delta in deltas:
            yield {0: delta}


async def _interleave(generator: Generator, rows: list[Prepared]) -> Rounds:
    """Closing it cancels every row."""
    streams = [generator.stream(row) for row in rows]
    reads = {asyncio.ensure_future(anext(stream)): row for row, stream in enumerate(streams)}
    try:
        while reads:
            done, _ = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
            deltas = {}
            for read in done:
                row = reads.pop(read)
                deltas[row] = read.result()
                if not deltas[row].finish:
                    reads[asyncio.ensure_future(anext(streams[row]))] = row
            yield deltas
    finally:
        # Cancelling a read cancels its job. Gathering marks any further failures as seen.
        for read in reads:
            read.cancel()
        await asyncio.gather(*reads, return_exceptions=True)
        for stream in streams:
            await stream.aclose()
