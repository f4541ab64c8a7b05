"""One module for each backend. A backend's libraries are imported only when it is chosen."""

import importlib

from mlserver_llm.contract import Engine, EngineConfig

BACKENDS = ("transformers",)


def build_engine(config: EngineConfig) -> Engine:
    engine: Engine = importlib.import_module(f"{__name__}.{config.backend}").build(config)
    return engine
