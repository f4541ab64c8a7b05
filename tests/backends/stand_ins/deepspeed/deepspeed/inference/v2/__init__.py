from dataclasses import dataclass

import stand_in
import torch


@dataclass
class DSStateManagerConfig:
    memory_config: dict
    max_context: int = 8192
    max_ragged_batch_size: int = 768
    max_ragged_sequence_count: int = 512
    max_tracked_sequences: int = 2048


@dataclass
class RaggedInferenceEngineConfig:
    tensor_parallel: dict
    state_manager: dict
    quantization: dict


class InferenceEngineV2:
    _BLOCK = 128

    def __init__(self, _path, _config):
        self._state = state = DSStateManagerConfig(**_config.state_manager)
        assert state.max_ragged_sequence_count <= state.max_ragged_batch_size
        assert torch.distributed.get_world_size() == _config.tensor_parallel["tp_size"]
        self._blocks = (
            state.memory_config["size"] if state.memory_config["mode"] == "allocate" else 1024
        )
        self._model, self._rows = stand_in.load(_path), {}
        self._logits = torch.empty(state.max_ragged_sequence_count, self._model.config.vocab_size)

    @property
    def free_blocks(self):
        return [self._blocks - sum(-(-len(r.tokens) // self._BLOCK) for r in self._rows.values())]

    def query(self, uid, max_request_tokens, max_request_blocks):
        tokens = min(max_request_tokens, max_request_blocks * self._BLOCK)
        return tokens, -(-tokens // self._BLOCK)

    def put(self, batch_uids, batch_tokens):
        assert sum(map(len, batch_tokens)) <= self._state.max_ragged_batch_size
        logits = self._logits[: len(batch_uids)]
        for index, (uid, tokens) in enumerate(zip(batch_uids, batch_tokens, strict=True)):
            row = self._rows.setdefault(uid, stand_in.Row(self._model))
            logits[index] = row.feed(tokens.tolist(), len(row.tokens))[-1]
            assert len(row.tokens) <= self._state.max_context
        assert self.free_blocks[0] >= 0
        # Hangs unless every rank makes the same call, and is wrong unless with the same tokens.
        torch.distributed.all_reduce(logits)
        return logits.div_(torch.distributed.get_world_size())

    def flush(self, uid):
        self._rows.pop(uid, None)


def build_hf_engine(path, engine_config):
    stand_in.record("build_hf_engine", vars(engine_config))
    return InferenceEngineV2(path, engine_config)
