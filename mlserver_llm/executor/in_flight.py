"""The server's state for one job, from which any new engine can resume it."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from mlserver_llm.contract import Capabilities, Event, Job
from mlserver_llm.errors import EngineError, RequestError
from mlserver_llm.executor.request_stats import RequestStats

Encode = Callable[[str], list[int]]

_CRASHES_OF_A_SUSPECT = 2
# For a job that dies a token or two further on each time.
_TOKENS_THAT_CLEAR, _MOST_CRASHES = 8, 5


class InFlightJob:
    """One open job.

    `max_tokens` bounds its unread events, so the engine never waits for a client.
    """

    __slots__ = (
        "_arrived", "_count", "_count_at_crash", "_crashed_alone", "_crashes", "_gaps",
        "_last_token", "_on_change", "_rescored", "_scored", "_stats", "_steady_cached",
        "_submitted", "_texts", "_to_repeat", "_tokens", "engine_id", "events", "failure", "job",
        "new_tokens", "timeout",
    )  # fmt: skip

    def __init__(self, job: Job, stats: RequestStats, on_change: Callable[[], object]) -> None:
        """`on_change` is called after each new event, and when the job ends."""
        self.job = job
        self.events: deque[Event] = deque()
        self.new_tokens: list[int] = []
        """Unread tokens that follow `events`, and that brought no other news."""
        self.failure: RequestError | None = None
        self.timeout: asyncio.TimerHandle | None = None
        self.engine_id = 0
        self._crashes = 0  # engines that died with it since it last made progress
        self._crashed_alone = False  # the last of them had no other job
        self._stats, self._gaps, self._on_change = stats, stats.token_gaps, on_change
        self._tokens: list[int] = []
        self._texts: list[str] = []  # from a server that gives no ids
        self._count = self._count_at_crash = 0
        self._scored = self._rescored = 0
        self._to_repeat: list[int | str] = []
        self._arrived = time.monotonic()
        self._submitted: float | None = None
        self._last_token = 0.0
        self._steady_cached: int | None = None  # its cached tokens, while `take_token` will do

    @property
    def is_suspect(self) -> bool:
        return self._crashes >= _CRASHES_OF_A_SUSPECT

    @property
    def is_to_blame(self) -> bool:
        """Whether to fail this suspect, now that the engine has died with it running alone.

        Once is no proof. Suspects take turns, so a kill from outside always finds one of them.
        """
        has_repeated = self._crashed_alone and self._count == self._count_at_crash
        return has_repeated or self._crashes >= _MOST_CRASHES

    def note_crash(self, was_alone: bool) -> None:
        self._crashes += 1
        self._count_at_crash, self._crashed_alone = self._count, was_alone

    def next_job(self, limits: Capabilities, encode: Encode) -> Job | None:
        """Returns the job that resumes from the tokens so far; `None` if it is complete."""
        job, is_new = self.job, self._submitted is None
        self._submitted = self._submitted or time.monotonic()
        self._rescored, self._steady_cached = 0, None
        if job.constraint and not limits.resumes_constraints:
            # The engine's grammar starts at the reply's first token, so the reply is made again.
            if job.sampling.seed is None and not job.sampling.is_greedy:
                self.job = job = _with(job, seed=secrets.randbits(63))
            self._to_repeat = [*(self._tokens or "".join(self._texts))]
        elif not is_new:
            tokens = self._tokens or encode("".join(self._texts))
            most = job.sampling.max_tokens - self._count + len(tokens)
            job = replace(_with(job, max_tokens=most), generated=[*job.generated, *tokens])
        # An engine may come back with less memory.
        room = limits.max_model_len - (len(job.prompt) if limits.continues_prompt else 1)
        if room < min(job.sampling.max_tokens, 1):
            raise EngineError(
                f"The engine restarted with a context of only {limits.max_model_len} tokens, "
                "which the prompt fills."
            )
        if job.sampling.max_tokens > room:
            job = _with(job, max_tokens=room)
        return None if job.generated and len(job.generated) >= job.sampling.max_tokens else job

    def unread(self) -> deque[Event]:
        """Returns `events`, after making one more of `new_tokens`."""
        if self.new_tokens:
            self.events.append(Event(self.engine_id, self.new_tokens))
            self.new_tokens = []
        return self.events

    def take_token(self, token: int, cached_tokens: int, now: float) -> bool:
        """Takes a token in the middle of a reply, without an `Event`. False if it needs one."""
        if cached_tokens != self._steady_cached:
            return False
        self._tokens.append(token)
        self.new_tokens.append(token)
        self._count += 1
        self._gaps.append(now - self._last_token)
        self._last_token = now
        self._on_change()
        return True

    def take(self, event: Event, now: float) -> None:
        if event.prompt_logprobs:
            known = max(0, self._scored - self._rescored)
            self._rescored += len(event.prompt_logprobs)
            self._scored = max(self._scored, self._rescored)
            event = replace(event, prompt_logprobs=event.prompt_logprobs[known:])
        if self._to_repeat:
            event = self._without_repeated(event)
        self._tokens += event.tokens
        if event.text:
            self._texts.append(event.text)
        if count := len(event.tokens) + event.text_tokens:
            self._note(count, event, now)
        elif event.vectors:
            self._note_start(event, now)
        is_steady = self._count and not (self._crashes or self._to_repeat)
        self._steady_cached = event.cached_tokens if is_steady else None
        self.unread().append(event)
        self._on_change()

    def end(self, failure: RequestError | None) -> None:
        self._stats.generated_tokens += self._count
        self.failure = failure
        if self.timeout:
            self.timeout.cancel()
        self._on_change()

    def _note(self, count: int, event: Event, now: float) -> None:
        if self._count:
            self._gaps += [(now - self._last_token) / count] * count  # they share the wait
        else:
            self._note_start(event, now)
            self._stats.add_first_tokens(count)
        self._count, self._last_token = self._count + count, now
        if self._count - self._count_at_crash >= _TOKENS_THAT_CLEAR:
            self._crashes = 0

    def _note_start(self, event: Event, now: float) -> None:
        self._stats.start((self._submitted or now) - self._arrived + event.queued_s, now)

    def _without_repeated(self, event: Event) -> Event:
        given: list[int | str] = [*event.tokens, *event.text]
        known, self._to_repeat = self._to_repeat[: len(given)], self._to_repeat[len(given) :]
        if given[: len(known)] != known or (event.is_last and self._to_repeat):
            raise EngineError(
                "The engine restarted, and could not go on with this structured reply; send the "
                "request again."
            )
        return replace(
            event,
            tokens=event.tokens[len(known) :],
            logprobs=event.logprobs[len(known) :],
            text=event.text[len(known) :],
            text_tokens=event.text_tokens if len(given) > len(known) else 0,
        )


def _with(job: Job, **sampling: int) -> Job:
    return replace(job, sampling=replace(job.sampling, **sampling))  # type: ignore[arg-type]
