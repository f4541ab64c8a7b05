"""Races this runtime against llama.cpp, and prints the table for docs/performance.md."""

import asyncio
import json
import os
import secrets
import shlex
import shutil
import statistics
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import click

from benchmarks import servers
from benchmarks.peer import LlamaCpp
from benchmarks.random_model import write_random_model
from benchmarks.shapes import SHAPES
from benchmarks.workloads import SAMPLING, WORKLOADS
from mlserver_llm import host
from mlserver_llm.cli.bench.client import BenchError
from mlserver_llm.cli.bench.run import Result, measure
from mlserver_llm.cli.bench.workloads import Workload
from mlserver_llm.ops.cpu.library import choose_isa

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_OURS, _EARLIER = "mlserver-llm", "the other checkout"
_PEER_FORMATS = {"none": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
_WORKLOADS_BY_SHAPE = {
    None: ("solo", "crowd", "rag"),
    "1.5B": ("solo", "crowd-once"),
    "8B": ("solo-once", "crowd-small"),
    "hybrid": ("solo", "crowd-small", "rag"),
    "experts": ("solo", "crowd-small", "rag"),
}
Start = Callable[[], AbstractContextManager[servers.Server]]


@dataclass(frozen=True)
class Round:
    results: list[Result]
    peak_bytes: int | None
    ready_seconds: float | None


History = dict[str, list[Round]]


@click.command()
@click.argument("peer")
@click.option("--rounds", type=click.IntRange(min=1), help="3, or 1 with --shape.")
@click.option("--quantization", type=click.Choice(list(_PEER_FORMATS)), default="none")
@click.option("--shape", type=click.Choice(list(SHAPES)), help=f"Random weights, not {MODEL}.")
@click.option(
    "--workload",
    "names",
    type=click.Choice(list(WORKLOADS)),
    multiple=True,
    help="May be repeated. The default suits the model's size.",
)
@click.option("--sampled", is_flag=True, help="Temperature 0.8 and top_p 0.95, not greedy.")
@click.option(
    "--peer-args",
    "variants",
    multiple=True,
    default=[""],
    help="More flags for llama-server. If repeated, each set races, and the fastest counts.",
)
@click.option(
    "--against",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Race another checkout too, with its kernels built.",
)
@click.option(
    "--work",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Keep the written models in this folder, for the next run.",
)
@click.option("--prepare", is_flag=True, help="Only write the models into --work.")
@click.option(
    "--json",
    "report",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Write the results here too, for benchmarks.plot.",
)
def race(
    peer: str,
    rounds: int | None,
    quantization: str,
    shape: str | None,
    names: tuple[str, ...],
    sampled: bool,
    variants: tuple[str, ...],
    against: Path | None,
    work: Path | None,
    prepare: bool,
    report: Path | None,
) -> None:
    """PEER is the path of a native llama-server, or the URL of a server with the same model."""
    if prepare and not work:
        raise click.UsageError("--prepare needs --work, to keep what it writes.")
    if "://" in peer and any(variants):
        raise click.UsageError("--peer-args needs the path of llama-server, not a URL.")
    if report:
        report.parent.mkdir(parents=True, exist_ok=True)
    threads, kind = host.usable_cpus(), _PEER_FORMATS[quantization]
    rounds = rounds or (1 if shape else 3)
    workloads = [
        replace(WORKLOADS[name], options=SAMPLING if sampled else {})
        for name in dict.fromkeys(names or _WORKLOADS_BY_SHAPE[shape])
    ]
    with tempfile.TemporaryDirectory() as scratch:
        folder = (work or Path(scratch)) / (shape or Path(MODEL).name)
        folder.mkdir(parents=True, exist_ok=True)
        model = _random_model(shape, folder) if shape else MODEL
        settings = {"model": model, "quantization": quantization}
        contestants: dict[str, Start] = {_OURS: partial(servers.ours, settings)}
        if against:
            own, path = settings | servers.speculation_off(against), {"PYTHONPATH": str(against)}
            contestants[_EARLIER] = partial(servers.ours, own, variables=path)
        if "://" in peer:
            contestants["peer, build unchecked"] = lambda: nullcontext(servers.Server(peer))
        else:
            llama = LlamaCpp(peer, model, folder)
            llama.gguf(kind)
            for flags in variants:
                start = partial(llama.serve, kind, threads, workloads, shlex.split(flags))
                contestants[f"llama.cpp {kind} {flags}".strip()] = start
        os.sync()  # or the files would be flushed during someone's turn
        if prepare:
            return
        history = _take_turns(contestants, workloads, rounds)

    title = f"Random weights, {shape}" if shape else Path(MODEL).name
    setup = {"quantization": quantization, "sampled": sampled, "threads": threads}
    setup |= {"isa": choose_isa()}
    stated = ", ".join(f"{key}={value}" for key, value in setup.items())
    click.echo(f"\n{title}, {stated}, median of {rounds}\n\n{_table(history)}")
    if report:
        content = {"model": title, **setup, "peer_format": kind, "scores": scores(history)}
        content["rounds"] = {name: list(map(asdict, done)) for name, done in history.items()}
        report.write_text(json.dumps(content, indent=2))


def _random_model(shape: str, folder: Path) -> str:
    if not (model := folder / "model").exists():
        part = folder / "model.part"
        shutil.rmtree(part, ignore_errors=True)
        part.mkdir()
        write_random_model(SHAPES[shape], part)
        part.rename(model)
    return str(model)


def _take_turns(contestants: dict[str, Start], workloads: list[Workload], rounds: int) -> History:
    """On the same prompts, so that a noisy minute hurts all."""
    history: History = {name: [] for name in contestants}
    for _ in range(rounds):
        seed = secrets.randbits(32)
        for name, start in contestants.items():
            history[name].append(done := run_round(start, seed, workloads))
            speeds = (f"{r.workload} {r.tokens_per_s:.2f}" for r in done.results)
            click.echo(f"{name}: {', '.join(speeds)}", err=True)
    return history


def run_round(start: Start, seed: int, workloads: list[Workload]) -> Round:
    with start() as server:
        try:
            results = asyncio.run(measure(server.url, servers.MODEL_NAME, workloads, seed))
        except BenchError as error:
            raise click.ClickException(str(error)) from None
        if any(result.generated_tokens != result.asked_tokens for result in results):
            raise click.ClickException(f"{server.url} did not generate the tokens asked for.")
        return Round(results, server.peak_bytes(), server.ready_seconds)


def scores(history: History) -> dict[str, dict[str, float]]:
    """For each workload, our median and that of the peer which is fastest on it."""
    ours = _speeds(history[_OURS])
    peers = [_speeds(rounds) for name, rounds in history.items() if name not in (_OURS, _EARLIER)]
    return {
        workload: {
            "ours": statistics.median(values),
            "peer": max(statistics.median(peer[workload]) for peer in peers),
        }
        for workload, values in ours.items()
    }


def _speeds(rounds: list[Round]) -> dict[str, list[float]]:
    by_workload = zip(*(done.results for done in rounds), strict=True)
    return {results[0].workload: [r.tokens_per_s for r in results] for results in by_workload}


def _table(history: History) -> str:
    ratios = {name: pair["ours"] / pair["peer"] for name, pair in scores(history).items()}
    rows = [["Server", *(f"`{name}`" for name in ratios), "Peak memory", "Ready in"]]
    rows.append(["---"] * len(rows[0]))
    for name, rounds in history.items():
        peaks = [done.peak_bytes for done in rounds if done.peak_bytes]
        starts = [done.ready_seconds for done in rounds if done.ready_seconds]
        rows.append(
            [
                name,
                *map(_cell, _speeds(rounds).values()),
                f"{max(peaks) / 1e9:.2f} GB" if peaks else "",
                f"{statistics.median(starts):.1f} s" if starts else "",
            ]
        )
    rows.append(["Ratio", *(f"{ratio:.2f}x" for ratio in ratios.values()), "", ""])
    if _EARLIER in history:
        pairs = zip(*(_speeds(history[name]).values() for name in (_OURS, _EARLIER)), strict=True)
        gains = (statistics.median(now) / statistics.median(then) for now, then in pairs)
        rows.append([f"Ratio to {_EARLIER}", *(f"{gain:.2f}x" for gain in gains), "", ""])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cell(speeds: list[float]) -> str:
    median = statistics.median(speeds)
    places = 2 if median < 10 else 1
    spread = f" ({min(speeds):.{places - 1}f} to {max(speeds):.{places - 1}f})"
    return f"{median:.{places}f}{spread if len(speeds) > 1 else ''}"


if __name__ == "__main__":
    race()
