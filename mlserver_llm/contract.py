"""What passes between the server and an engine: token ids and plain values.

Standard library only, so that a worker can run in any interpreter.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class EngineConfig:
    """A model's settings, with paths resolved. `None` leaves the choice to the engine."""

    model: str
    backend: str = "transformers"
    revision: str | None = None
    trust_remote_code: bool = False
    device: str = "auto"
    dtype: str = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    runner: str = "auto"
    threads: int | None = None
    max_model_len: int | None = None
    kv_tokens: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    enable_prefix_caching: bool = True
    gpu_memory_utilization: float = 0.9
    hub_kwargs: dict[str, Any] = field(default_factory=dict)
    load_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Sampling:
    """How to choose tokens and when to stop. Each default leaves the model's choice as it is."""

    max_tokens: int
    """0 only with `prompt_logprobs`; the prompt may then fill the context."""
    min_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Sequence[tuple[int, float]] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    """Asks for each new token's `Logprob`, with this many of the likeliest tokens."""
    prompt_logprobs: bool = False
    """Asks the same for the prompt's tokens, unless the job resumes from `generated`."""


@dataclass(frozen=True)
class Job:
    id: int
    prompt: Sequence[int]
    sampling: Sampling
    eos_token_ids: Sequence[int] = ()
    generated: Sequence[int] = ()
    """Tokens from an earlier engine. They count toward the limits, and are not sent again."""

    @property
    def stop_ids(self) -> frozenset[int]:
        eos = () if self.sampling.ignore_eos else self.eos_token_ids
        return frozenset((*self.sampling.stop_token_ids, *eos))


@dataclass(frozen=True)
class Logprob:
    """Finite, and from the model's own distribution: before bias, penalties and temperature."""

    logprob: float
    top: Sequence[tuple[int, float]] = ()
    """The likeliest ids in this place, best first."""


@dataclass(frozen=True)
class Event:
    """A job's progress. One with a finish reason or an error is its last."""

    job: int
    tokens: Sequence[int] = ()
    """New ids, including the stop id that ends the job."""
    text: str = ""
    """In place of ids, from a server that gives none; it stands for `text_tokens` tokens."""
    text_tokens: int = 0
    cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    error: str | None = None
    logprobs: Sequence[Logprob] = ()
    """One for each of `tokens`, if asked."""
    prompt_logprobs: Sequence[Logprob] = ()
    """Those of the next prompt tokens, from the second on. All come before any new token."""

    @property
    def is_last(self) -> bool:
        return self.finish_reason is not None or self.error is not None


@dataclass(frozen=True)
class Capabilities:
    max_model_len: int
    vocab_size: int
    max_num_seqs: int
    continues_prompt: bool = True
    """False when the reply is a text of its own, as from an encoder-decoder."""
    unsupported_options: Sequence[str] = ()
    """Fields of `Sampling` that must keep their defaults."""


class Engine(Protocol):
    """Called from one thread. Jobs arrive already checked against `capabilities`."""

    capabilities: Capabilities

    def submit(self, job: Job) -> None: ...

    def cancel(self, job_id: int) -> None:
        """Frees a job's work. The job may have ended already."""

    def step(self) -> list[Event]:
        """Does, or briefly waits for, some work. Called only while jobs are open."""

    def close(self) -> None: ...
