"""The dispatcher over a make-believe engine, whose next token is a hash of those before it."""

import random
import zlib
from dataclasses import replace

import pytest
from prometheus_client import REGISTRY

from mlserver_llm.backends.common.external_job import ExternalJob
from mlserver_llm.contract import (
    Capabilities,
    Constraint,
    EngineStats,
    Event,
    Job,
    Logprob,
    Sampling,
)
from mlserver_llm.executor.dispatcher import Dispatcher
from mlserver_llm.executor.in_flight import InFlightJob
from mlserver_llm.executor.metrics import ModelMetrics
from mlserver_llm.executor.request_stats import RequestStats
from mlserver_llm.executor.worker import step_frames

POISON = 666


def next_token(tokens):
    return 97 + zlib.crc32(repr(tokens).encode()) % 26


def undisturbed(job):
    tokens = list(job.prompt)
    for _ in range(job.sampling.max_tokens):
        tokens.append(next_token(tokens))
    return tokens[len(job.prompt) :]


class Rig:
    def __init__(self, seqs=4, kills=lambda running: False, gives_text=False):
        self.capabilities = Capabilities(1000, 1000, seqs)
        self.kills, self.gives_text, self.choose = kills, gives_text, next_token
        self.running, self.started, self.deaths = {}, [], []
        self.metrics = ModelMetrics("rig")
        self.jobs = Dispatcher(self.metrics)
        self.jobs.encode = lambda text: list(text.encode())
        self.jobs.attach(self)

    def send(self, kind, bodies):
        for body in bodies:
            if kind == "cancel":
                self.running.pop(body, None)
            else:
                self.running[body.id] = ExternalJob(body)
                self.started.append(body)

    def add(self, prompt, tokens=20, **fields):
        job = Job(0, prompt, fields.pop("sampling", Sampling(tokens)), **fields)
        self.jobs.add(in_flight := InFlightJob(job, RequestStats(self.metrics, "id"), lambda: None))
        return in_flight

    def die(self):
        self.deaths.append(len(self.running))
        self.running.clear()
        self.jobs.detach()
        self.jobs.requeue_submitted("It died.")
        self.jobs.attach(self)

    def step(self, times=1):
        for _ in range(times):
            assert len(self.running) <= self.capabilities.max_num_seqs
            if self.kills(self.running.values()):
                self.die()
                continue
            events = [one.append(self.choose(one.tokens)) for one in self.running.values()]
            self.send("cancel", [event.job for event in events if event.is_last])
            if self.gives_text:
                events = [replace(e, tokens=(), text=chr(*e.tokens), text_tokens=1) for e in events]
            frame = step_frames.encode(events, EngineStats())
            self.jobs.deliver(*step_frames.decode(bytearray(frame)))

    def finish(self):
        for _ in range(100_000):
            if not self.jobs.open_jobs:
                return
            self.step()
        raise AssertionError("the jobs never finished")


def reply(in_flight):
    assert in_flight.failure is None
    assert [event.is_last for event in in_flight.unread()].count(True) == 1
    return [t for event in in_flight.unread() for t in (*event.tokens, *event.text.encode())]


def test_guesses_are_counted_across_restarts_and_each_token_has_its_wait():
    def read():
        names = ("speculative_guessed_tokens_total", "speculative_accepted_tokens_total")
        labels = {"model_name": "rig", "model": "rig"}
        return [
            REGISTRY.get_sample_value(f"mlserver_llm_{name}", labels) or 0
            for name in (*names, "inter_token_latency_seconds_count")
        ]

    rig = Rig()
    in_flight, waits = rig.add([1]), read()[2]
    rig.jobs.deliver([Event(in_flight.engine_id, [5])], EngineStats(proposed=4, accepted=0))
    rig.jobs.deliver([Event(in_flight.engine_id, [5, 6, 7])], EngineStats(proposed=9, accepted=2))
    rig.die()
    assert rig.started[-1].generated == [5, 5, 6, 7]
    rig.jobs.deliver([Event(in_flight.engine_id, [8, 9])], EngineStats(proposed=3, accepted=1))
    rig.jobs.cancel(in_flight)  # which publishes its last tokens
    assert read() == [12, 3, waits + 5]


@pytest.mark.parametrize("gives_text", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_nothing_is_lost_or_repeated_through_deaths_and_cancels(seed, gives_text):
    rng = random.Random(seed)
    rig = Rig(gives_text=gives_text)
    open_jobs, left = [], set()
    for number in range(200):
        constraint = Constraint("regex", ".*") if number % 5 == 0 else None
        fields = {"priority": rng.randrange(3), "constraint": constraint}
        open_jobs.append(rig.add([number], rng.randint(1, 30), **fields))
        if rng.random() < 0.2:
            rig.jobs.cancel(in_flight := rng.choice(open_jobs))
            left.add(in_flight)
        rig.step(rng.randrange(4))
        if number % 25 == 24:
            for _ in range(rng.randint(1, 3)):
                rig.die()
            rig.step(150)  # or a fourth in a row might find the same suspect alone again
    rig.finish()
    assert len(rig.deaths) >= 8
    assert not rig.running
    for in_flight in set(open_jobs) - left:
        assert reply(in_flight) == undisturbed(in_flight.job)


@pytest.mark.parametrize("place", range(4))
def test_only_the_request_that_kills_the_engine_alone_is_failed(place):
    rig = Rig(
        kills=lambda running: any(POISON in one.tokens and one.generated == 5 for one in running)
    )
    open_jobs = [rig.add([POISON if number == place else number]) for number in range(10)]
    rig.finish()
    assert "ran alone. It died." in str(open_jobs.pop(place).failure)
    assert rig.deaths == [4, 4, 1, 1]
    assert [reply(in_flight) for in_flight in open_jobs] == [undisturbed(t.job) for t in open_jobs]


def test_a_request_that_never_had_company_is_failed_after_three_deaths():
    rig = Rig(kills=lambda running: bool(running))
    in_flight = rig.add([POISON])
    rig.finish()
    assert "ran alone" in str(in_flight.failure)
    assert rig.deaths == [1, 1, 1]


def test_kills_from_outside_that_find_each_suspect_alone_fail_none():
    rig = Rig()
    open_jobs = [rig.add([number]) for number in range(4)]
    rig.die()
    rig.die()
    for _ in open_jobs:
        rig.die()  # before this suspect's first token
        rig.step(8)
    rig.finish()
    assert rig.deaths == [4, 4, 1, 1, 1, 1]
    assert [reply(in_flight) for in_flight in open_jobs] == [undisturbed(t.job) for t in open_jobs]


def test_a_request_that_dies_a_token_further_each_time_is_found_too():
    rig = Rig(kills=lambda running: any(one.generated > len(one.job.generated) for one in running))
    in_flight = rig.add([1], 100)
    rig.finish()
    assert "ran alone" in str(in_flight.failure)
    assert len(rig.deaths) == 6


def test_nobody_is_blamed_for_what_only_a_crowd_does():
    rig = Rig(kills=lambda running: len(running) > 2)
    open_jobs = [rig.add([number]) for number in range(6)]
    rig.finish()
    assert [reply(in_flight) for in_flight in open_jobs] == [undisturbed(t.job) for t in open_jobs]


def test_a_lone_request_that_gets_on_outlives_any_number_of_deaths():
    rig = Rig()
    in_flight = rig.add([1], 200)
    for _ in range(15):
        rig.step(10)
        rig.die()
    rig.finish()
    assert reply(in_flight) == undisturbed(in_flight.job)


def test_a_structured_reply_that_comes_out_otherwise_fails_and_repeats_nothing():
    rig = Rig()
    sampled = Sampling(20, temperature=1)
    in_flight = rig.add([1], sampling=sampled, constraint=Constraint("regex", ".*"))
    rig.step(5)
    rig.die()
    first, second = rig.started
    assert first.sampling.seed == second.sampling.seed is not None
    rig.choose = lambda tokens: 1
    rig.finish()
    assert "could not go on" in str(in_flight.failure)
    assert (sum(len(event.tokens) for event in in_flight.unread()), rig.running) == (5, {})


def test_a_prompt_that_was_partly_scored_gets_each_logprob_once():
    rig = Rig()
    in_flight = rig.add([1] * 6, sampling=Sampling(0, logprobs=0, prompt_logprobs=True))
    scores = [Logprob(-place) for place in range(5)]
    for parts in ([scores[:3]], [scores[:1]], [scores[:2], scores[2:]]):
        events = [Event(in_flight.engine_id, prompt_logprobs=part) for part in parts]
        rig.jobs.deliver(events, EngineStats())
        if len(parts) == 1:
            rig.die()
    assert [score for event in in_flight.unread() for score in event.prompt_logprobs] == scores


def test_an_engine_that_comes_back_smaller_gets_only_what_fits():
    rig = Rig()
    short, full, long = (rig.add([1] * size, 50) for size in (10, 28, 40))
    rig.step(5)
    rig.capabilities = replace(rig.capabilities, max_model_len=30)
    rig.die()
    rig.finish()
    assert (len(reply(short)), len(reply(full))) == (20, 5)
    assert "only 30 tokens" in str(long.failure)


def test_priority_goes_first_and_starves_nobody():
    rig = Rig(seqs=1)
    rig.add([0], 1)
    humble = [rig.add([number], 1, priority=9) for number in (1, 2)]
    for _ in range(8):
        rig.add([7], 1, priority=-1)
        rig.add([8], 1)
        rig.step()
    assert [job.prompt[0] for job in rig.started] == [0, 7, 7, 1, 7, 7, 7, 2, 7]
    assert all(map(reply, humble))
