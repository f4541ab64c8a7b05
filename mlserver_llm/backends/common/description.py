"""Finds a model's config and tokenizer, which are not always where its weights are."""

import re
from pathlib import Path

from mlserver_llm.checkpoint import Checkpoint
from mlserver_llm.contract import EngineConfig


def converted_gpus(model: str) -> int | None:
    """How many GPUs DeepGPU-LLM's converter wrote this folder for, if it did."""
    match = re.fullmatch(r"([0-9]+)-gpu", Path(model).name)
    return int(match[1]) if match and Path(model).is_absolute() else None


def describing_checkpoint(config: EngineConfig) -> Checkpoint:
    """Where the model's config, request defaults and own tokenizer are."""
    name = config.model
    if config.backend == "remote":
        name = config.tokenizer or name
    elif config.backend == "deepgpu" and converted_gpus(name):
        name = str(Path(name).parent)
    return Checkpoint(name, config.revision, **config.hub_kwargs)
