"""One loaded model, as the wire formats see it."""

import asyncio
import itertools
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from mlserver_llm.backends.common.description import describing_checkpoint
from mlserver_llm.checkpoint import Checkpoint
from mlserver_llm.contract import Capabilities, Event, Job, Sampling
from mlserver_llm.errors import InvalidRequest, LoadError, Overloaded
from mlserver_llm.generation import llama2
from mlserver_llm.generation.defaults import Defaults, read_configured, to_sampling
from mlserver_llm.generation.detokenizer import Detokenizer, echo_pieces
from mlserver_llm.generation.prompts import Prompter
from mlserver_llm.generation.reply import Reply
from mlserver_llm.generation.request import Delta, Request
from mlserver_llm.generation.tokenizer import Tokenizer
from mlserver_llm.generation.transcript import Transcript
from mlserver_llm.settings import Settings
from mlserver_llm.worker.client import Worker

logger = logging.getLogger("mlserver.llm")

# A prepared request that is never streamed, since its client left, keeps its place this long.
_PROMISE_SECONDS = 2


@dataclass(frozen=True)
class Prepared:
    """A request that passed every check."""

    job: Job
    stops: list[str]
    echo: list[str]
    """The text of each prompt token, if the reply begins with them."""


@dataclass(frozen=True)
class _Text:
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    prompter: Prompter


class Generator:
    def __init__(
        self,
        settings: Settings,
        worker: Worker,
        capabilities: Capabilities,
        text: _Text,
        defaults: Defaults,
    ) -> None:
        self.chats = settings.chats
        self._worker = worker
        self._capabilities = capabilities
        self._text = text
        self._defaults = defaults
        self._max_queue = settings.values.max_queue
        self._job_ids = itertools.count()
        self._promised: set[int] = set()

    @classmethod
    async def load(cls, settings: Settings) -> "Generator":
        configured = read_configured(settings.values.default_generate_kwargs)
        worker = Worker(settings.engine, settings.values.request_timeout_s)
        try:
            capabilities, text = await _load_both_sides(worker, settings)
            eos = text.tokenizer.pretrained.eos_token_id
            defaults = Defaults(configured, text.checkpoint, eos, capabilities)
        except BaseException:
            await worker.close()
            raise
        return cls(settings, worker, capabilities, text, defaults)

    @property
    def healthy(self) -> bool:
        return self._worker.healthy

    async def prepare(self, requests: list[Request]) -> list[Prepared]:
        """Takes all or none. Apart from `stream`, so that a refusal can choose its HTTP status."""
        self._check_room(len(requests))
        rows = [await asyncio.to_thread(self._prepare, request) for request in requests]
        self._check_room(len(rows))
        # Held for them, or a burst would pass this check together and be refused in mid-stream.
        ids = {row.job.id for row in rows}
        self._promised |= ids
        asyncio.get_running_loop().call_later(
            _PROMISE_SECONDS, self._promised.difference_update, ids
        )
        return rows

    def _check_room(self, requests: int) -> None:
        self._worker.check_running()
        places = self._capabilities.max_num_seqs + self._max_queue
        if requests > places:
            raise InvalidRequest(f"`prompt` has {requests} rows; send at most {places} at once.")
        if self._worker.open_jobs + len(self._promised) + requests > places:
            raise Overloaded(f"The queue is full (`max_queue` is {self._max_queue}); retry later.")

    async def stream(self, prepared: Prepared) -> AsyncGenerator[Delta, None]:
        """Closing it cancels the work."""
        self._promised.discard(prepared.job.id)
        self._check_room(1)
        job, reply = prepared.job, self._reply(prepared)
        if job.sampling.max_tokens == 0 and not job.sampling.prompt_logprobs:
            yield reply.extend([Event(job.id, finish_reason="length")])  # only an echo
            return
        async with aclosing(self._worker.run(job)) as progress:
            async for events in progress:
                delta = reply.extend(events)
                if delta.finish:
                    break
                if delta.text or delta.tokens:
                    yield delta
        # After the close, so that a stop string frees the engine without waiting for the client.
        yield delta

    async def close(self) -> None:
        await self._worker.close()

    def _reply(self, prepared: Prepared) -> Reply:
        job, tokenizer = prepared.job, self._text.tokenizer
        context = job.prompt if self._capabilities.continues_prompt else ()
        transcript = None
        if job.sampling.logprobs is not None:
            transcript = Transcript(tokenizer, job.prompt, prepared.echo)
        detokenizer = Detokenizer(tokenizer, context)
        return Reply(job, detokenizer, prepared.stops, "".join(prepared.echo), transcript)

    def _prepare(self, request: Request) -> Prepared:
        limits = self._capabilities
        options = self._defaults.apply(
            request.options, request.fallback_temperature, request.fallback_max_tokens
        )
        prompt = self._text.prompter.encode(request, limits.max_model_len)
        if max(prompt) >= limits.vocab_size:
            raise InvalidRequest(f"The prompt has token {max(prompt)}, which the model lacks.")
        sampling = to_sampling(options, len(prompt), limits.max_model_len, limits.continues_prompt)
        if request.logprobs is not None:
            sampling = self._with_logprobs(sampling, request)
        job = Job(next(self._job_ids), prompt, sampling, options.eos_token_id or ())
        typed = request.prompt if isinstance(request.prompt, str) else None
        echo = echo_pieces(self._text.tokenizer, prompt, typed) if request.echo else []
        return Prepared(job, options.stop or [], echo)

    def _with_logprobs(self, sampling: Sampling, request: Request) -> Sampling:
        unsupported = self._capabilities.unsupported_options
        if "logprobs" in unsupported:
            raise InvalidRequest("This model's engine does not support `logprobs`.")
        if request.echo and "prompt_logprobs" in unsupported:
            raise InvalidRequest(
                "This model's engine can't score a prompt; leave out `echo` or `logprobs`."
            )
        return replace(sampling, logprobs=request.logprobs, prompt_logprobs=request.echo)


async def _load_both_sides(worker: Worker, settings: Settings) -> tuple[Capabilities, _Text]:
    timeout = settings.values.load_timeout_s
    engine = asyncio.ensure_future(worker.start())
    text = asyncio.ensure_future(asyncio.to_thread(_load_text, settings))
    sides: list[asyncio.Future[Any]] = [engine, text]
    try:
        done, late = await asyncio.wait(sides, timeout=timeout, return_when=asyncio.FIRST_EXCEPTION)
    finally:
        for side in sides:
            side.cancel()
    if failures := [error for side in sides if side in done and (error := side.exception())]:
        raise failures[0]
    if late:
        raise LoadError(f"The model did not load within `load_timeout_s` ({timeout:g}); raise it.")
    return engine.result(), text.result()


def _load_text(settings: Settings) -> _Text:
    config = settings.engine
    checkpoint = source = describing_checkpoint(config)
    if checkpoint.name == config.model:
        checkpoint.read_config()  # so that a wrong folder is not blamed on its tokenizer
    if config.tokenizer and config.backend != "remote":
        source = Checkpoint(config.tokenizer, **config.hub_kwargs)
    tokenizer = Tokenizer.load(source, config.trust_remote_code, settings.template)
    has_template = settings.template or tokenizer.pretrained.chat_template
    if settings.chats and not has_template and llama2.is_llama2_chat(checkpoint):
        logger.warning(
            "The checkpoint has no chat template. Its name says Llama 2 chat, so it gets that "
            "model's [INST] format; to use another, set `prompt_utils`."
        )
        tokenizer.pretrained.chat_template = llama2.TEMPLATE
    return _Text(checkpoint, tokenizer, Prompter(tokenizer, settings))
