from tensorrt_llm.llmapi import LLM

__all__ = ["LLM"]
__version__ = "1.0.0"
