"""What the engines ask of a model."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from mlserver_llm.kernels.batch import Batch


class Unsupported(Exception):
    """This runner can't run this model exactly. The message says why; the next runner tries."""


class PagedModel(Protocol):
    """Ids in, logits out, over a paged KV cache."""

    kv_bytes_per_token: int

    def allocate_cache(self, blocks: int) -> None: ...

    def forward(self, batch: Batch) -> Tensor:
        """The float32 logits that the chunks ask for, in their order."""


ChooseTokens = Callable[[Tensor], Sequence[int | None]]
"""From a step's logits, each row's next token, or `None` for a row that is finished."""


class LoopingModel(Protocol):
    """Runs its own loop over a fixed batch."""

    continues_prompt: bool

    def generate(self, prompts: Sequence[Sequence[int]], steps: int, choose: ChooseTokens) -> None:
        """Returns after `steps`, or once every row is finished."""
