"""Reads v2 tensors as strings. MLServer checks neither their types nor their shapes."""

import math
from typing import Any

from mlserver.types import InferenceRequest, RequestInput

from mlserver_llm.errors import InvalidRequest, shorten


def read_strings(request: InferenceRequest) -> dict[str, list[str]]:
    tensors: dict[str, list[str]] = {}
    for tensor in request.inputs:
        label = f"Tensor `{shorten(tensor.name)}`"
        if tensor.name in tensors:
            raise InvalidRequest(f"{label} is given twice.")
        tensors[tensor.name] = [_string(value, label) for value in _elements(tensor, label)]
    return tensors


def _elements(tensor: RequestInput, label: str) -> list[Any]:
    datatype = getattr(tensor.datatype, "value", tensor.datatype)
    if datatype != "BYTES":
        raise InvalidRequest(f"{label} must have datatype BYTES, not {datatype}.")
    data = tensor.data.root
    rows = data if isinstance(data, list) else [data]
    elements = [item for row in rows for item in (row if isinstance(row, list) else [row])]
    shape = list(tensor.shape)
    if len(shape) > 2 or shape[1:] not in ([], [1]):
        raise InvalidRequest(f"{label} must have shape [N] or [N, 1], not {shorten(str(shape))}.")
    if math.prod(shape) not in (len(elements), -1):
        raise InvalidRequest(f"{label} has shape {shape}, but {len(elements)} elements.")
    if not elements:
        raise InvalidRequest(f"{label} is empty.")
    return elements


def _string(value: Any, label: str) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, bytes):
        raise InvalidRequest(f"{label} must hold only strings.")
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise InvalidRequest(f"{label} is not UTF-8 text.") from None
