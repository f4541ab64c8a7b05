"""A running server with OpenAI's `/v1/completions`, which is sent token ids."""

from mlserver_llm.backends.remote.engine import RemoteEngine as build

__all__ = ["build"]
