"""Where the GPU kernels can run: on a GPU, or on the CPU in Triton's interpreter."""

import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cuda", 0) if HAS_GPU and not INTERPRETED else torch.device("cpu")
# The interpreter computes with numpy, which has no bfloat16.
DTYPES = [torch.float32, torch.float16] + ([] if INTERPRETED else [torch.bfloat16])
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU; run by `make test-gpu`")
needs_kernels = pytest.mark.skipif(
    not (HAS_GPU or INTERPRETED), reason="needs a GPU or Triton; run by `make test-triton`"
)


def worst_row(got, expected):
    """The largest relative error of any vector; NaN if there is one."""
    got, expected = got.cpu().double(), expected.cpu().double()
    return float(((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
