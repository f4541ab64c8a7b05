"""Bearer tokens."""

import hashlib
import hmac
import logging
import os
from collections.abc import Mapping

from mlserver_llm.errors import Unauthorized

logger = logging.getLogger("mlserver.llm")

VARIABLE = "MLSERVER_LLM_API_KEY"


def announce() -> None:
    if _key():
        logger.info("Requests need the key in %s. MLServer's repository API does not.", VARIABLE)
    elif VARIABLE in os.environ:
        logger.warning("%s is empty, so requests need no key.", VARIABLE)


def check(headers: Mapping[str, str]) -> None:
    """Their names are in lower case, as both of MLServer's ports give them."""
    if not (key := _key()):
        return
    scheme, _, given = headers.get("authorization", "").strip().partition(" ")
    # Digests, so that not even the key's length shows. HTTP's bytes come decoded as Latin-1.
    digests = (
        hashlib.sha256(one).digest() for one in (given.strip().encode("latin-1", "replace"), key)
    )
    if not hmac.compare_digest(*digests) or scheme.lower() != "bearer":
        raise Unauthorized("The API key is missing or wrong; send `Authorization: Bearer <key>`.")


def _key() -> bytes:
    # A secret that was made from a file often ends in a newline.
    return os.fsencode(os.environ.get(VARIABLE, "").strip())
