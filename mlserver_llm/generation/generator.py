"""One loaded model, as the wire formats see it."""

import asyncio
import itertools
import time
from contextlib import aclosing

from mlserver_llm.contract import Capabilities
from mlserver_llm.errors import InvalidRequest, Overloaded
from mlserver_llm.generation.defaults import Defaults, read_configured
from mlserver_llm.generation.loading import Text, load_both_sides
from mlserver_llm.generation.preparation import Prepared, Preparer
from mlserver_llm.generation.request import Request
from mlserver_llm.generation.running import Deltas, Runner
from mlserver_llm.settings import Settings
from mlserver_llm.worker.client import Worker

# A prepared request that is never streamed, since its client left, keeps its place this long.
_PROMISE_SECONDS = 2


class Generator:
    def __init__(
        self,
        settings: Settings,
        worker: Worker,
        capabilities: Capabilities,
        text: Text,
        defaults: Defaults,
    ) -> None:
        self.chats = settings.chats
        self.capabilities = capabilities
        self.template_inputs = text.prompter.template_inputs
        self.loaded_at = int(time.time())
        self._worker = worker
        self._max_queue = settings.values.max_queue
        self._promised: set[tuple[int, int]] = set()
        job_ids = itertools.count()
        self._preparer = Preparer(text, defaults, capabilities, job_ids)
        self._runner = Runner(worker, text.tokenizer, capabilities, job_ids)

    @classmethod
    async def load(cls, settings: Settings) -> "Generator":
        configured = read_configured(settings.values.default_generate_kwargs)
        worker = Worker(settings.engine, settings.values.request_timeout_s)
        try:
            capabilities, text = await load_both_sides(worker, settings)
            eos = text.tokenizer.pretrained.eos_token_id
            defaults = Defaults(configured, text.checkpoint, eos, capabilities)
        except BaseException:
            await worker.close()
            raise
        return cls(settings, worker, capabilities, text, defaults)

    @property
    def healthy(self) -> bool:
        return self._worker.healthy

    async def prepare(self, requests: list[Request], streamed: bool = False) -> list[Prepared]:
        """Takes all or none. Apart from `stream`, so that a refusal can choose its HTTP status."""
        self._check_room(sum(request.options.n or 1 for request in requests))
        rows: list[Prepared] = []
        for request in requests:
            rows += await asyncio.to_thread(self._preparer.prepare, request, streamed)
        # Held for them, or a burst would pass this check together and be refused in mid-stream.
        places = {place for row in rows for place in _places(row)}
        self._check_room(len(places))
        self._promised |= places
        asyncio.get_running_loop().call_later(
            _PROMISE_SECONDS, self._promised.difference_update, places
        )
        return rows

    def _check_room(self, jobs: int) -> None:
        self._worker.check_running()
        places = self.capabilities.max_num_seqs + self._max_queue
        if jobs > places:
            raise InvalidRequest(
                f"`prompt`, `n` and `num_beams` come to {jobs} rows; send at most {places} at once."
            )
        if self._worker.open_jobs + len(self._promised) + jobs > places:
            raise Overloaded(f"The queue is full (`max_queue` is {self._max_queue}); retry later.")

    async def stream(self, prepared: Prepared) -> Deltas:
        """Closing it cancels the work."""
        self._promised -= _places(prepared)
        if prepared.places:
            self._check_room(prepared.places)
        async with aclosing(self._runner.run(prepared)) as deltas:
            async for delta in deltas:
                yield delta

    async def close(self) -> None:
        await self._worker.close()


def _places(row: Prepared) -> set[tuple[int, int]]:
    return {(row.job.id, place) for place in range(row.places)}
