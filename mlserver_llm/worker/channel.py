"""The messages between server and worker: one JSON array to a line, `[kind, body]`.

To the worker: `load` once, then `submit` and `cancel`.
From it: `ready` or `failed` once, `events` for each step, and `log` at any time.
"""

import json
from typing import Any

from mlserver_llm.contract import Event, Job, Logprob, Sampling


def encode(kind: str, body: Any) -> bytes:
    """The contract's dataclasses go as objects of their fields."""
    return json.dumps([kind, body], default=vars, separators=(",", ":")).encode() + b"\n"


class Decoder:
    def __init__(self) -> None:
        self._partial = b""

    def feed(self, data: bytes) -> list[tuple[str, Any]]:
        *lines, self._partial = (self._partial + data).split(b"\n")
        return [(kind, body) for kind, body in map(json.loads, lines)]


def to_job(fields: dict[str, Any]) -> Job:
    return Job(**{**fields, "sampling": Sampling(**fields["sampling"])})


def to_event(fields: dict[str, Any]) -> Event:
    for name in ("logprobs", "prompt_logprobs"):
        if fields[name]:
            fields[name] = [Logprob(**entry) for entry in fields[name]]
    return Event(**fields)
