"""The v2 inference protocol: `role`, `content` and `type` for chat, or `prompt` and `text`."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

from mlserver.errors import MLServerError
from mlserver.types import InferenceRequest, InferenceResponse, Parameters, ResponseOutput
from pydantic_core import from_json

from mlserver_llm.errors import InvalidRequest, shorten
from mlserver_llm.generation.generator import Generator, Prepared
from mlserver_llm.generation.options import ALIASES, Options, parse_options
from mlserver_llm.generation.request import Finish, Message, Request
from mlserver_llm.protocols.failures import explain
from mlserver_llm.protocols.rows import interleave
from mlserver_llm.protocols.tensors import read_strings

# Not 400, which Seldon Core 2 answers by reloading the model.
_INVALID = 422
_CHAT_TENSORS = ("role", "content", "type")


class V2:
    def __init__(self, generator: Generator, name: str, version: str | None) -> None:
        self._generator = generator
        self._name, self._version = name, version

    async def infer(self, payload: InferenceRequest) -> InferenceResponse:
        try:
            rows = await self._prepare(payload)
            texts = [""] * len(rows)
            async with aclosing(self._progress(rows)) as progress:
                async for pieces, parameters in progress:  # noqa: B007 (the last one is wanted)
                    texts = [text + piece for text, piece in zip(texts, pieces, strict=True)]
        except Exception as error:
            status, message = explain(error, _INVALID)
            raise MLServerError(message, status) from None
        return self._response(payload, texts, parameters)

    async def infer_stream(
        self, payloads: AsyncIterator[InferenceRequest]
    ) -> AsyncGenerator[InferenceResponse, None]:
        """Answers each request in turn. A failure goes in a last chunk: 200 has already left."""
        async for payload in payloads:
            count = 1
            try:
                rows = await self._prepare(payload)
                count = len(rows)
                async with aclosing(self._progress(rows)) as progress:
                    async for pieces, parameters in progress:
                        yield self._response(payload, pieces, parameters)
            except Exception as error:
                _, message = explain(error, _INVALID)
                yield self._response(payload, [""] * count, {"error": message})
                return

    async def _prepare(self, payload: InferenceRequest) -> list[Prepared]:
        requests = await asyncio.to_thread(_read_requests, payload)
        return await self._generator.prepare(requests)

    async def _progress(
        self, rows: list[Prepared]
    ) -> AsyncGenerator[tuple[list[str], dict[str, Any]], None]:
        """Each row's new text, and at the end the reply's parameters."""
        finishes: list[Finish] = []
        async with aclosing(interleave(self._generator, rows)) as rounds:
            async for deltas in rounds:
                finishes += [delta.finish for delta in deltas.values() if delta.finish]
                done = len(finishes) == len(rows)
                texts = [deltas[row].text if row in deltas else "" for row in range(len(rows))]
                yield texts, _totals(finishes) if done else {}

    def _response(
        self, payload: InferenceRequest, texts: list[str], parameters: dict[str, Any]
    ) -> InferenceResponse:
        outputs = {"text": texts}
        if self._generator.chats and all(tensor.name != "prompt" for tensor in payload.inputs):
            outputs = {"role": ["assistant"], "content": texts, "type": ["text"]}
        return InferenceResponse(
            model_name=self._name,
            model_version=self._version,
            parameters=Parameters(**parameters),
            outputs=[
                ResponseOutput(
                    name=name,
                    shape=[len(values), 1],
                    datatype="BYTES",
                    parameters=Parameters(content_type="str"),
                    data=[value.encode() for value in values],
                )
                for name, values in outputs.items()
            ],
        )


def _read_requests(payload: InferenceRequest) -> list[Request]:
    tensors, options = read_strings(payload), _read_options(payload)
    chat = {name: tensors.pop(name) for name in _CHAT_TENSORS if name in tensors}
    prompts = tensors.pop("prompt", None)
    if prompts is None:
        return [Request(_read_messages(chat), options, tensors)]
    if chat:
        raise InvalidRequest("Send either tensor `prompt`, or `role` and `content`; not both.")
    return [Request(prompt, options, tensors) for prompt in prompts]


def _read_messages(chat: dict[str, list[str]]) -> list[Message]:
    if not chat:
        return []
    for name in ("role", "content"):
        if name not in chat:
            raise InvalidRequest(f"Tensor `{name}` is missing.")
    count = len(chat["role"])
    for name, values in chat.items():
        if len(values) != count:
            raise InvalidRequest(
                f"Tensor `{name}` has {len(values)} elements, but `role` has {count}; each needs "
                "one for every message."
            )
    for kind in chat.get("type", ()):
        if kind != "text":
            raise InvalidRequest(f"Tensor `type` must be 'text', not {shorten(kind)!r}.")
    pairs = zip(chat["role"], chat["content"], strict=True)
    return [{"role": role, "content": content} for role, content in pairs]


def _read_options(payload: InferenceRequest) -> Options:
    parameters = dict(payload.parameters.model_extra or {}) if payload.parameters else {}
    if misplaced := [key for key in parameters if key in Options.model_fields or key in ALIASES]:
        raise InvalidRequest(f"The option `{misplaced[0]}` belongs inside `parameters.kwargs`.")
    # `llm_parameters` is the name in Seldon's runtime for hosted APIs.
    return parse_options(_object(parameters, "llm_parameters") | _object(parameters, "kwargs"))


def _object(parameters: dict[str, Any], name: str) -> dict[str, Any]:
    given = parameters.get(name)
    if isinstance(given, str):
        try:
            given = from_json(given or "{}")
        except ValueError as error:
            raise InvalidRequest(f"`parameters.{name}` is not valid JSON: {error}.") from None
    if not isinstance(given, dict | None):
        raise InvalidRequest(f"`parameters.{name}` must be an object, or a JSON string of one.")
    return given or {}


def _totals(finishes: list[Finish]) -> dict[str, Any]:
    return {
        "finish_reason": "length" if any(f.reason == "length" for f in finishes) else "stop",
        "prompt_tokens": sum(f.prompt_tokens for f in finishes),
        "completion_tokens": sum(f.completion_tokens for f in finishes),
        "cached_tokens": sum(f.cached_tokens for f in finishes),
    }
