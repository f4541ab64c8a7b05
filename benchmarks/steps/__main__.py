"""Compares this checkout's engine with another's, finely enough to tell 2% on a noisy machine.

Both run the race's workloads at once and take turns step by step, so whatever slows the machine
slows both. There is no server, and no speculation.
"""

import json
import os
import statistics
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import click
from transformers import AutoTokenizer

from benchmarks.race import MODEL
from benchmarks.servers import speculation_off
from benchmarks.workloads import WORKLOADS

_THIS_CHECKOUT = Path(__file__).parents[2]
Process = subprocess.Popen[str]
Job = tuple[int, list[int], int]
"""Its id, its prompt, and how many tokens to generate."""


class _Side:
    """One engine's work on a workload's jobs."""

    def __init__(self, engine: Process, jobs: list[Job], clients: int) -> None:
        self._engine, self._waiting, self._clients = engine, deque(jobs), clients
        self._open = 0
        self.seconds = 0.0

    @property
    def is_done(self) -> bool:
        return not (self._open or self._waiting)

    def step(self) -> None:
        assert self._engine.stdin and self._engine.stdout
        room = min(self._clients - self._open, len(self._waiting))
        jobs = [self._waiting.popleft() for _ in range(room)]
        print(json.dumps(jobs), file=self._engine.stdin, flush=True)
        if not (answer := self._engine.stdout.readline()):
            raise click.ClickException("An engine failed, with the error above.")
        seconds, ended = json.loads(answer)
        self.seconds += seconds
        self._open += room - ended


@click.command()
@click.argument("other", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--quantization", default="int8", show_default=True)
@click.option("--rounds", default=3, show_default=True, type=click.IntRange(min=1))
@click.option("--workload", "names", type=click.Choice(list(WORKLOADS)), multiple=True)
def main(other: Path, quantization: str, rounds: int, names: tuple[str, ...]) -> None:
    """OTHER is a checkout with its kernels built."""
    tokenizer, ids = AutoTokenizer.from_pretrained(MODEL), count()
    kind = None if quantization == "none" else quantization
    settings = {"model": MODEL, "device": "cpu", "quantization": kind}

    def encode(messages: list[dict[str, str]]) -> list[int]:
        encoded: Any = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        return list(encoded["input_ids"])

    template_tokens = len(encode([{"role": "user", "content": ""}]))
    with _started(_THIS_CHECKOUT, settings) as ours, _started(other, settings) as theirs:
        _speed_ratio(ours, theirs, [(next(ids), list(range(1000, 1032)), 16)], 1)  # warms up
        click.echo(f"{MODEL}, quantization={quantization}, median of {rounds}\n")
        click.echo("| Workload | Our speed, as a multiple of the other's |\n|---|---|")
        for name in names or ("solo", "crowd", "rag"):
            workload, ratios = WORKLOADS[name], []
            for seed in range(rounds):
                calls = workload.calls(seed, template_tokens)
                jobs = [(next(ids), encode(call.messages), call.new_tokens) for call in calls]
                ratios.append(_speed_ratio(ours, theirs, jobs, workload.clients))
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            click.echo(f"| `{name}` | {statistics.median(ratios):.2f}x ({spread}) |")


@contextmanager
def _started(checkout: Path, settings: dict[str, Any]) -> Iterator[Process]:
    own = json.dumps(settings | speculation_off(checkout))
    command = [sys.executable, str(Path(__file__).with_name("engine.py")), own]
    variables, pipe = os.environ | {"PYTHONPATH": str(checkout.resolve())}, subprocess.PIPE
    with subprocess.Popen(command, env=variables, stdin=pipe, stdout=pipe, text=True) as process:
        yield process


def _speed_ratio(ours: Process, theirs: Process, jobs: list[Job], clients: int) -> float:
    sides = [_Side(engine, jobs, clients) for engine in (ours, theirs)]
    while going := [side for side in sides if not side.is_done]:
        for side in going:
            side.step()
    return sides[1].seconds / sides[0].seconds


if __name__ == "__main__":
    main()
