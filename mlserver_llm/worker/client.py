"""The server's handle on a worker: starts it, routes its events to their jobs, and ends it."""

import asyncio
import logging
import socket
import subprocess
import time
from collections.abc import AsyncGenerator
from typing import Any

from mlserver_llm import errors
from mlserver_llm.contract import Capabilities, EngineConfig, Event, Job
from mlserver_llm.errors import EngineError, LoadError, RequestError, TimedOut
from mlserver_llm.worker import channel, launch

logger = logging.getLogger("mlserver.llm")

_EXIT_GRACE_SECONDS = 10


class _Mailbox:
    """One job's unread events. A job's length bounds it, so no reader is ever waited for."""

    def __init__(self, deadline: asyncio.TimerHandle) -> None:
        self.deadline = deadline
        self.events: list[Event] = []
        self.failure: RequestError | None = None
        self.changed = asyncio.Event()


class _GivenSocket(socket.socket):
    """One that the event loop closes. uvloop may not tell it, if a connection ends as it begins."""

    def __del__(self) -> None:
        self.detach()  # by now its number may be another connection's


class Worker(asyncio.Protocol):
    def __init__(self, config: EngineConfig, request_timeout_s: float) -> None:
        self._config = config
        self._request_timeout_s = request_timeout_s
        self._loop = asyncio.get_running_loop()
        self._loaded: asyncio.Future[Capabilities] = self._loop.create_future()
        self._decoder = channel.Decoder()
        self._mailboxes: dict[int, _Mailbox] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._transport: asyncio.Transport | None = None
        self._reaping: asyncio.Task[None] | None = None
        self._end_reason: str | None = None
        self._awaited_since: float | None = None
        self._trouble: str | None = None

    @property
    def open_jobs(self) -> int:
        return len(self._mailboxes)

    @property
    def healthy(self) -> bool:
        """False once it has ended, while it reports trouble, and while it is silent too long."""
        silence = time.monotonic() - self._awaited_since if self._awaited_since else 0
        return not (self._end_reason or self._trouble) and silence < self._request_timeout_s

    def check_running(self) -> None:
        if self._end_reason:
            raise EngineError(self._end_reason)

    async def start(self) -> Capabilities:
        self._process, ours = launch.start_worker(self._config)
        given = _GivenSocket(fileno=ours.detach())
        self._transport, _ = await self._loop.create_unix_connection(lambda: self, sock=given)
        self._transport.write(channel.encode("load", self._config))
        return await self._loaded

    def deadline(self) -> float:
        """For a request that begins now, and for each of its jobs."""
        return self._loop.time() + self._request_timeout_s

    async def run(self, job: Job, deadline: float) -> AsyncGenerator[list[Event], None]:
        """Yields all the events since the last read. Closing it cancels the job."""
        self.check_running()
        timeout = TimedOut(
            f"The request exceeded `request_timeout_s` ({self._request_timeout_s:g})."
        )
        mailbox = self._mailboxes[job.id] = _Mailbox(
            self._loop.call_at(deadline, self._abandon, job.id, timeout)
        )
        self._send("submit", job)
        try:
            while job.id in self._mailboxes or mailbox.changed.is_set():
                await mailbox.changed.wait()
                mailbox.changed.clear()
                events, mailbox.events = mailbox.events, []
                yield events
            if mailbox.failure:
                raise mailbox.failure
        finally:
            self._abandon(job.id, None)

    async def close(self) -> None:
        self._end("The model was unloaded.")
        if self._reaping:
            await asyncio.shield(self._reaping)

    def data_received(self, data: bytes) -> None:
        for kind, body in self._decoder.feed(data):
            if kind == "events":
                self._deliver([channel.to_event(fields) for fields in body])
            elif kind == "log":
                logger.log(body[0], "%s", body[1])
            elif kind == "trouble":
                self._trouble = body
            elif kind == "failed":
                self._fail(body)
            elif not self._loaded.done():
                self._loaded.set_result(Capabilities(**body))

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail(
            "The engine's process died, perhaps killed for lack of memory; check the "
            "server's log and memory limit, then load the model again."
        )

    def _fail(self, reason: str) -> None:
        # A failed load is logged by whoever waits for it.
        if self._end_reason is None and self._loaded.done():
            logger.error("%s", reason)
        self._end(reason)

    def _send(self, kind: str, body: Any) -> None:
        if self._transport and not self._transport.is_closing():
            self._awaited_since = self._awaited_since or time.monotonic()
            self._transport.write(channel.encode(kind, body))

    def _deliver(self, events: list[Event]) -> None:
        for event in events:
            if event.error is not None:
                self._settle(event.job, getattr(errors, event.error_kind)(event.error))
            elif mailbox := self._mailboxes.get(event.job):
                mailbox.events.append(event)
                mailbox.changed.set()
                if event.is_last:
                    self._settle(event.job, None)
        self._awaited_since = time.monotonic() if self._mailboxes else None

    def _settle(self, job_id: int, failure: RequestError | None) -> None:
        if mailbox := self._mailboxes.pop(job_id, None):
            mailbox.deadline.cancel()
            mailbox.failure = failure
            mailbox.changed.set()

    def _abandon(self, job_id: int, failure: RequestError | None) -> None:
        if job_id in self._mailboxes:
            self._send("cancel", job_id)
            self._settle(job_id, failure)

    def _end(self, reason: str) -> None:
        if self._end_reason:
            return
        self._end_reason = reason
        for job_id in list(self._mailboxes):
            self._settle(job_id, EngineError(reason))
        serving = self._loaded.done() and not self._loaded.cancelled()
        if self._transport:
            self._transport.abort()
            if not self._loaded.done():
                self._loaded.set_exception(LoadError(reason))
        if self._process:
            grace = _EXIT_GRACE_SECONDS if serving else 0
            self._reaping = self._loop.create_task(
                asyncio.to_thread(launch.reap, self._process, grace)
            )
