"""The shapes of `/v1/chat/completions`."""

from typing import Any

from pydantic import BaseModel, Field, field_validator, model_validator

from mlserver_llm.errors import InvalidRequest, shorten
from mlserver_llm.generation.options import parse_options
from mlserver_llm.generation.request import Alternative, Delta, Request, Token
from mlserver_llm.protocols.openai.exchange import DEFAULT_TEMPERATURE, Call, TopCount


class _Message(BaseModel):
    role: str
    content: str = ""
    name: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return "" if content is None else content
        for part in content:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind != "text":
                raise ValueError(
                    f"Only parts of type 'text' are supported, not {shorten(repr(kind))}"
                )
            if not isinstance(part.get("text"), str):
                raise ValueError("A text part needs a string `text`")
        return "\n".join(part["text"] for part in content)

    @model_validator(mode="after")
    def _has_content(self) -> "_Message":
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError("A message needs `content`")
        return self


class ChatCall(Call):
    id_prefix = "chatcmpl"
    reply_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    messages: list[_Message] = Field(min_length=1)
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None

    def requests(self) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("`top_logprobs` needs `logprobs` to be true.")
        request = Request(
            [message.model_dump(exclude_none=True) for message in self.messages],
            parse_options(self.model_extra or {}),
            fallback_temperature=DEFAULT_TEMPERATURE,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )
        return [request]

    def choice(self, delta: Delta, first: bool) -> dict[str, Any]:
        role = {"role": "assistant"} if first else {}
        logprobs = {"content": list(map(_entry, delta.tokens))} if self.logprobs else None
        key = "delta" if self.stream else "message"
        return {key: {**role, "content": delta.text}, "logprobs": logprobs}


def _entry(token: Token) -> dict[str, Any]:
    top = [_describe(other.name, other) for other in token.top]
    return {**_describe(token.text, token), "top_logprobs": top}


def _describe(name: str, token: Token | Alternative) -> dict[str, Any]:
    encoded = None if token.text is None else list(token.text.encode())
    return {"token": name, "logprob": token.logprob, "bytes": encoded}
