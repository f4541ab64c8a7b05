"""Loads a checkpoint's config and model through transformers, refusing what it would guess at."""

from typing import Any

import torch
import transformers
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from mlserver_llm.checkpoint import Checkpoint
from mlserver_llm.errors import LoadError, summarise

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


def load_config(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    raw = checkpoint.read_config()
    # transformers only warns about a format that it doesn't know, then loads garbage.
    if (method := _quantization_method(raw)) and not method.startswith(
        tuple(AUTO_QUANTIZER_MAPPING)
    ):
        raise LoadError(
            f"Model {checkpoint.name!r} is quantized as {method!r}, a format that can't be read "
            "here; use an unquantized checkpoint."
        )
    try:
        return transformers.AutoConfig.from_pretrained(
            checkpoint.folder, trust_remote_code=trust_remote_code
        )
    except Exception as error:
        if "auto_map" in raw and not trust_remote_code:
            raise LoadError(
                f"Model {checkpoint.name!r} runs code of its own; if you trust it, set "
                "`trust_remote_code` to true."
            ) from error
        raise LoadError(
            f"transformers can't read the config of {checkpoint.name!r} ({summarise(error)})"
        ) from error


def load_model(
    checkpoint: Checkpoint,
    config: Any,
    dtype: torch.dtype,
    device: torch.device,
    trust_remote_code: bool,
    load_kwargs: dict[str, Any],
) -> Any:
    kwargs = {"device_map": {"": device}, "trust_remote_code": trust_remote_code, **load_kwargs}
    try:
        model, report = _auto_class(config).from_pretrained(
            checkpoint.folder, dtype=dtype, output_loading_info=True, **kwargs
        )
    except Exception as error:
        subject = f"model {checkpoint.name!r}"
        if method := _quantization_method(checkpoint.read_config()):
            subject += f", which is quantized as {method!r}"
        if load_kwargs:
            subject += f", with `load_kwargs` {', '.join(load_kwargs)}"
        raise LoadError(f"transformers could not load {subject} ({summarise(error)})") from error
    if missing := sorted(report["missing_keys"]):
        raise LoadError(
            f"Model {checkpoint.name!r} lacks the tensor {missing[0]} ({len(missing)} missing in "
            "all); use a complete checkpoint of a model that generates text."
        )
    return model.eval()


def text_config(config: Any) -> Any:
    """The language model's part of a multimodal config; any other config as it is."""
    return config if config.is_encoder_decoder else config.get_text_config(decoder=True)


def context_length(config: Any) -> int | None:
    """`None` when the config names no limit, as with relative positions."""
    sources = (text_config(config), getattr(config, "decoder", None))
    lengths = (getattr(source, key, None) for source in sources for key in _CONTEXT_KEYS)
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)


def rope_depends_on_length(config: Any) -> bool:
    """Such a model's rotations change with the longest sequence in the batch."""
    rope = getattr(text_config(config), "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    return any(p.get("rope_type") in ("dynamic", "longrope") for p in (rope, *by_layer_type))


def _quantization_method(raw_config: dict[str, Any]) -> str | None:
    for source in (raw_config, raw_config.get("text_config") or {}):
        if settings := source.get("quantization_config") or source.get("quantization"):
            named = settings.get("quant_method") if isinstance(settings, dict) else None
            return str(named or settings)
    return None


def _auto_class(config: Any) -> Any:
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and (
        type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    ):
        return transformers.AutoModelForImageTextToText
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM
