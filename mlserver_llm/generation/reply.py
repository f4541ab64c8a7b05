"""Builds one reply from its engine's events: text, stop strings, logprobs and counts."""

from collections.abc import Iterable, Sequence

from mlserver_llm.contract import Event, FinishReason, Job
from mlserver_llm.generation.detokenizer import Detokenizer
from mlserver_llm.generation.request import Delta, Finish
from mlserver_llm.generation.transcript import Transcript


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
    def __init__(
        self,
        job: Job,
        detokenizer: Detokenizer,
        stops: Sequence[str],
        echo: str = "",
        transcript: Transcript | None = None,
    ) -> None:
        """A transcript echoes the prompt by itself, as the logprobs arrive."""
        self._job = job
        self._stop_ids = job.stop_ids
        self._detokenizer = detokenizer
        self._stops = StopStrings(stops)
        self._echo = "" if transcript else echo
        self._transcript = transcript
        self._tokens = 0
        self._cached_tokens = 0

    def extend(self, events: Iterable[Event]) -> Delta:
        """Goes token by token, so that the result is the same however the events were grouped."""
        text, self._echo = self._echo, ""
        for event in events:
            self._cached_tokens = event.cached_tokens or self._cached_tokens
            pieces = [(self._text_of(token), 1) for token in event.tokens]
            if self._transcript:
                self._transcript.add_prompt(event.prompt_logprobs)
            for index, (piece, tokens) in enumerate(pieces or [(event.text, event.text_tokens)]):
                if self._transcript and pieces:
                    self._transcript.add(event.tokens[index], piece, event.logprobs[index])
                self._tokens += tokens
                text += self._stops.push(piece, self._tokens > self._job.sampling.min_tokens)
                if self._stops.found:
                    return self._last(text, "stop")
            if event.finish_reason:
                return self._last(text + self._stops.held, event.finish_reason)
        return self._delta(text)

    def _text_of(self, token: int) -> str:
        return "" if token in self._stop_ids else self._detokenizer.push(token)

    def _last(self, text: str, reason: FinishReason) -> Delta:
        finish = Finish(reason, len(self._job.prompt), self._tokens, self._cached_tokens)
        return self._delta(text, finish)

    def _delta(self, text: str, finish: Finish | None = None) -> Delta:
        if self._transcript is None:
            return Delta(text, finish)
        tokens = self._transcript.release(len(text), last=finish is not None)
        return Delta("".join(token.text for token in tokens), finish, tokens)
