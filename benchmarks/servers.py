"""Starts the contestants on loopback, and reads their memory."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click
import psutil

MODEL_NAME = "chat"
_START_SECONDS = 600


@dataclass(frozen=True)
class Server:
    url: str
    pid: int | None = None
    ready_seconds: float | None = None
    metrics_url: str | None = None

    def peak_bytes(self) -> int | None:
        """Each process's own peak of resident memory, summed. Known only on Linux."""
        if self.pid is None or sys.platform != "linux":
            return None
        root = psutil.Process(self.pid)
        reports = (Path(f"/proc/{p.pid}/status").read_text() for p in (root, *root.children(True)))
        return sum(int(kb) * 1024 for text in reports for kb in re.findall(r"VmHWM:\s*(\d+)", text))


@contextmanager
def ours(
    model_settings: dict[str, Any],
    backend: str = "transformers",
    tuned: bool = True,
    variables: dict[str, str] | None = None,
) -> Iterator[Server]:
    """Unless `tuned`, MLServer and speculation keep their defaults.

    Replies to random words tend to loop, so speculation would flatter a measurement.
    `variables` join the server's environment, where `PYTHONPATH` can name another checkout.
    """
    model_settings = ({"speculative": False} if tuned else {}) | model_settings
    http, grpc, metrics = free_ports(3)
    server = {"host": "127.0.0.1", **({"debug": False, "parallel_workers": 0} if tuned else {})}
    ports = {"http_port": http, "grpc_port": grpc, "metrics_port": metrics}
    extra = {"backend": backend, "config": {"model_settings": model_settings}}
    settings = {"implementation": "mlserver_llm.LLMRuntime", "parameters": {"extra": extra}}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "settings.json").write_text(json.dumps(server | ports))
        (folder / "model-settings.json").write_text(json.dumps({"name": MODEL_NAME, **settings}))
        command = [str(Path(sys.executable).with_name("mlserver")), "start", "."]
        if variables:
            command = ["env", *map("=".join, variables.items()), *command]
        with _running(command, folder, http, f"/v2/models/{MODEL_NAME}/ready") as started:
            yield replace(started, metrics_url=f"http://127.0.0.1:{metrics}/metrics")


def speculation_off(checkout: Path) -> dict[str, Any]:
    """The settings that turn it off in another checkout, whose kernels must have been built."""
    if not any(checkout.glob("mlserver_llm/**/_cpu_portable*.so")):
        raise click.ClickException(f"{checkout} has no kernels. Run `make lint` there first.")
    # One that speculates only when asked refuses `false`.
    schema = json.loads((checkout / "docs/model-settings.schema.json").read_text())
    setting = schema["$defs"]["ModelSettings"]["properties"]["speculative"]
    return {"speculative": False if "anyOf" in setting else None}


@contextmanager
def peer(command: list[str]) -> Iterator[Server]:
    """A server that takes `--host` and `--port`, and answers at /health."""
    [port] = free_ports(1)
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryDirectory() as name, _running(command, Path(name), port) as started:
        yield started


@contextmanager
def _running(
    command: list[str], folder: Path, port: int, ready: str = "/health"
) -> Iterator[Server]:
    url, log_path = f"http://127.0.0.1:{port}", folder / "log"
    start = time.monotonic()
    with log_path.open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=subprocess.STDOUT)
    try:
        while not _answers(url + ready):
            if process.poll() is not None or time.monotonic() - start > _START_SECONDS:
                tail = log_path.read_text()[-2000:]
                raise click.ClickException(f"{command[0]} did not start:\n{tail}")
            time.sleep(0.1)
        yield Server(url, process.pid, time.monotonic() - start)
    finally:
        process.terminate()
        process.wait()


def _answers(url: str) -> bool:
    try:
        with urllib.request.urlopen(url, timeout=5):
            return True
    except OSError:
        return False


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [bound.getsockname()[1] for bound in sockets]
