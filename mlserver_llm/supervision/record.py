"""One request's counts and times, for the metrics and for its line in the log."""

import logging
import re
import time

from mlserver_llm.supervision.metrics import Meter

logger = logging.getLogger("mlserver.llm")


class Record:
    def __init__(self, meter: Meter, identity: str) -> None:
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self._names = f"id={_plain(identity)} model_name={_plain(meter.name)}"
        self._meter = meter
        self._arrived = time.monotonic()
        self._began: dict[str, float] = {}

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._arrived

    def start(self, queued_s: float, now: float) -> None:
        """At each job's first token. Only the request's very first counts."""
        if not self._began:
            self._began = {"queue_s": queued_s, "first_token_s": now - self._arrived}
            self._meter.queue_time.observe(queued_s)
            self._meter.first_token.observe(now - self._arrived)

    def gain(self, tokens: int, since_last_s: float | None) -> None:
        self.generated_tokens += tokens
        self._meter.generated_tokens.inc(tokens)
        if since_last_s is not None:
            self._meter.between_tokens.observe(since_last_s / tokens)

    def close(self, outcome: str) -> None:
        meter, total_s = self._meter, self.age_s
        meter.outcomes[outcome].inc()
        if self._began or outcome == "length":  # a prompt that is only scored gains no token
            meter.prompt_tokens.inc(self.prompt_tokens)
            meter.cached_tokens.inc(self.cached_tokens)
            meter.duration.observe(total_s)
        times = " ".join(f"{k}={v:.3f}" for k, v in (self._began | {"total_s": total_s}).items())
        logger.info(
            "request %s finish_reason=%s prompt_tokens=%d cached_tokens=%d generated_tokens=%d %s",
            *(self._names, outcome, self.prompt_tokens, self.cached_tokens, self.generated_tokens),
            times,
        )


def _plain(name: str) -> str:
    """A client may choose the id, and MLServer's JSON log escapes nothing."""
    return re.sub(r"[^\w.:/-]", "?", name[:80])
