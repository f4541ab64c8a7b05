"""OpenAI's routes: `call` is what they share, and each has a module for its own shapes."""

from mlserver_llm.protocols.openai.chat import ChatCall
from mlserver_llm.protocols.openai.completions import CompletionCall
from mlserver_llm.protocols.openai.models import show_models

__all__ = ["ChatCall", "CompletionCall", "show_models"]
