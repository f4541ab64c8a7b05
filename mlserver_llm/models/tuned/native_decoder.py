"""The decoder on the CPU kernels: weights packed once, then one native call for each step."""

from torch import Tensor

from mlserver_llm.kernels.batch import Batch
from mlserver_llm.kernels.native import abi
from mlserver_llm.kernels.native.library import Kernels
from mlserver_llm.kernels.native.memory import Arena, head_width
from mlserver_llm.models.tuned.config import DecoderConfig, LayerConfig
from mlserver_llm.models.tuned.weights import LayerWeights, Weights


class NativeDecoder:
    def __init__(self, config: DecoderConfig, weights: Weights, kernels: Kernels) -> None:
        self._config, self._dtype, self._kernels = config, weights.dtype, kernels
        self._arena = arena = Arena()
        # The largest tensors go first, while there is most room for their passing copies.
        embedding = arena.matrix([weights.embedding()])
        head = self._pack_head(weights) or embedding
        self._layers = (abi.Layer * len(config.layers))(
            *(self._pack(weights.layer(index), spec) for index, spec in enumerate(config.layers))
        )
        self._decoder = abi.Decoder(
            embedding=embedding,
            layers=self._layers,
            layer_count=len(config.layers),
            final_norm=arena.floats(weights.final_norm()),
            head=head,
            heads=abi.Heads(
                queries=config.heads,
                keys=config.key_heads,
                size=config.head_size,
                rotary_size=2 * len(config.rope_frequencies),
                scale=config.attention_scale,
                epsilon=config.epsilon,
                cache_format=abi.FORMATS[self._dtype],
            ),
            rope=abi.Rope(arena.floats(config.rope_frequencies), config.rope_scale),
        )
        per_layer = 2 * config.key_heads * head_width(config.head_size) * self._dtype.itemsize
        self.kv_bytes_per_token = len(config.layers) * per_layer

    def allocate_cache(self, blocks: int) -> None:
        for layer in self._layers:
            layer.attention.cache = self._arena.kv_cache(
                blocks, self._config.key_heads, self._config.head_size, self._dtype
            )

    def forward(self, batch: Batch) -> Tensor:
        return self._kernels.step(self._decoder, batch)

    def _pack_head(self, weights: Weights) -> abi.Matrix | None:
        head = weights.head()
        return None if head is None else self._arena.matrix([head])

    def _pack(self, layer: LayerWeights, spec: LayerConfig) -> abi.Layer:
        arena, parts = self._arena, layer.gate_up.parts
        gate, up = parts[0].chunk(2) if self._config.fused_projections else parts
        return abi.Layer(
            attention_norm=arena.floats(layer.attention_norm),
            qkv=arena.matrix(layer.qkv.parts, layer.qkv.bias),
            attention=abi.AttentionLayer(
                query_norm=arena.floats(layer.query_norm),
                key_norm=arena.floats(layer.key_norm),
                window=spec.window or 0,
                rotates=spec.rotates,
            ),
            output=arena.matrix(layer.output.parts, layer.output.bias),
            mlp_norm=arena.floats(layer.mlp_norm),
            gate_up=arena.gated_matrix(gate, up, layer.gate_up.bias),
            down=arena.matrix(layer.down.parts, layer.down.bias),
        )
