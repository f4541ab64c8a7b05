"""Holds a model's jobs, and hands the engine as many as it has places for.

When an engine dies, its jobs resume in the next. A job that has been in several crashes is a
suspect, and runs alone. It fails only if the engine goes on dying with it alone.
"""

import itertools
import time
from dataclasses import replace
from typing import Protocol

from mlserver_llm import errors
from mlserver_llm.contract import Capabilities, EngineStats, Event, Job
from mlserver_llm.engine.waiting_queue import WaitingQueue
from mlserver_llm.errors import EngineError, RequestError
from mlserver_llm.executor.in_flight import Encode, InFlightJob
from mlserver_llm.executor.metrics import ModelMetrics
from mlserver_llm.executor.worker.step_frames import StepEvent


class JobSink(Protocol):
    capabilities: Capabilities

    def send(self, kind: str, bodies: list[Job] | list[int]) -> None: ...


class Dispatcher:
    def __init__(self, metrics: ModelMetrics) -> None:
        self.encode: Encode = lambda text: []
        self.open_jobs: set[InFlightJob] = set()
        self.submitted: dict[int, InFlightJob] = {}
        # A job has a new id each time, so that events which crossed its cancel find no owner.
        self._ids = itertools.count(1)
        self._metrics = metrics
        self._waiting: WaitingQueue[InFlightJob] = WaitingQueue()
        self._suspects: list[InFlightJob] = []
        self._isolated: InFlightJob | None = None
        self._worker: JobSink | None = None
        self._engine_stats = EngineStats()

    def attach(self, worker: JobSink) -> None:
        self._worker = worker
        self._advance()

    def detach(self) -> None:
        self._worker = None

    def requeue_submitted(self, cause: str) -> None:
        """Queues again the jobs of an engine that has died, and fails one that killed it alone."""
        self._metrics.publish_tokens()  # the next may be long in coming
        if self._isolated and self._isolated.is_to_blame:
            blame = f"This request made the engine fail, also when it ran alone. {cause}"
            self._finish(self._isolated, EngineError(blame))
        for in_flight in reversed(self.submitted.values()):
            in_flight.note_crash(was_alone=len(self.submitted) == 1)
            if in_flight.is_suspect:
                self._suspects.append(in_flight)
            else:
                self._waiting.put_back(in_flight)
        self.submitted.clear()
        self._isolated, self._engine_stats = (
            None,
            EngineStats(kv_usage=self._engine_stats.kv_usage and 0.0),
        )
        self._advance()

    def add(self, in_flight: InFlightJob) -> None:
        self.open_jobs.add(in_flight)
        self._waiting.add(in_flight, in_flight.job.priority)
        self._advance()

    def cancel(self, in_flight: InFlightJob, failure: RequestError | None = None) -> None:
        if in_flight in self.open_jobs:
            self._cancel(in_flight, failure)
            self._advance()

    def fail_all(self, reason: str) -> None:
        for in_flight in list(self.open_jobs):
            self._cancel(in_flight, EngineError(reason))
        self._advance()

    def deliver(self, events: list[StepEvent], engine_stats: EngineStats) -> None:
        now, submitted = time.monotonic(), self.submitted
        for event in events:
            if isinstance(event, tuple):
                job, token, cached = event
                if (in_flight := submitted.get(job)) and not in_flight.take_token(
                    token, cached, now
                ):
                    self._deliver_event(in_flight, Event(job, [token], cached_tokens=cached), now)
            elif in_flight := submitted.get(event.job):
                self._deliver_event(in_flight, event, now)
        self._metrics.end_step(now)
        self._note_stats(engine_stats)
        self._advance()

    def _note_stats(self, stats: EngineStats) -> None:
        old, self._engine_stats = self._engine_stats, stats
        if stats.preemptions is not None and stats.preemptions != old.preemptions:
            self._metrics.preempted(stats.preemptions - (old.preemptions or 0))
        has_speculated = stats.proposed != old.proposed or stats.accepted != old.accepted
        if has_speculated and stats.proposed is not None:
            proposed = stats.proposed - (old.proposed or 0)
            self._metrics.speculated(proposed, stats.accepted - old.accepted)

    def _deliver_event(self, in_flight: InFlightJob, event: Event, now: float) -> None:
        if event.error is not None:
            self._finish(in_flight, getattr(errors, event.error_kind)(event.error))
            return
        try:
            in_flight.take(event, now)
        except EngineError as error:
            self._cancel(in_flight, error)
            return
        if event.finish_reason:
            self._finish(in_flight, None)

    def _cancel(self, in_flight: InFlightJob, failure: RequestError | None) -> None:
        if self._worker and in_flight.engine_id in self.submitted:
            self._worker.send("cancel", [in_flight.engine_id])
        self._finish(in_flight, failure)

    def _finish(self, in_flight: InFlightJob, failure: RequestError | None) -> None:
        self.open_jobs.remove(in_flight)
        if not self.submitted.pop(in_flight.engine_id, None):
            (self._suspects if in_flight in self._suspects else self._waiting).remove(in_flight)
        if in_flight is self._isolated:
            self._isolated = None
        self._metrics.publish_tokens()
        in_flight.end(failure)

    def _advance(self) -> None:
        if self._worker:
            if self._isolated and not self._isolated.is_suspect:
                self._end_isolation(self._isolated, self._worker)
            if jobs := self._next_jobs(self._worker.capabilities):
                self._worker.send("submit", jobs)
        running = max(0, len(self.submitted) - self._engine_stats.waiting)
        self._metrics.show(running, len(self.open_jobs) - running, self._engine_stats.kv_usage)

    def _end_isolation(self, in_flight: InFlightJob, worker: JobSink) -> None:
        self._isolated = None
        if self._suspects:  # it makes way for the next
            worker.send("cancel", [in_flight.engine_id])
            self._waiting.put_back(self.submitted.pop(in_flight.engine_id))

    def _next_jobs(self, limits: Capabilities) -> list[Job]:
        jobs = []
        while not self._isolated and len(self.submitted) < limits.max_num_seqs:
            if self._suspects:
                in_flight = self._isolated = self._suspects.pop()
            elif self._waiting:
                in_flight = self._waiting.pop()
            else:
                break
            in_flight.engine_id = next(self._ids)
            self.submitted[in_flight.engine_id] = in_flight
            try:
                job = in_flight.next_job(limits, self.encode)
            except EngineError as error:
                self._finish(in_flight, error)
                continue
            if job:
                jobs.append(replace(job, id=in_flight.engine_id))
            else:
                in_flight.unread().append(Event(in_flight.engine_id, finish_reason="length"))
                self._finish(in_flight, None)
        return jobs
