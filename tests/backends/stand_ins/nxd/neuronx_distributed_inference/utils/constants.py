from dataclasses import dataclass
from types import SimpleNamespace

import stand_in
import torch


@dataclass
class NeuronConfig:
    tp_degree: int = 1
    batch_size: int = 1
    ctx_batch_size: int | None = None
    is_continuous_batching: bool = False
    seq_len: int = 128
    max_context_length: int | None = None
    speculation_length: int = 0
    padding_side: str = "right"
    torch_dtype: str = "bfloat16"
    enable_bucketing: bool = False


class InferenceConfig:
    def __init__(self, neuron_config, load_config):
        self.neuron_config = neuron_config
        load_config(self)


class NeuronLlamaForCausalLM(torch.nn.Module):
    def __init__(self, model_path, config):
        super().__init__()
        self._path, self._config = model_path, config.neuron_config
        stand_in.record("NeuronLlamaForCausalLM", vars(self._config))

    @classmethod
    def get_config_cls(cls):
        return InferenceConfig

    @classmethod
    def get_neuron_config_cls(cls):
        return NeuronConfig

    def compile(self, compiled_model_path):
        stand_in.record("compile", {})
        stand_in.write_artifacts(compiled_model_path, "model.pt", vars(self._config))

    def load(self, compiled_model_path):
        assert stand_in.read_artifacts(compiled_model_path, "model.pt") == vars(self._config)
        model = stand_in.load(self._path)
        self._rows = [stand_in.Row(model) for _ in range(self._config.batch_size)]

    def forward(self, input_ids, seq_ids, attention_mask, position_ids, sampling_params=None):
        config, slots, starts = self._config, seq_ids.tolist(), position_ids[:, 0].tolist()
        assert position_ids.max() < config.seq_len
        # By default it has a row for each slot, and a traced graph takes one shape.
        rows_given = config.batch_size if sampling_params is None else len(sampling_params)
        assert rows_given == len(slots)
        if prompt := min(starts) == 0:
            assert len(slots) == config.ctx_batch_size
            assert config.is_continuous_batching or slots == [0]
            assert attention_mask.shape == input_ids.shape
        else:
            assert input_ids.shape[1] in (1, config.speculation_length)
            assert attention_mask.sum(1).tolist() == starts
            # A full batch is taken to be in order; a short one is filled with its first row.
            slots = sorted(slots) if len(slots) == config.batch_size else slots
            for slot in set(range(config.batch_size)) - set(slots):
                self._rows[slot].write(input_ids[0].tolist(), starts[0])
        if not prompt and input_ids.shape[1] > 1:
            stand_in.record("verify", {})
        rows = zip(slots, input_ids.tolist(), starts, strict=True)
        logits = torch.stack([self._rows[slot].feed(tokens, at) for slot, tokens, at in rows])
        return SimpleNamespace(logits=logits[:, -1:] if prompt else logits)


MODEL_TYPES = {"llama": {"causal-lm": NeuronLlamaForCausalLM}}
