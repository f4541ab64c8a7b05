"""Foresees the transformers backend's choice of runner, from the config alone."""

from typing import Any

import transformers

from mlserver_llm.backends.transformers.builder import check_settings_suit_tuned
from mlserver_llm.contract import EngineConfig
from mlserver_llm.errors import LoadError
from mlserver_llm.models.base import Unsupported
from mlserver_llm.models.tuned.config import read_config
from mlserver_llm.weights.plan import Plan


def foresee(
    config: EngineConfig, model_config: Any, plan: Plan, in_safetensors: bool
) -> tuple[str, list[str]]:
    """The runner, and why each faster one is passed over."""
    reasons: list[str] = []
    for name in ("tuned", "hooked", "generate") if config.runner == "auto" else [config.runner]:
        try:
            if name == "tuned":
                _check_tuned(config, model_config, plan, in_safetensors)
            elif name == "hooked":
                _check_hooked(model_config)
            elif config.kv_cache_dtype != "auto":
                raise LoadError("The `generate` runner can't take `kv_cache_dtype`; remove it.")
            elif config.speculative:
                raise LoadError("The `generate` runner can't take `speculative`; remove it.")
            return name, reasons
        except Unsupported as reason:
            reasons.append(f"not {name}, since {reason}")
    raise LoadError(f"The model needs another runner ({reasons[-1]}); set `runner` to 'auto'.")


def _check_tuned(config: EngineConfig, model_config: Any, plan: Plan, in_safetensors: bool) -> None:
    check_settings_suit_tuned(config, plan)
    read_config(model_config)
    if not in_safetensors:
        raise Unsupported("its weights are in an older format")


def _check_hooked(model_config: Any) -> None:
    # Imported late, since transformers' modelling code takes seconds.
    from mlserver_llm.models import hooked

    hooked.check_config(model_config)
    kind = type(model_config)
    for classes in (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    ):
        if kind in classes:
            model = classes[kind]
            attends = hasattr(model_config.get_text_config(), "num_attention_heads")
            if not (attends and model._can_set_attn_implementation()):
                raise Unsupported("it does not use transformers' attention interface")
            return
