from dataclasses import dataclass


@dataclass
class CompletionOutput:
    token_ids: list
    logprobs: list | None
    finish_reason: str | None


@dataclass
class RequestOutput:
    outputs: list
    finished: bool
    prompt_logprobs: list | None
    num_cached_tokens: int | None = None
