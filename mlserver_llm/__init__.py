"""An MLServer runtime for large language models. Only the names exported here are public."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlserver_llm.runtime import LLMRuntime

__all__ = ["LLMRuntime"]


def __getattr__(name: str) -> Any:
    # On demand: the worker imports this package too, and may have no MLServer.
    if name == "LLMRuntime":
        from mlserver_llm.runtime import LLMRuntime

        return LLMRuntime
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
