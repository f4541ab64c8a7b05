"""TensorRT-LLM's LLM API, over a checkpoint or an engine that was built before."""

import os

from mlserver_llm.contract import EngineConfig, StreamingEngine


def build(config: EngineConfig) -> StreamingEngine:
    os.environ.setdefault("TRTLLM_NO_USAGE_STATS", "1")
    from mlserver_llm.backends.tensorrt_llm import engine, loading

    return engine.TensorRtEngine(config, loading.load(config))
