"""Serves random weights of Llama-3-8B's shape as int4, and prints the peak of memory (on Linux)."""

import json
import re
import tempfile
import threading
import time
import urllib.request
from pathlib import Path

import click
import psutil

from benchmarks import servers
from benchmarks.random_model import write_random_model
from benchmarks.shapes import LLAMA_3_8B


@click.command()
def memory() -> None:
    """Needs 16 GB in the temporary folder, which should be on a disk."""
    with tempfile.TemporaryDirectory() as folder:
        write_random_model(LLAMA_3_8B, Path(folder))
        samples, done = [0], threading.Event()

        def watch() -> None:
            while not done.wait(0.05):
                samples.append(_children_bytes())

        threading.Thread(target=watch, daemon=True).start()
        with servers.ours({"model": folder, "quantization": "int4"}) as server:
            seconds = [_generate(server.url, tokens) for tokens in (1, 65)]
            done.set()
            mapped = server.peak_bytes() or 0
    click.echo(f"Ready in {server.ready_seconds:.0f} s")
    click.echo(f"One stream: {64 / seconds[1]:.1f} tokens/s")
    click.echo(f"Peak: {max(samples) / 2**30:.2f} GiB; with mapped files, {mapped / 2**30:.2f} GiB")


def _generate(url: str, tokens: int) -> float:
    body = {"prompt": "The ferry left at six. " * 80, "max_tokens": tokens, "ignore_eos": True}
    start = time.monotonic()
    with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as reply:
        if json.load(reply)["usage"]["completion_tokens"] != tokens:
            raise click.ClickException("The server did not generate the tokens asked for.")
    return time.monotonic() - start


def _children_bytes() -> int:
    """Without the page cache."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        try:
            status = Path(f"/proc/{child.pid}/status").read_text()
        except OSError:
            continue
        total += sum(int(kb) * 1024 for kb in re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))
    return total


if __name__ == "__main__":
    memory()
