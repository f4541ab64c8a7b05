"""Only the ragged engine, on a GPU that is the CPU. `init_inference` is tested for real."""

import torch

torch.cuda.get_device_capability = lambda _: (8, 0)
torch.cuda.mem_get_info = lambda: (80_000_000_000,) * 2
