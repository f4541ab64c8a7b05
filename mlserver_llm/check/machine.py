"""Checks valid settings against this machine and against the model's small files."""

import asyncio
from pathlib import Path
from typing import Any

import torch

from mlserver_llm.backends.common import limits
from mlserver_llm.backends.common.draft import check_vocabulary, draft_config
from mlserver_llm.backends.footprint import weight_bytes
from mlserver_llm.backends.remote.connection import Options
from mlserver_llm.backends.remote.discovery import discover
from mlserver_llm.backends.transformers import placement
from mlserver_llm.check import memory, runner
from mlserver_llm.check.installation import Gpu, Installation
from mlserver_llm.check.report import Report
from mlserver_llm.checkpoint import Checkpoint
from mlserver_llm.contract import EngineConfig
from mlserver_llm.errors import LoadError
from mlserver_llm.generation.loading import load_text
from mlserver_llm.kernels.native.library import choose_isa
from mlserver_llm.models import pretrained
from mlserver_llm.settings import Settings
from mlserver_llm.weights.files import TensorFiles
from mlserver_llm.weights.plan import make_plan, stored_quantization

_REMOTE_SECONDS = 15


def check_machine(settings: Settings, report: Report) -> None:
    """The steps are apart, so that a missing engine hides nothing about the model."""
    config = settings.engine
    gpus: list[Gpu] | None = None
    with report.as_a_load():
        installation = Installation(config)
        with report.as_a_load():
            report.facts["engine"] = installation.describe()
        gpus = installation.gpus()
    if config.backend == "remote":
        with report.as_a_load():
            report.facts["server"] = _describe_server(config)
    with report.as_a_load():
        checkpoint = load_text(settings).checkpoint
        place = "a folder" if Path(checkpoint.name).is_absolute() else "on the hub"
        report.facts["model"] = f"{checkpoint.name}, {place}, with a tokenizer that loads"
        if config.speculative and config.speculative.model:
            Checkpoint(config.speculative.model, **config.hub_kwargs).read_config()
        if draft := draft_config(config):
            check_vocabulary(config, draft)
        if config.backend != "remote":
            _check_weights(config, checkpoint, gpus, report)


def _describe_server(config: EngineConfig) -> str:
    asking = discover(str(config.url), Options.read(config.load_kwargs), config.model)
    try:
        served = asyncio.run(asyncio.wait_for(asking, _REMOTE_SECONDS))
    except asyncio.TimeoutError:
        raise LoadError(f"The server at `url` was not ready within {_REMOTE_SECONDS} s.") from None
    return f"{config.url} serves {served.name}, as {served.dialect}"


def _check_weights(
    config: EngineConfig, checkpoint: Checkpoint, gpus: list[Gpu] | None, report: Report
) -> None:
    reads_through_transformers = config.backend in ("transformers", "deepspeed")
    weights = weight_bytes(config)
    in_safetensors = weights is not None or _find_weights(checkpoint, reads_through_transformers)
    try:
        model_config = pretrained.load_config(checkpoint, config.trust_remote_code)
    except LoadError:
        if reads_through_transformers and not config.python:
            raise
        report.facts["memory"] = "not estimated, since only the engine can read the model's config"
        return
    # A device of our own, since this interpreter's torch may not see the engine's GPUs.
    dtype = placement.choose_dtype(config.dtype, model_config, torch.device("cpu"))
    if config.backend == "transformers":
        _check_runner(config, checkpoint, model_config, dtype, gpus == [], in_safetensors, report)

    # `load_kwargs` may stretch it.
    stated = pretrained.context_length(model_config)
    context = limits.context_limit(
        config, None if config.load_kwargs and config.max_model_len else stated
    )
    if config.kv_tokens:
        limits.fit_context(config, context, config.kv_tokens)
    if weights is None:
        report.facts["memory"] = "not estimated, since no safetensors weights could be read"
        return
    needs = memory.Needs(
        weights,
        memory.cache_bytes_per_token(config, model_config, dtype) + _draft_bytes_per_token(config),
        config.kv_tokens or context,
        can_quantize=not stored_quantization(checkpoint),
    )
    free = None if gpus is None else memory.Memory.of(config, gpus)
    memory.check_memory(config, needs, free, report)


def _draft_bytes_per_token(config: EngineConfig) -> int:
    if (draft := draft_config(config)) is None:
        return 0
    checkpoint = Checkpoint(draft.model, **draft.hub_kwargs)
    model_config = pretrained.load_config(checkpoint, draft.trust_remote_code)
    dtype = placement.choose_dtype(draft.dtype, model_config, torch.device("cpu"))
    return memory.cache_bytes_per_token(draft, model_config, dtype)


def _find_weights(checkpoint: Checkpoint, only_known_formats: bool) -> bool:
    """For when no headers could be read. Whether there are safetensors all the same."""
    if Path(checkpoint.name).is_absolute():
        TensorFiles(checkpoint.name, checkpoint.fetch_weights())  # names a missing or damaged one
    suffixes = {Path(name).suffix for name in checkpoint.file_names()}
    if only_known_formats and suffixes.isdisjoint((".safetensors", ".bin")):
        raise LoadError(
            f"Model {checkpoint.name!r} has no weights, in its folder or on a hub that can be "
            "reached; check `model`, the network and HF_HUB_OFFLINE."
        )
    return ".safetensors" in suffixes


def _check_runner(
    config: EngineConfig,
    checkpoint: Checkpoint,
    model_config: Any,
    dtype: torch.dtype,
    on_cpu: bool,
    in_safetensors: bool,
    report: Report,
) -> None:
    plan = make_plan(checkpoint, config.quantization, config.load_kwargs, dtype)
    pretrained.check_format_is_known(checkpoint, plan)
    if config.tensor_parallel_size > 1:
        device = torch.device("cpu" if on_cpu else "cuda")
        placement.check_split(config, model_config, device, plan.name)
    name, reasons = runner.foresee(config, model_config, plan, in_safetensors)
    if name == "tuned" and on_cpu:
        name += f", with the {isa} kernels" if (isa := choose_isa()) else ", on plain torch"
    elif name == "hooked":
        name += ", if it passes the comparison at load"
    report.facts["runner"] = f"{name} ({'; '.join(reasons)})" if reasons else name
