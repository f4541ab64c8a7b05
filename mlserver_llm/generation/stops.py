"""Finds stop strings in a text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on until a stop string, holding back what could be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.found = False

    def push(self, piece: str, armed: bool = True) -> str:
        if not self._stops:
            return piece
        text, seen = self.held + piece, len(self.held)
        # Only a match that ends in the new piece counts: an earlier one came before `min_tokens`.
        starts = [(text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops]
        matches = [(start + len(stop), start) for start, stop in starts if start >= 0]
        if armed and matches:
            self.held, self.found = "", True
            return text[: min(matches)[1]]
        keep_from = min((partial_start(text, stop) for stop in self._stops), default=len(text))
        self.held = text[keep_from:]
        return text[:keep_from]


def partial_start(text: str, stop: str) -> int:
    """Where the text ends in a beginning of `stop`, or else its length."""
    start = max(0, len(text) - len(stop) + 1)
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return start
        start += 1
    return len(text)
