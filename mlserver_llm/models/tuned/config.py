"""Reads a transformers config into the decoder's terms, or says what the decoder lacks."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from mlserver_llm.models.base import Unsupported
from mlserver_llm.models.pretrained import rope_parameters

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "phi3")
_SCALED_ROPES = ("linear", "llama3", "yarn")


@dataclass(frozen=True)
class LayerConfig:
    window: int | None
    rotates: bool


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    key_heads: int
    head_size: int
    epsilon: float
    layers: tuple[LayerConfig, ...]
    rope_frequencies: torch.Tensor
    rope_scale: float
    tied: bool
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    fused_projections: bool

    @property
    def attention_scale(self) -> float:
        return float(self.head_size**-0.5)


def read_config(config: Any) -> DecoderConfig:
    family = config.model_type
    if family not in _FAMILIES:
        raise Unsupported(f"{family} is not in the Llama family")
    if not type(config).__module__.startswith("transformers.models."):
        raise Unsupported("it runs code of its own")
    if config.hidden_act not in ("silu", "swish"):
        raise Unsupported(f"its activation is {config.hidden_act}")
    if not getattr(config, "is_causal", True):
        raise Unsupported("its attention is not causal")

    head_size = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    frequencies, rope_scale = _rope(config, head_size)
    # A key that a family's own code ignores is ignored here too.
    attention_bias = family in ("llama", "qwen3", "smollm3") and config.attention_bias
    return DecoderConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        key_heads=config.num_key_value_heads,
        head_size=head_size,
        epsilon=config.rms_norm_eps,
        layers=tuple(_layer(config, index) for index in range(config.num_hidden_layers)),
        rope_frequencies=frequencies,
        rope_scale=rope_scale,
        tied=config.tie_word_embeddings,
        qk_norm=family == "qwen3",
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family in ("llama", "smollm3") and config.mlp_bias,
        fused_projections=family == "phi3",
    )


def _layer(config: Any, index: int) -> LayerConfig:
    family = config.model_type
    slides = family in ("mistral", "phi3")
    if family in ("qwen2", "qwen3", "smollm3"):
        kind = config.layer_types[index]
        if kind not in ("full_attention", "sliding_attention"):
            raise Unsupported(f"it has layers of type {kind}")
        slides = kind == "sliding_attention"
    return LayerConfig(
        window=config.sliding_window if slides else None,
        rotates=family != "smollm3" or bool(config.no_rope_layers[index]),
    )


def _rope(config: Any, head_size: int) -> tuple[torch.Tensor, float]:
    rope = rope_parameters(config)
    kind, share = rope.get("rope_type"), rope.get("partial_rotary_factor", 1.0)
    if share != 1 and config.model_type != "phi3":
        raise Unsupported("it sets partial_rotary_factor")
    if kind == "default":
        size = int(head_size * share)
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
    if kind not in _SCALED_ROPES:
        raise Unsupported(f"its rope is of type {kind}")
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, torch.device("cpu"))
    return frequencies, float(scale)
