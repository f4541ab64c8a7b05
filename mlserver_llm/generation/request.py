"""What every wire format is turned into, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mlserver_llm.contract import FinishReason
from mlserver_llm.generation.options import Options

Message = dict[str, Any]
"""`role` and `content`, both strings, and whatever else a template may read."""


@dataclass(frozen=True)
class Request:
    prompt: str | list[Message] | tuple[int, ...]
    """Token ids go to the model as they are."""
    options: Options
    variables: dict[str, Any] = field(default_factory=dict)
    """More of the client's data, for a `prompt_utils` template."""
    fallback_temperature: float = 0.0
    """For when neither the request, the settings nor the checkpoint has a say."""
    fallback_max_tokens: int | None = None
    """For when neither the request nor the settings limit the reply."""
    echo: bool = False
    """Whether the reply begins with the prompt."""
    logprobs: int | None = None
    """Asks for the reply's `Token`s, each with this many alternatives."""


@dataclass(frozen=True)
class Finish:
    reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Alternative:
    id: int
    text: str | None
    """`None` if it has no text of its own, such as part of a character."""
    logprob: float

    @property
    def name(self) -> str:
        return f"token_id:{self.id}" if self.text is None else self.text


@dataclass(frozen=True, slots=True)
class Token:
    text: str
    """What it adds to the reply, which may be nothing."""
    offset: int
    """Of that text in the reply, in characters."""
    logprob: float | None = None
    """`None` for a prompt's first token."""
    top: Sequence[Alternative] = ()


@dataclass(frozen=True)
class Delta:
    text: str
    finish: Finish | None = None
    """Set on the last one."""
    tokens: Sequence[Token] = ()
    """If logprobs were asked for. They join up to `text`."""
