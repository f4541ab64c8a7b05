"""A job's progress inside an engine."""

import secrets

from mlserver_llm.contract import Event, FinishReason, Job

NO_TOKEN = -1
"""What the sampler gives for a row whose logits are not finite."""


class Sequence:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.tokens = [*job.prompt, *job.generated]
        self.stop_ids = job.stop_ids
        self.seed = secrets.randbits(63) if job.sampling.seed is None else job.sampling.seed
        self.computed = 0
        """How many of `tokens` have their keys and values stored, or scheduled to be."""
        self.cached_tokens: int | None = None
        """The prompt tokens that were found in the prefix cache, when first admitted."""

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    def append(self, token: int) -> Event:
        if token == NO_TOKEN:
            return Event(
                self.job.id,
                error="The model gave no finite logits. If `dtype` is float16, try bfloat16.",
            )
        self.tokens.append(token)
        reason: FinishReason | None = None
        if token in self.stop_ids:
            reason = "stop"
        elif self.generated >= self.job.sampling.max_tokens:
            reason = "length"
        return Event(
            self.job.id, [token], cached_tokens=self.cached_tokens or 0, finish_reason=reason
        )


def step_failure(sequence: Sequence, error: Exception) -> Event:
    # The message stays in the log: it could describe another client's request.
    return Event(sequence.job.id, error=f"A model step failed with {type(error).__name__}.")
