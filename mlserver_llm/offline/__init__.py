"""A model in the caller's own program, with no server: `mlserver_llm.LLM`."""
