"""Load-time checks that a faster way to run a model gives the logits of the plain way."""

import torch
from torch import Tensor


def probe_prompts(vocab_size: int) -> list[list[int]]:
    """Two fixed sequences of different lengths, clear of the usual special ids."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(vocab_size // 8, vocab_size // 2, (23,), generator=generator).tolist()
    return [ids[:14], ids[14:]]


def logits_agree(got: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Allows for rounding in `dtype`, and for the odd row whose experts that rounding changed."""
    got, expected = got.float(), expected.float()
    error = (got - expected).square().mean(-1).sqrt()
    share = 1e-3 if dtype == torch.float32 else 0.08
    allowed = share * expected.std(-1) + torch.finfo(dtype).eps * expected.abs().mean(-1)
    return bool((error <= allowed).float().mean() >= 0.75)
