"""The host's time for a step of decodes, with a model that takes none. No GPU can go faster.

The sampler is the GPU's, on so few logits that nearly all of its time is the host's too.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import product
from typing import Any, cast
from unittest import mock

import click
import torch
from torch import Tensor

from mlserver_llm.contract import Capabilities, Job, Sampling
from mlserver_llm.engine.cache.manager import CacheManager
from mlserver_llm.engine.runner import PagedRunner
from mlserver_llm.engine.sampling import device, logprobs
from mlserver_llm.engine.stepping import SteppingEngine
from mlserver_llm.models.base import PagedModel
from mlserver_llm.ops.batch import blocks_for
from mlserver_llm.ops.inputs import Batch

_VOCAB, _STEPS, _BUDGET = 16, 100, 8192
_OPTIONS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "sampled": {"temperature": 0.8, "top_p": 0.95},
    "penalised": {"temperature": 0.8, "top_p": 0.95, "repetition_penalty": 1.1},
}
_PARTS = {"launch": "Inputs", "sample": "Sampling", "collect": "Events"}


class _NullModel:
    device = torch.device("cpu")

    def forward(self, batch: Batch) -> Tensor:
        return torch.zeros(batch.logit_count, _VOCAB)


@click.command()
@click.option("--streams", "counts", type=click.IntRange(1, 1024), multiple=True)
@click.option("--context", default=1024, show_default=True, type=click.IntRange(min=1))
@click.option("--rounds", default=5, show_default=True, type=click.IntRange(min=1))
def host_time(counts: tuple[int, ...], context: int, rounds: int) -> None:
    """At 1, 16, 64 and 256 streams, unless some counts are given."""
    torch.set_num_threads(1)
    click.echo(f"Milliseconds of CPU for a step, after {context} tokens, median of {rounds}\n")
    click.echo(f"| Streams | Options | Step | Schedule | {' | '.join(_PARTS.values())} |")
    click.echo("|---" * 7 + "|")
    runs: dict[tuple[int, str], list[list[float]]] = defaultdict(list)
    # A case's rounds lie far apart, since a machine can be slow for seconds on end.
    for _, streams, name in product(range(rounds), counts or (1, 16, 64, 256), _OPTIONS):
        with mock.patch.object(logprobs, "sample", device.sample):
            runs[streams, name].append(_measure(streams, context, _OPTIONS[name]))
    for (streams, name), measured in runs.items():
        step, *parts = statistics.median_high(measured)
        cells = (f"{1000 * seconds:.2f}" for seconds in (step, step - sum(parts), *parts))
        click.echo(f"| {streams} | {name} | {' | '.join(cells)} |")


def _measure(streams: int, context: int, options: dict[str, Any]) -> list[float]:
    """The seconds of a whole step, and of each of the runner's parts."""
    # The first stream goes on while the others' prompts are read.
    new_tokens = 2 * streams * -(-context // _BUDGET) + 2 * _STEPS
    cache = CacheManager(streams * blocks_for(context + new_tokens), step_tokens=_BUDGET)
    runner = PagedRunner(cast(PagedModel, _NullModel()), cache, overlaps=True)
    engine = SteppingEngine(runner, Capabilities(context + new_tokens, _VOCAB, streams), _BUDGET)
    prompt = [index % _VOCAB for index in range(context)]
    for number in range(streams):
        engine.submit(Job(number, prompt, Sampling(new_tokens, **options), cache_key=str(number)))
    while len(engine.step()) < streams:
        pass

    seconds: dict[str, list[float]] = defaultdict(list)

    def timed(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def timed_call(*arguments: Any) -> Any:
            began = time.thread_time()
            result = call(*arguments)
            seconds[name].append(time.thread_time() - began)
            return result

        return timed_call

    for name in _PARTS:
        setattr(runner, name, timed(name, getattr(runner, name)))
    step = timed("step", engine.step)
    for _ in range(_STEPS):
        assert len(step()) == streams
    return [statistics.median(seconds[name]) for name in ("step", *_PARTS)]


if __name__ == "__main__":
    host_time()
