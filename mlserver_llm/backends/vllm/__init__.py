"""vLLM's `AsyncLLM`, from release 0.11.2 on."""

import os

from mlserver_llm.contract import EngineConfig, StreamingEngine


def build(config: EngineConfig) -> StreamingEngine:
    # Read as vLLM is imported. A fork would copy this process's threads and its channel.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if config.threads:
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    from mlserver_llm.backends.vllm.engine import VllmEngine

    return VllmEngine(config)
