"""Reads the decoder's weights from safetensors files, one layer at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mlserver_llm.errors import LoadError
from mlserver_llm.models.base import Unsupported
from mlserver_llm.models.tuned.config import DecoderConfig

_EMBEDDING, _HEAD, _FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


@dataclass(frozen=True)
class Linear:
    parts: list[Tensor]
    """`[outputs, inputs]` weights that read the same input, in the order of their outputs."""
    bias: Tensor | None


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Tensor
    qkv: Linear
    query_norm: Tensor | None
    key_norm: Tensor | None
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class _Projection:
    """Stored linear layers that read the same input, and so run as one."""

    outputs: dict[str, int]
    inputs: int
    biased: bool


class Weights:
    """Raises `Unsupported` unless the files hold exactly the tensors that the config implies.

    Tensors may be views of a mapped file, so a decoder copies those that it keeps.
    """

    def __init__(self, config: DecoderConfig, files: list[Path], dtype: torch.dtype) -> None:
        if not files:
            raise Unsupported("its weights are not in safetensors files")
        self._config, self.dtype = config, dtype
        self._files: dict[str, Path] = {}
        shapes = {}
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        self._files[name] = path
                        shapes[name] = tuple(file.get_slice(name).get_shape())
            except (SafetensorError, OSError) as error:
                raise LoadError(f"{path} is damaged ({error}); copy it again.") from error

        expected = dict(self._expected_shapes())
        for name, shape in expected.items():
            if shapes.get(name) != shape:
                raise Unsupported(f"it has no tensor {name} of shape {list(shape)}")
        for name in shapes:
            if name not in expected and not name.endswith("rotary_emb.inv_freq"):
                raise Unsupported(f"it has the unknown tensor {name}")

    def embedding(self) -> Tensor:
        return self._read(_EMBEDDING)

    def head(self) -> Tensor | None:
        """`None` when the embedding is the head too."""
        head = self._read(_HEAD) if _HEAD in self._files else None
        is_copy = head is not None and self._config.tied and head.equal(self.embedding())
        return None if is_copy else head

    def final_norm(self) -> Tensor:
        return self._read(_FINAL_NORM)

    def layer(self, index: int) -> LayerWeights:
        prefix = f"model.layers.{index}."

        def norm(name: str) -> Tensor:
            return self._read(f"{prefix}{name}.weight")

        def linear(projection: _Projection) -> Linear:
            names = [f"{prefix}{name}" for name in projection.outputs]
            bias = (
                torch.cat([self._read(f"{n}.bias") for n in names]) if projection.biased else None
            )
            return Linear([self._read(f"{name}.weight") for name in names], bias)

        qkv, output, gate_up, down = map(linear, self._projections())
        return LayerWeights(
            attention_norm=norm("input_layernorm"),
            qkv=qkv,
            query_norm=norm("self_attn.q_norm") if self._config.qk_norm else None,
            key_norm=norm("self_attn.k_norm") if self._config.qk_norm else None,
            output=output,
            mlp_norm=norm("post_attention_layernorm"),
            gate_up=gate_up,
            down=down,
        )

    def _read(self, name: str) -> Tensor:
        # Opened anew each time, so that the file's pages leave this process with the tensor.
        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor.to(self.dtype)

    def _projections(self) -> tuple[_Projection, ...]:
        c = self._config
        queries, keys = c.heads * c.head_size, c.key_heads * c.head_size
        qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        gate_up = {"mlp.gate_proj": c.mlp_size, "mlp.up_proj": c.mlp_size}
        if c.fused_projections:
            qkv = {"self_attn.qkv_proj": queries + 2 * keys}
            gate_up = {"mlp.gate_up_proj": 2 * c.mlp_size}
        return (
            _Projection(qkv, c.hidden_size, c.qkv_bias),
            _Projection({"self_attn.o_proj": c.hidden_size}, queries, c.output_bias),
            _Projection(gate_up, c.hidden_size, c.mlp_bias),
            _Projection({"mlp.down_proj": c.hidden_size}, c.mlp_size, c.mlp_bias),
        )

    def _expected_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        c = self._config
        yield _EMBEDDING, (c.vocab_size, c.hidden_size)
        yield _FINAL_NORM, (c.hidden_size,)
        if not c.tied or _HEAD in self._files:
            yield _HEAD, (c.vocab_size, c.hidden_size)
        norms = {"input_layernorm": c.hidden_size, "post_attention_layernorm": c.hidden_size}
        if c.qk_norm:
            norms |= {"self_attn.q_norm": c.head_size, "self_attn.k_norm": c.head_size}
        for index in range(len(c.layers)):
            prefix = f"model.layers.{index}."
            for name, size in norms.items():
                yield f"{prefix}{name}.weight", (size,)
            for projection in self._projections():
                for name, outputs in projection.outputs.items():
                    yield f"{prefix}{name}.weight", (outputs, projection.inputs)
                    if projection.biased:
                        yield f"{prefix}{name}.bias", (outputs,)
