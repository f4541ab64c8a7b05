from dataclasses import dataclass

import stand_in
import torch

__version__ = "0.13"


@dataclass
class ContinuousBatchingConfig:
    batch_size_for_shared_caches: int


@dataclass
class QuantizationConfig:
    quant_dtype: str
    dequant_dtype: str


@dataclass
class NeuronConfig:
    continuous_batching: ContinuousBatchingConfig
    quant: QuantizationConfig | None = None
    fuse_qkv: bool = False


class LlamaForSampling(torch.nn.Module):
    def __init__(
        self, _path, *, neuron_config, n_positions, batch_size, amp, tp_degree,
        context_length_estimate=None,
    ):  # fmt: skip
        super().__init__()
        stand_in.record("LlamaForSampling", locals())
        assert neuron_config.continuous_batching.batch_size_for_shared_caches == batch_size
        self._shape = {"positions": n_positions, "rows": batch_size, "cores": tp_degree, "k": 0}
        self._longest_prompt = max(context_length_estimate or [n_positions // 2])
        self._path, self._loaded, self._rows = _path, None, None

    def enable_speculative_decoder(self, speculation_length):
        assert self._rows is None
        self._shape["k"] = speculation_length

    def load(self, directory):
        self._loaded = stand_in.read_artifacts(directory, "model.neff")

    def to_neuron(self):
        if self._loaded is None:
            stand_in.record("compile", self._shape)
        assert self._loaded in (None, self._shape)
        model = stand_in.load(self._path)
        self._rows = [stand_in.Row(model) for _ in range(self._shape["rows"])]
        # Logits come transposed, in memory that is used again.
        self._out = torch.empty(model.config.vocab_size, len(self._rows))

    def save(self, directory):
        assert self._rows is not None
        stand_in.write_artifacts(directory, "model.neff", self._shape)

    def forward(self, input_ids, cache_ids, start_ids):
        assert cache_ids.shape == input_ids.shape
        assert cache_ids.max() < self._shape["positions"]
        slots, decodes = start_ids.tolist(), input_ids.shape[1] == 1
        assert decodes or (cache_ids[0, 0] == 0 and input_ids.shape[1] <= self._longest_prompt)
        for slot, row in enumerate(self._rows):
            if decodes and slot not in slots:
                row.write([0], 0)
        for index, slot in enumerate(slots):
            at = cache_ids[index].tolist()
            tokens = input_ids[index, : max(at) - at[0] + 1].tolist()
            self._out[:, index] = self._rows[slot].feed(tokens, at[0])[-1]
        return self._out[:, : len(slots)].T

    def speculative_forward(self, input_ids, cache_ids, start_ids, speculation_length):
        stand_in.record("verify", {})
        assert (
            input_ids.shape == cache_ids.shape == (1, speculation_length) == (1, self._shape["k"])
        )
        assert cache_ids.min() > 0
        assert cache_ids.max() < self._shape["positions"]
        logits = self._rows[start_ids[0]].feed(input_ids[0].tolist(), int(cache_ids[0, 0]))
        return logits.T.contiguous().T.unsqueeze(2)


class NeuronAutoModelForCausalLM:
    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path, **kwargs):
        return LlamaForSampling(pretrained_model_name_or_path, **kwargs)
