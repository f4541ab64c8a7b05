"""Loads a model's two sides at once: its engine in the worker, and its text tools here."""

import asyncio
import logging
from dataclasses import dataclass
from typing import Any

from mlserver_llm.backends.common.description import describing_checkpoint
from mlserver_llm.checkpoint import Checkpoint
from mlserver_llm.contract import Capabilities
from mlserver_llm.errors import LoadError
from mlserver_llm.generation import llama2
from mlserver_llm.generation.prompts import Prompter
from mlserver_llm.generation.tokenizer import Tokenizer
from mlserver_llm.settings import Settings
from mlserver_llm.supervision.supervisor import Supervisor

logger = logging.getLogger("mlserver.llm")


@dataclass(frozen=True)
class Text:
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    prompter: Prompter


async def load_both_sides(supervisor: Supervisor, settings: Settings) -> tuple[Capabilities, Text]:
    timeout = settings.values.load_timeout_s
    engine = asyncio.ensure_future(supervisor.load())
    text = asyncio.ensure_future(asyncio.to_thread(load_text, settings))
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


def load_text(settings: Settings) -> Text:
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
    return Text(checkpoint, tokenizer, Prompter(tokenizer, settings))
