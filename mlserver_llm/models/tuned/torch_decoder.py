"""The decoder on the torch reference: for GPUs, and for CPUs without the native kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

from mlserver_llm.kernels.batch import Batch
from mlserver_llm.kernels.reference import LayerCache, Step, rms_norm, rotate, rotations, swiglu
from mlserver_llm.models.tuned.config import DecoderConfig
from mlserver_llm.models.tuned.weights import LayerWeights, Linear, Weights


class TorchDecoder:
    def __init__(self, config: DecoderConfig, weights: Weights, device: torch.device) -> None:
        self._config, self._dtype, self._device = config, weights.dtype, device
        self._embedding = self._place(weights.embedding())
        head = weights.head()
        self._head = self._embedding if head is None else self._place(head)
        self._layers = [self._place_layer(weights.layer(i)) for i in range(len(config.layers))]
        self._final_norm = self._place(weights.final_norm())
        self._frequencies = self._place(config.rope_frequencies)
        self._caches: list[LayerCache] = []
        per_layer = 2 * config.key_heads * config.head_size * self._dtype.itemsize
        self.kv_bytes_per_token = len(config.layers) * per_layer

    def allocate_cache(self, blocks: int) -> None:
        shape = self._config.key_heads, self._config.head_size
        self._caches = [
            LayerCache.allocate(blocks, shape, shape, self._dtype, self._device)
            for _ in self._layers
        ]

    @torch.no_grad()
    def forward(self, batch: Batch) -> Tensor:
        c = self._config
        step = Step(batch, self._device)
        cos, sin = rotations(step.positions, self._frequencies, c.rope_scale)
        x = embedding(step.tokens, self._embedding)
        for layer, spec, cache in zip(self._layers, c.layers, self._caches, strict=True):
            qkv = _apply(layer.qkv, rms_norm(x, layer.attention_norm, c.epsilon))
            q, k, v = qkv.view(len(x), -1, c.head_size).split(
                [c.heads, c.key_heads, c.key_heads], 1
            )
            if layer.query_norm is not None and layer.key_norm is not None:
                q = rms_norm(q, layer.query_norm, c.epsilon)
                k = rms_norm(k, layer.key_norm, c.epsilon)
            if spec.rotates:
                q, k = rotate(q, cos, sin), rotate(k, cos, sin)
            attended = step.attend(cache, q, k, v, c.attention_scale, spec.window)
            x = x + _apply(layer.output, attended.flatten(1))
            gate_up = _apply(layer.gate_up, rms_norm(x, layer.mlp_norm, c.epsilon))
            x = x + _apply(layer.down, swiglu(gate_up))
        x = rms_norm(x.index_select(0, step.logit_rows), self._final_norm, c.epsilon)
        return linear(x, self._head).float()

    def _place(self, *parts: Tensor) -> Tensor:
        # cat copies even one part, which frees the result from the mapped file.
        return torch.cat([part.to(self._device) for part in parts])

    def _place_layer(self, layer: LayerWeights) -> LayerWeights:
        def placed(value: Any) -> Any:
            if isinstance(value, Linear):
                return Linear([self._place(*value.parts)], placed(value.bias))
            return None if value is None else self._place(value)

        return LayerWeights(**{name: placed(value) for name, value in vars(layer).items()})


def _apply(layer: Linear, x: Tensor) -> Tensor:
    [weight] = layer.parts
    return linear(x, weight, layer.bias)
