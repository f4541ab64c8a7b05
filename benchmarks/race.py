"""Races this runtime against llama.cpp, and prints the table for docs/performance.md."""

import asyncio
import secrets
import statistics
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import click

from benchmarks import servers
from benchmarks.peer import LlamaCpp
from mlserver_llm import host
from mlserver_llm.bench.client import BenchError
from mlserver_llm.bench.run import Result, measure
from mlserver_llm.bench.workloads import WORKLOADS, Workload
from mlserver_llm.kernels.native.library import choose_isa

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_PEER_FORMATS = {"none": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
Start = Callable[[], AbstractContextManager[servers.Server]]


@dataclass(frozen=True)
class Round:
    results: list[Result]
    peak_bytes: int | None
    ready_seconds: float | None


@click.command()
@click.argument("peer")
@click.option("--rounds", default=3, show_default=True, type=click.IntRange(min=1))
@click.option("--quantization", type=click.Choice(list(_PEER_FORMATS)), default="none")
def race(peer: str, rounds: int, quantization: str) -> None:
    """PEER is the path of a native llama-server, or the URL of a server with the same model."""
    threads = host.usable_cpus()
    settings, kind = {"model": MODEL, "quantization": quantization}, _PEER_FORMATS[quantization]
    contestants: dict[str, Start] = {"mlserver-llm": lambda: servers.ours(settings)}
    with tempfile.TemporaryDirectory() as folder:
        if "://" in peer:
            contestants["peer, build unchecked"] = lambda: nullcontext(servers.Server(peer))
        else:
            llama = LlamaCpp(peer, MODEL, Path(folder))
            contestants[f"llama.cpp {kind}"] = lambda: llama.serve(kind, threads)

        history: dict[str, list[Round]] = {name: [] for name in contestants}
        for _ in range(rounds):
            # They take turns on the same prompts, so that a noisy minute hurts both.
            seed = secrets.randbits(32)
            for name, start in contestants.items():
                history[name].append(done := run_round(start, seed, list(WORKLOADS.values())))
                scores = (f"{r.workload} {r.tokens_per_s:.1f}" for r in done.results)
                click.echo(f"{name}: {', '.join(scores)}", err=True)

    setup = f"quantization={quantization}, {threads} threads, isa={choose_isa()}"
    click.echo(f"\n{MODEL}, {setup}, median of {rounds}\n")
    click.echo(_table(history))


def run_round(start: Start, seed: int, workloads: list[Workload]) -> Round:
    with start() as server:
        try:
            results = asyncio.run(measure(server.url, servers.MODEL_NAME, workloads, seed))
        except BenchError as error:
            raise click.ClickException(str(error)) from None
        if any(result.generated_tokens != result.asked_tokens for result in results):
            raise click.ClickException(f"{server.url} did not generate the tokens asked for.")
        return Round(results, server.peak_bytes(), server.ready_seconds)


def _table(history: dict[str, list[Round]]) -> str:
    rows = [["Server", *(f"`{name}`" for name in WORKLOADS), "Peak memory", "Ready in"]]
    rows.append(["---"] * len(rows[0]))
    medians = []
    for name, rounds in history.items():
        by_workload = zip(*(done.results for done in rounds), strict=True)
        scores = [[result.tokens_per_s for result in results] for results in by_workload]
        medians.append([statistics.median(values) for values in scores])
        peaks = [done.peak_bytes for done in rounds if done.peak_bytes]
        starts = [done.ready_seconds for done in rounds if done.ready_seconds]
        rows.append(
            [
                name,
                *(f"{statistics.median(s):.1f} ({min(s):.0f} to {max(s):.0f})" for s in scores),
                f"{max(peaks) / 1e9:.2f} GB" if peaks else "",
                f"{statistics.median(starts):.1f} s" if starts else "",
            ]
        )
    rows.append(["Ratio", *(f"{a / b:.2f}x" for a, b in zip(*medians, strict=True)), "", ""])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    race()
