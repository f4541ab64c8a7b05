"""The v2 inference protocol. `endpoint` runs a request in the dialect that its tensors show."""

from mlserver_llm.protocols.v2.endpoint import V2

__all__ = ["V2"]
