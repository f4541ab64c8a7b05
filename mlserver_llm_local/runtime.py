from mlserver_llm import LLMRuntime as Local

__all__ = ["Local"]
