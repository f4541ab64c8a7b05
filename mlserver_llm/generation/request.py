"""What every wire format is turned into, and what it gets back."""

from dataclasses import dataclass, field
from typing import Any

from mlserver_llm.contract import FinishReason
from mlserver_llm.generation.options import Options

Message = dict[str, Any]
"""`role` and `content`, both strings, and whatever else a template may read."""


@dataclass(frozen=True)
class Request:
    prompt: str | list[Message]
    options: Options
    variables: dict[str, Any] = field(default_factory=dict)
    """More of the client's data, for a `prompt_utils` template."""
    fallback_temperature: float = 0.0
    """For when neither the request, the settings nor the checkpoint has a say."""


@dataclass(frozen=True)
class Finish:
    reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Delta:
    text: str
    finish: Finish | None = None
    """Set on the last one."""
