"""Load-time checks that a faster way to run a model gives the logits of the plain way."""

from typing import Any

import torch
from torch import Tensor


def probe_prompts(vocab_size: int) -> list[list[int]]:
    """Two fixed sequences of different lengths, clear of the usual special ids."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(vocab_size // 8, vocab_size // 2, (23,), generator=generator).tolist()
    return [ids[:14], ids[14:]]


def logits_agree(got: Tensor, expected: Tensor, model: Any) -> bool:
    """Allows for the model's rounding, and for the odd row whose experts that rounding changed."""
    got, expected = got.float(), expected.float()
    error = (got - expected).square().mean(-1).sqrt()
    dtype = model.dtype
    # Quantized layers round their inputs too, whatever the dtype.
    share = 1e-3 if dtype == torch.float32 and not getattr(model, "is_quantized", False) else 0.08
    allowed = share * expected.std(-1) + torch.finfo(dtype).eps * expected.abs().mean(-1)
    return bool((error <= allowed).float().mean() >= 0.75)
