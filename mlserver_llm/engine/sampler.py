"""Chooses each row's next token under that row's own options.

A row's choice depends only on its logits, its tokens and a number drawn from (seed, position),
so batching and preemption can't change it.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mlserver_llm.contract import Sampling
from mlserver_llm.engine.sequence import NO_TOKEN, Sequence
from mlserver_llm.kernels.transfer import upload

# Most nuclei lie within this many tokens, which spares a CPU the sort of a whole vocabulary.
_LIKELY_NUCLEUS = 256


def sample(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """Takes float32 `[sequences, vocabulary]`, and overwrites it."""
    _adjust(logits, sequences)
    _constrain(logits, sequences)
    tokens = _argmax(logits)
    peaks = logits.gather(1, tokens.unsqueeze(1))
    rows = [row for row, sequence in enumerate(sequences) if not sequence.job.sampling.is_greedy]
    if rows:
        index = upload(torch.tensor(rows), logits.device)
        shifted = logits.index_select(0, index).sub_(peaks.index_select(0, index))
        tokens = tokens.index_copy(0, index, _draw(shifted, [sequences[row] for row in rows]))
    return torch.where(peaks.squeeze(1).isfinite(), tokens, NO_TOKEN)


def _argmax(logits: Tensor) -> Tensor:
    if logits.device.type == "cpu":
        return torch.from_numpy(logits.numpy().argmax(1))  # vectorised, unlike torch's
    return logits.argmax(1)


def _adjust(logits: Tensor, sequences: list[Sequence]) -> None:
    """Applies biases, then the repetition penalty, then the other penalties and `min_tokens`."""
    biases: dict[int, float] = {}
    divisors: dict[int, float] = {}
    costs: dict[int, float] = {}
    for row, sequence in enumerate(sequences):
        sampling, base = sequence.job.sampling, row * logits.shape[1]
        biases.update((base + token, bias) for token, bias in sampling.logit_bias)
        if sampling.repetition_penalty != 1:
            divisors.update((base + t, sampling.repetition_penalty) for t in set(sequence.tokens))
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in Counter(sequence.tokens[len(sequence.job.prompt) :]).items():
                costs[base + token] = sampling.presence_penalty + count * sampling.frequency_penalty
        if sequence.generated < sampling.min_tokens:
            costs.update((base + token, math.inf) for token in sequence.stop_ids)

    def update(values: dict[int, float], change: Callable[[Tensor, Tensor], Tensor]) -> None:
        if values:
            flat = logits.view(-1)
            index = upload(torch.tensor(list(values)), logits.device)
            operand = upload(torch.tensor(list(values.values()), dtype=logits.dtype), logits.device)
            flat.index_copy_(0, index, change(flat.index_select(0, index), operand))

    update(biases, torch.add)
    update(divisors, lambda x, penalty: torch.where(x > 0, x / penalty, x * penalty))
    update(costs, torch.sub)


def _constrain(logits: Tensor, sequences: list[Sequence]) -> None:
    width = logits.shape[1]
    for row, sequence in enumerate(sequences):
        if sequence.guide:
            allowed = sequence.guide.allowed()[:width].ljust(width, b"\0")
            barred = np.frombuffer(allowed, np.uint8) == 0
            if logits.device.type == "cpu":
                np.putmask(logits.numpy()[row], barred, -math.inf)
            else:
                mask = upload(torch.from_numpy(barred), logits.device)
                logits.select(0, row).masked_fill_(mask, -math.inf)


def _draw(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """Inverts each row's cumulative distribution, in vocabulary order."""
    options = [sequence.job.sampling for sequence in sequences]
    temperatures = _column([sampling.temperature for sampling in options], logits)
    probabilities = logits.div_(temperatures).softmax(1)
    if any(s.top_k or s.top_p < 1 or s.min_p for s in options):
        probabilities.mul_(probabilities >= _floors(probabilities, options))
    cumulative = probabilities.cumsum(1, dtype=torch.float64)
    noise = _column([_uniform(s.seed, len(s.tokens)) for s in sequences], cumulative)
    targets = noise * cumulative.narrow(1, -1, 1)
    return torch.searchsorted(cumulative, targets, right=True).squeeze(1)


def _floors(probabilities: Tensor, options: list[Sampling]) -> Tensor:
    """Each row's least probability that passes top_k, then top_p, then min_p."""
    vocabulary = probabilities.shape[1]
    top_ks = [s.top_k if s.top_k < vocabulary else 0 for s in options]
    top_k = _column([k or vocabulary for k in top_ks], probabilities, torch.long)
    # Infinite, so that rounding can't make a top_p of 1 cut the tail.
    top_p = _column([s.top_p if s.top_p < 1 else math.inf for s in options], probabilities)
    min_p = _column([s.min_p for s in options], probabilities)
    # Only a nucleus without a top_k can reach beyond the first try. A GPU sorts everything
    # then, since the host would have to wait to learn whether it does.
    bounded = all(k or s.top_p >= 1 for k, s in zip(top_ks, options, strict=True))
    count = min(max(_LIKELY_NUCLEUS, *top_ks), vocabulary)
    if not bounded and probabilities.device.type != "cpu":
        count = vocabulary
    while True:
        best = probabilities.topk(count, dim=1).values
        mass = best.cumsum(1, dtype=torch.float64)
        total = torch.where(top_k < vocabulary, mass.gather(1, top_k.clamp(max=count) - 1), 1.0)
        nucleus = (mass < top_p * total).sum(1, keepdim=True) + 1
        open_ended = (nucleus > count) & (top_k > count)
        if bounded or count == vocabulary or not (open_ended & (top_p < math.inf)).any():
            break
        count = min(count * 16, vocabulary)
    kept = nucleus.minimum(top_k).clamp(max=count)
    floors = torch.where(open_ended, 0.0, best.gather(1, kept - 1))
    return floors.maximum(min_p * best.narrow(1, 0, 1))


def _column(
    values: list[float] | list[int], like: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    return upload(torch.tensor(values, dtype=dtype or like.dtype).unsqueeze(1), like.device)


def _uniform(seed: int, position: int) -> float:
    digest = hashlib.blake2b(f"{seed}:{position}".encode(), digest_size=6).digest()
    return int.from_bytes(digest, "big") / 2**48
