"""The transformers backend: the fastest runner that is exact for the model, under its engine."""

from mlserver_llm.backends.transformers.builder import build

__all__ = ["build"]
