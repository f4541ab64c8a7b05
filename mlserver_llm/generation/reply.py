"""Builds one reply from its engine's events: text, stop strings and counts."""

from collections.abc import Iterable, Sequence

from mlserver_llm.contract import Event, FinishReason, Job
from mlserver_llm.generation.detokenizer import Detokenizer
from mlserver_llm.generation.request import Delta, Finish


class StopStrings:
    """Passes text on until a stop string, holding back what could be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.found = False

    def push(self, piece: str, armed: bool = True) -> str:
        text, seen = self.held + piece, len(self.held)
        # Only a match that ends in the new piece counts: an earlier one came before `min_tokens`.
        starts = [(text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops]
        matches = [(start + len(stop), start) for start, stop in starts if start >= 0]
        if armed and matches:
            self.held, self.found = "", True
            return text[: min(matches)[1]]
        keep_from = min((_partial_start(text, stop) for stop in self._stops), default=len(text))
        self.held = text[keep_from:]
        return text[:keep_from]


def _partial_start(text: str, stop: str) -> int:
    start = max(0, len(text) - len(stop) + 1)
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return start
        start += 1
    return len(text)


class Reply:
    def __init__(self, job: Job, detokenizer: Detokenizer, stops: Sequence[str]) -> None:
        self._job = job
        self._stop_ids = job.stop_ids
        self._detokenizer = detokenizer
        self._stops = StopStrings(stops)
        self._tokens = 0
        self._cached_tokens = 0

    def extend(self, events: Iterable[Event]) -> Delta:
        """Goes token by token, so that the result is the same however the events were grouped."""
        text = ""
        for event in events:
            self._cached_tokens = event.cached_tokens or self._cached_tokens
            pieces = [(self._text_of(token), 1) for token in event.tokens]
            for piece, tokens in pieces or [(event.text, event.text_tokens)]:
                self._tokens += tokens
                text += self._stops.push(piece, self._tokens > self._job.sampling.min_tokens)
                if self._stops.found:
                    return self._last(text, "stop")
            if event.finish_reason:
                return self._last(text + self._stops.held, event.finish_reason)
        return Delta(text)

    def _text_of(self, token: int) -> str:
        return "" if token in self._stop_ids else self._detokenizer.push(token)

    def _last(self, text: str, reason: FinishReason) -> Delta:
        return Delta(text, Finish(reason, len(self._job.prompt), self._tokens, self._cached_tokens))
