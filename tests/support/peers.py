"""Real servers for the remote backend, on loopback."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.support.server import wait_until

ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}


def find_llama_server():
    if path := os.environ.get("MLSERVER_LLM_TEST_LLAMA_SERVER") or shutil.which("llama-server"):
        return path
    return pytest.skip("no llama-server on PATH or in MLSERVER_LLM_TEST_LLAMA_SERVER")


def find_vllm_python():
    if path := os.environ.get("MLSERVER_LLM_TEST_VLLM_PYTHON"):
        return path
    return pytest.skip("MLSERVER_LLM_TEST_VLLM_PYTHON names no interpreter that has vLLM")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as bound:
        return bound.getsockname()[1]


@contextmanager
def running(command, log):
    """Yields the server's URL once it is healthy."""
    port = free_port()
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as out:
        process = subprocess.Popen(
            command, env=os.environ | ON_LOOPBACK, stdout=out, stderr=out, start_new_session=True
        )

    def is_healthy():
        assert process.poll() is None, log.read_text()[-5000:]
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

    try:
        wait_until(is_healthy, 900)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
