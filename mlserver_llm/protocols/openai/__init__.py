"""OpenAI's routes: `exchange` is what they share, and each has a module for its own shapes."""

from mlserver_llm.protocols.openai.chat import ChatCall
from mlserver_llm.protocols.openai.completions import CompletionCall
from mlserver_llm.protocols.openai.exchange import answer

__all__ = ["ChatCall", "CompletionCall", "answer"]
