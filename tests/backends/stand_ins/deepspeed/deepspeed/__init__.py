"""Only the ragged engine, on a GPU that is the CPU. `init_inference` is tested for real."""

import torch

torch.cuda.get_device_capability = lambda _: (8, 0)
