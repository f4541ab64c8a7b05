"""How many tokens the KV cache holds, and so how long a request may be."""

import logging
from dataclasses import dataclass

import torch

from mlserver_llm import host
from mlserver_llm.contract import EngineConfig
from mlserver_llm.errors import LoadError
from mlserver_llm.kernels.batch import BLOCK_SIZE, blocks_for

logger = logging.getLogger(__name__)

_GIB = 1 << 30
_DEFAULT_CPU_CACHE = 4 * _GIB
_UNSTATED_CONTEXT = 2048


@dataclass(frozen=True)
class Room:
    """Bytes for a KV cache, with the weights loaded."""

    default: int
    most: int


def measure_room(device: torch.device, gpu_memory_utilization: float) -> Room:
    if device.type == "cpu":
        free = host.free_memory()
        return Room(default=min(_DEFAULT_CPU_CACHE, free // 2), most=free * 9 // 10)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    share = int(total * gpu_memory_utilization) - torch.cuda.memory_reserved(device)
    activations = min(2 * _GIB, min(free, share) // 4)
    return Room(default=min(free, share) - activations, most=free - activations)


def context_limit(config: EngineConfig, model_context: int | None) -> int:
    """The longest request, before the KV cache has its say."""
    if config.max_model_len and model_context and config.max_model_len > model_context:
        raise LoadError(
            f"`max_model_len` is {config.max_model_len}, beyond the model's context; set it to "
            f"{model_context} or less."
        )
    return config.max_model_len or model_context or _UNSTATED_CONTEXT


def fit_context(config: EngineConfig, context: int, capacity: int) -> int:
    """The longest request, given a cache of `capacity` tokens."""
    if capacity >= context:
        return context
    if config.max_model_len:
        raise LoadError(
            f"`max_model_len` is {context}, but the KV cache holds {capacity} tokens; set it to "
            f"{capacity} or less, or raise `max_tokens`."
        )
    if config.kv_tokens:
        logger.warning(
            "`max_tokens` is the KV cache's capacity: at %d, it cuts the model's context of %d "
            "tokens. To limit replies, set `max_tokens` in `default_generate_kwargs` instead.",
            config.kv_tokens,
            context,
        )
    return capacity


def cache_blocks(config: EngineConfig, context: int, bytes_per_token: int, room: Room) -> int:
    def blocks_in(size: int) -> int:
        return max(0, size) // (bytes_per_token * BLOCK_SIZE)

    most = blocks_in(room.most)
    if config.kv_tokens:
        if blocks_for(config.kv_tokens) > most:
            raise LoadError(
                f"`max_tokens` is {config.kv_tokens}, but the free memory holds a KV cache of "
                f"{most * BLOCK_SIZE} tokens; set it to that or less, or to -1."
            )
        return blocks_for(config.kv_tokens)
    asked = blocks_for(context) if config.max_model_len else 0
    blocks = min(most, max(blocks_in(room.default), asked))
    if blocks == 0:
        raise LoadError(
            "The weights leave no memory for a KV cache; use a smaller model, give the server "
            "more memory or, on a GPU, raise `gpu_memory_utilization`."
        )
    return blocks
