"""Asks the remote server, at load, what it is and what it serves."""

import asyncio
import json
import logging
import time
from dataclasses import dataclass
from typing import Any

from mlserver_llm.backends.remote.connection import NETWORK_ERRORS, Connection, Options
from mlserver_llm.backends.remote.dialects import DIALECTS
from mlserver_llm.errors import LoadError, either, summarise

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


@dataclass(frozen=True)
class Served:
    name: str
    dialect: str
    context: int | None
    vocab_size: int | None


async def discover(url: str, options: Options, model: str) -> Served:
    connection = Connection(url, options)
    try:
        cards = await _list_models(connection, url, options)
        named = [card for card in cards if model in (card["id"], card.get("root"))]
        if not named and len(cards) > 1:
            raise LoadError(
                f"The server at {url} has no model {model!r}; set `model` to "
                f"{either([card['id'] for card in cards[:8]])}, and `tokenizer` to its checkpoint."
            )
        card = (named or cards)[0]
        dialect = options.server or card.get("owned_by")
        meta = card.get("meta") or {}
        context = card.get("max_model_len") or meta.get("n_ctx")
        if dialect == "llamacpp" and not context:
            context = await _slot_context(connection)
        known = dialect if dialect in DIALECTS else "openai"
        return Served(card["id"], known, context, meta.get("n_vocab"))
    finally:
        await connection.close()


async def _list_models(connection: Connection, url: str, options: Options) -> list[dict[str, Any]]:
    """Waits briefly for a server that is not there yet, and for as long as one is loading."""
    deadline, said = time.monotonic() + options.connect_timeout_s, False
    while True:
        try:
            status, body = await connection.get("/v1/models")
        except NETWORK_ERRORS as error:
            if time.monotonic() > deadline:
                raise LoadError(
                    f"No server answers at {url} ({summarise(error)}); check `url`, or raise "
                    "`connect_timeout_s` in `load_kwargs` to wait for one."
                ) from None
        else:
            if status != 503:
                break
            if not said:
                logger.info("Waiting for the server at %s, which is not ready.", url)
            said = True
        await asyncio.sleep(_RETRY_SECONDS)

    if status in (401, 403):
        raise LoadError(f"The server at {url} wants another API key; set {options.api_key_env}.")
    try:
        cards = [card for card in json.loads(body)["data"] if card["id"]]
    except (ValueError, LookupError, TypeError):
        cards = []
    if not cards:
        raise LoadError(f"{url}/v1/models lists no model (status {status}); check `url`.")
    return cards


async def _slot_context(connection: Connection) -> int | None:
    """Earlier releases of llama-server tell it only here."""
    try:
        _, body = await connection.get("/props")
        return int(json.loads(body)["default_generation_settings"]["n_ctx"])
    except (*NETWORK_ERRORS, ValueError, LookupError, TypeError):
        return None
