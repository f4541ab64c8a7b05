"""What a client is told when its request fails."""

import logging

from mlserver_llm.errors import InvalidRequest, Overloaded, RequestError, TimedOut

logger = logging.getLogger("mlserver.llm")


def explain(error: Exception, invalid_status: int) -> tuple[int, str]:
    """An HTTP status and a message. A fault of ours is logged, and its detail kept back."""
    if not isinstance(error, RequestError):
        logger.error("A request failed unexpectedly.", exc_info=error)
        return 500, "Internal error; see the server's log."
    # Not 504 for a timeout: Seldon Core 2 would run the request again, five times.
    statuses = {InvalidRequest: invalid_status, Overloaded: 429, TimedOut: 408}
    return statuses.get(type(error), 500), str(error)
