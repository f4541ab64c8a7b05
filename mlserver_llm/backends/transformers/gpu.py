"""What the transformers backend does differently on a GPU."""

import torch

from mlserver_llm.backends.common.limits import GPU_SHARE
from mlserver_llm.contract import EngineConfig
from mlserver_llm.models.base import PagedModel
from mlserver_llm.models.tuned.config import DecoderConfig
from mlserver_llm.models.tuned.torch_decoder import TorchDecoder
from mlserver_llm.models.tuned.weights import Weights

STEP_LIMITS = (256, 2048)
"""The defaults of `max_num_seqs` and `max_num_batched_tokens`."""
_GIB = 1 << 30


def tuned_decoder(
    config: EngineConfig, decoder: DecoderConfig, weights: Weights, device: torch.device
) -> tuple[PagedModel, dict[str, object]]:
    """With what the load's log line should say of it."""
    return TorchDecoder(decoder, weights, device, config.kv_cache_dtype), {}


def cache_bytes(device: torch.device, gpu_memory_utilization: float | None) -> tuple[int, int]:
    """A KV cache's default size and its largest, with the weights loaded."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    share = int(total * (gpu_memory_utilization or GPU_SHARE)) - torch.cuda.memory_reserved(device)
    activations = min(2 * _GIB, min(free, share) // 4)
    return min(free, share) - activations, free - activations
