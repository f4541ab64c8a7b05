"""Field types and error messages shared by settings and requests."""

from typing import Annotated, Any

from pydantic import AllowInfNan, BeforeValidator, ValidationError
from pydantic_core import ErrorDetails, from_json

from mlserver_llm.errors import InvalidRequest, shorten


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number, not true or false")
    return value


# 256, 256.0 and "256" are all whole: Seldon Core 2 passes numbers through floats and strings.
Whole = Annotated[int, BeforeValidator(_refuse_boolean)]
Number = Annotated[float, AllowInfNan(False), BeforeValidator(_refuse_boolean)]


def describe(error: ValidationError) -> str:
    return "; ".join(map(complaint, error.errors()[:3])) + "."


def complaint(problem: ErrorDetails) -> str:
    """Names the wrong field, without its value, which may be private."""
    reason = problem["msg"].removeprefix("Value error, ").split(" or instance of ")[0]
    return f"`{shorten('.'.join(map(str, problem['loc'])))}`: {reason}"


def texts(value: Any) -> list[str]:
    """By hand, since pydantic would report a mistake once for each shape."""
    rows = value if isinstance(value, list) else [value]
    if not rows or not all(isinstance(row, str) for row in rows):
        raise ValueError("Input should be a string, or a list of strings")
    return rows


def json_value(text: str, name: str) -> Any:
    try:
        return from_json(text)
    except ValueError as error:
        raise InvalidRequest(f"`{name}` is not valid JSON: {error}.") from None


def json_object(given: Any, name: str) -> dict[str, Any]:
    """gRPC and tensors can carry an object only as a string."""
    if isinstance(given, str):
        given = json_value(given or "{}", name)
    if not isinstance(given, dict | None):
        raise InvalidRequest(f"`{name}` must be an object, or a JSON string of one.")
    return given or {}
