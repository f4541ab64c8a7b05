"""Limits on a request's size, far above real use. `options.py` and `schema_limits.py` have more."""

from mlserver_llm.errors import InvalidRequest

MOST_BODY_BYTES = 32 << 20
MOST_PROMPT_BYTES = 16 << 20
MOST_MESSAGES = 50_000


def check_messages(count: int) -> None:
    if count > MOST_MESSAGES:
        raise InvalidRequest(f"There are {count} `messages`, and the limit is {MOST_MESSAGES}.")
