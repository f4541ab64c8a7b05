"""The worker's loop: take the server's messages, step the engine, send its events."""

import gc
import logging
import os
import socket
import sys
import threading
from typing import Any

from mlserver_llm.backends import build_engine
from mlserver_llm.contract import Engine, EngineConfig
from mlserver_llm.errors import LoadError, summarise
from mlserver_llm.worker import channel

logger = logging.getLogger(__name__)


class Server:
    """The other end of the channel."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._decoder = channel.Decoder()
        self._sending = threading.Lock()

    def send(self, kind: str, body: Any) -> None:
        with self._sending:
            self._connection.sendall(channel.encode(kind, body))

    def receive(self, wait: bool) -> list[tuple[str, Any]]:
        """All the messages that have arrived; with `wait`, at least one."""
        messages: list[tuple[str, Any]] = []
        while True:
            try:
                flags = 0 if wait and not messages else socket.MSG_DONTWAIT
                data = self._connection.recv(1 << 16, flags)
            except BlockingIOError:
                return messages
            if not data:
                raise ConnectionError("the server closed the channel")
            messages += self._decoder.feed(data)


class _LogForwarder(logging.Handler):
    """Sends this package's log to the server's, which knows the format and the model's name."""

    def __init__(self, server: Server) -> None:
        super().__init__()
        self._server = server

    def emit(self, record: logging.LogRecord) -> None:
        self._server.send("log", [record.levelno, self.format(record)])


def main(channel_fd: int) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.set_inheritable(channel_fd, False)
    server = Server(socket.socket(fileno=channel_fd))
    package_logger = logging.getLogger("mlserver_llm")
    package_logger.addHandler(_LogForwarder(server))
    package_logger.setLevel(logging.DEBUG)
    package_logger.propagate = False

    if engine := _load(server):
        try:
            serve(engine, server)
        except ConnectionError:
            engine.close()
    # Skips the interpreter's clean-up, which would only walk memory that is about to go.
    sys.stdout.flush()
    os._exit(0)


def serve(engine: Engine, server: Server) -> None:
    open_jobs: set[int] = set()
    while True:
        for kind, body in server.receive(wait=not open_jobs):
            if kind == "submit":
                open_jobs.add(body["id"])
                engine.submit(channel.to_job(body))
            elif body in open_jobs:
                open_jobs.remove(body)
                engine.cancel(body)
        events = engine.step() if open_jobs else []
        open_jobs.difference_update(event.job for event in events if event.is_last)
        # Sent even when empty: it shows that the engine is still turning.
        server.send("events", events)


def _load(server: Server) -> Engine | None:
    [(_, config)] = server.receive(wait=True)
    # Collections during the imports find nothing, and take over a second.
    gc.disable()
    try:
        engine = build_engine(EngineConfig(**config))
    except LoadError as error:
        server.send("failed", str(error))
        return None
    except Exception as error:
        logger.debug("The engine failed to load.", exc_info=True)
        server.send("failed", f"The engine failed to load ({summarise(error)})")
        return None
    # A full collection would otherwise walk every object of torch's in mid-stream.
    gc.collect()
    gc.freeze()
    gc.enable()
    server.send("ready", engine.capabilities)
    return engine


def _exit_with_parent() -> None:
    """Standard input is a pipe that the server holds and never writes: it closes as that dies."""
    os.read(0, 1)
    os._exit(1)
