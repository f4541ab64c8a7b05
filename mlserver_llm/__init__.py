"""An MLServer runtime for large language models. Only the names exported here are public."""

import importlib
from typing import TYPE_CHECKING, Any

from mlserver_llm.errors import (
    ContextExceeded,
    EngineError,
    InvalidRequest,
    LoadError,
    RequestError,
    TimedOut,
)

if TYPE_CHECKING:
    from mlserver_llm.offline.llm import LLM
    from mlserver_llm.offline.results import Result, Usage
    from mlserver_llm.runtime import LLMRuntime

__all__ = [
    "LLM",
    "ContextExceeded",
    "EngineError",
    "InvalidRequest",
    "LLMRuntime",
    "LoadError",
    "RequestError",
    "Result",
    "TimedOut",
    "Usage",
]

# On demand: the worker imports this package too, and may have no MLServer.
_MODULES = {
    "LLM": "offline.llm",
    "LLMRuntime": "runtime",
    "Result": "offline.results",
    "Usage": "offline.results",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
