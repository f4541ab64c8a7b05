import signal

from llguidance import LLMatcher

from mlserver_llm.generation.grammar_trial import find_fault


def test_a_killed_trial_is_a_refusal_even_if_its_status_is_lost():
    slow = {"patternProperties": {f"^a{i}$": {} for i in range(1500)}}
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # as if MLServer had reaped it
    try:
        assert "too complex" in find_fault(LLMatcher.grammar_from_json_schema(slow))
        assert find_fault(LLMatcher.grammar_from_regex("a+")) == ""
    finally:
        signal.signal(signal.SIGCHLD, before)
