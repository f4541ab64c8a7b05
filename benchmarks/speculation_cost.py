"""What the default speculation costs where it is at its worst, finely enough to tell 2%.

Two engines share one model in one process, and take turns step by step, so that whatever slows the
machine slows both. `control` has neither speculate, and so shows the method's own error.
"""

import random
import statistics
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import click
import transformers
from torch import Tensor

from benchmarks.random_model import write_random_model
from benchmarks.shapes import SHAPES
from benchmarks.tasks import EDITS, QUESTIONS
from mlserver_llm.backends import build_engine
from mlserver_llm.backends.transformers.sizing import step_limits
from mlserver_llm.contract import EngineConfig, Job, Sampling
from mlserver_llm.engine.runner import ModelRunner
from mlserver_llm.engine.scheduler import Work
from mlserver_llm.engine.stepping import SteppingEngine

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MOST_COST = 0.02
_STALL = 1.2
_WORDS = range(1000, 9000)


@dataclass(frozen=True)
class _Case:
    clients: int
    requests: int
    new_tokens: int
    prompt_tokens: int = 24
    texts: tuple[str, ...] = ()
    """In place of random prompts."""
    temperature: float = 0.0
    choices: int = 0
    """Each token is any of so many, at random: there is always a match, and it is seldom right."""
    cached: bool = False
    """All requests have one prompt, which is in the prefix cache already."""


_CASES = {
    "control": _Case(1, 2, 100, choices=8),
    "edit": _Case(1, 2, 150, texts=tuple(edit.prompt for edit in EDITS)),
    "prose": _Case(1, 3, 100, texts=tuple(QUESTIONS)),
    "sampled": _Case(1, 3, 100, texts=tuple(QUESTIONS), temperature=1.0),
    "wrong": _Case(1, 3, 100, choices=50),
    "teasing": _Case(1, 3, 100, choices=6),
    "short": _Case(1, 50, 4, choices=8),
    "long-prompt": _Case(1, 40, 4, prompt_tokens=2000, choices=50, cached=True),
    "crowd-sampled": _Case(16, 16, 100, texts=tuple(QUESTIONS), temperature=1.0),
    "crowd-teasing": _Case(8, 8, 150, choices=4),
    "crowd-wrong": _Case(64, 64, 50, prompt_tokens=4, choices=20),
    "crowd-short": _Case(16, 160, 5, prompt_tokens=8, choices=8),
}


class _StallFreeClock:
    """Stops while a forward pass is far slower than the last ones of its size, on either side."""

    def __init__(self, runner: ModelRunner) -> None:
        self._forward, self._stalled_s = runner.forward, 0.0
        self._recent: dict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=7))
        runner.forward = self._timed  # type: ignore[method-assign]

    def __call__(self) -> float:
        return time.perf_counter() - self._stalled_s

    def _timed(self, batch: list[Work]) -> Tensor:
        began = time.perf_counter()
        logits = self._forward(batch)
        seconds = time.perf_counter() - began
        rows = sum(work.end - work.start + len(work.draft_tokens) for work in batch)
        (recent := self._recent[len(batch), rows]).append(seconds)
        self._stalled_s += max(0, seconds - _STALL * statistics.median_low(recent))
        return logits


class _Side:
    """One engine's work on a case's jobs."""

    def __init__(self, engine: SteppingEngine, jobs: list[Job], clients: int) -> None:
        self._engine, self._waiting, self._clients = engine, deque(jobs), clients
        self._open = 0
        self.replies: dict[int, list[int]] = {job.id: [] for job in jobs}
        self.seconds, self.tokens = 0.0, 0

    @property
    def is_done(self) -> bool:
        return not (self._open or self._waiting)

    def step(self, clock: Callable[[], float]) -> None:
        while self._waiting and self._open < self._clients:
            # A key of its own, or one side would find the other's prompts in the cache.
            self._engine.submit(replace(self._waiting.popleft(), cache_key=str(id(self._engine))))
            self._open += 1
        began = clock()
        events = self._engine.step()
        self.seconds += clock() - began
        for event in events:
            if event.error:
                raise click.ClickException(event.error)
            self.replies[event.job] += event.tokens
            self.tokens += len(event.tokens)
            self._open -= event.is_last


@click.command()
@click.option("--shape", type=click.Choice(list(SHAPES)), help="Random weights of this shape.")
@click.option("--layers", type=click.IntRange(min=1), help="Of the shape, only so many.")
@click.option("--quantization", default="int8", show_default=True)
@click.option("--rounds", default=3, show_default=True, type=click.IntRange(min=1))
@click.option("--case", "names", type=click.Choice(list(_CASES)), multiple=True)
def speculation_cost(
    shape: str | None, layers: int | None, quantization: str, rounds: int, names: tuple[str, ...]
) -> None:
    """All cases, unless some are named. It fails if one costs over 2%, or changes a reply."""
    with tempfile.TemporaryDirectory() as folder:
        if shape:
            cut = {"num_hidden_layers": layers} if layers else {}
            write_random_model(SHAPES[shape] | cut, Path(folder))
        kind = None if quantization == "none" else quantization
        config = EngineConfig(folder if shape else _MODEL, device="cpu", quantization=kind)
        on = cast(SteppingEngine, build_engine(config))
        tokenizer = transformers.AutoTokenizer.from_pretrained(config.model)
    if not on.speculator:
        raise click.ClickException("This model does not speculate by default here.")

    def plain() -> SteppingEngine:
        return SteppingEngine(on.runner, on.capabilities, step_limits(config, "cpu")[1])

    def encode(text: str) -> list[int]:
        chat = [{"role": "user", "content": text}]
        encoded: Any = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        return list(encoded["input_ids"])

    click.echo(f"{shape or _MODEL}, quantization={quantization}, median of {rounds}\n")
    click.echo("| Case | Tokens/s off | Speed on | Guesses accepted |\n" + "|---" * 4 + "|")
    off, dear, race = plain(), [], partial(_race, clock=_StallFreeClock(on.runner))
    race([off, plain()], _jobs(_CASES["short"], 0, encode)[:4], 2)
    for name in names or _CASES:
        case, engines = _CASES[name], [off, plain() if name == "control" else on]
        if case.cached:
            race(engines, _jobs(case, 0, encode)[:1], 1)
        before = on.report()
        races = [race(engines, _jobs(case, seed, encode), case.clients) for seed in range(rounds)]
        ratios = [without.seconds / with_it.seconds for without, with_it in races]
        speed = statistics.median(without.tokens / without.seconds for without, _ in races)
        after, ratio = on.report(), statistics.median(ratios)
        proposed = (after.proposed or 0) - (before.proposed or 0)
        click.echo(
            f"| `{name}` | {speed:.0f} | {ratio:.3f}x ({min(ratios):.3f} to {max(ratios):.3f}) "
            f"| {after.accepted - before.accepted} of {proposed} |"
        )
        dear += [name] * (ratio < 1 / (1 + _MOST_COST))
    if dear:
        raise click.ClickException(f"It costs more than {_MOST_COST:.0%} in {', '.join(dear)}.")


def _jobs(case: _Case, seed: int, encode: Callable[[str], list[int]]) -> list[Job]:
    source, jobs = random.Random(seed), []
    for number in range(case.requests):
        words = source.sample(_WORDS, case.choices) or _WORDS
        prompt = source.choices(words, k=case.prompt_tokens)
        if case.cached:
            prompt = random.Random(0).choices(_WORDS, k=case.prompt_tokens)
        if case.texts:
            prompt = encode(case.texts[(seed * case.requests + number) % len(case.texts)])
        sampling = Sampling(
            case.new_tokens, temperature=case.temperature, seed=source.getrandbits(32)
        )
        if case.choices:
            sampling = replace(sampling, temperature=1000.0, allowed_token_ids=words)
        jobs.append(Job(number, prompt, sampling))
    return jobs


def _race(
    engines: list[SteppingEngine], jobs: list[Job], clients: int, clock: Callable[[], float]
) -> list[_Side]:
    """The side that is behind takes the next step. Of two that are level, either may."""
    sides = [_Side(engine, jobs, clients) for engine in engines]
    while going := [side for side in sides if not side.is_done]:
        min(going, key=lambda side: (side.tokens, random.random())).step(clock)
    if sides[0].replies != sides[1].replies:
        raise click.ClickException("Speculation changed a reply.")
    return sides


if __name__ == "__main__":
    speculation_cost()
