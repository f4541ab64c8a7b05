import asyncio
import signal
import threading

from llguidance import LLMatcher

from mlserver_llm.generation import constraints, grammar_lane
from mlserver_llm.generation.grammar_trial import find_fault
from mlserver_llm.generation.options import parse_options


def test_a_killed_trial_is_a_refusal_even_if_its_status_is_lost():
    slow = {"patternProperties": {f"^a{i}$": {} for i in range(1500)}}
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # as if MLServer had reaped it
    try:
        assert "too complex" in find_fault(LLMatcher.grammar_from_json_schema(slow))
        assert find_fault(LLMatcher.grammar_from_regex("a+")) == ""
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_many_slow_trials_hold_up_no_other_request(monkeypatch):
    def parse(**options):
        return asyncio.ensure_future(grammar_lane.run(lambda: parse_options(options)))

    async def crowd():
        await parse(regex="known")
        monkeypatch.setattr(constraints, "find_fault", lambda grammar: finish.wait() and "")
        slow = [parse(regex=f"new {number}") for number in range(40)]
        try:
            await asyncio.wait_for(asyncio.gather(parse(seed=1), parse(regex="known")), 60)
        finally:
            finish.set()
        return await asyncio.gather(*slow)

    finish = threading.Event()
    assert asyncio.run(crowd())[7].response_format.source == "new 7"
