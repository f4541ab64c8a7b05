"""Field types and error messages shared by settings and requests."""

from typing import Annotated, Any

from pydantic import AllowInfNan, BeforeValidator, ValidationError

from mlserver_llm.errors import shorten


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number, not true or false")
    return value


# 256, 256.0 and "256" are all whole: Seldon Core 2 passes numbers through floats and strings.
Whole = Annotated[int, BeforeValidator(_refuse_boolean)]
Number = Annotated[float, AllowInfNan(False), BeforeValidator(_refuse_boolean)]


def describe(error: ValidationError) -> str:
    """Names the wrong fields, without their values, which may be private."""
    problems = [
        f"`{shorten('.'.join(map(str, problem['loc'])))}`: "
        + problem["msg"].removeprefix("Value error, ").split(" or instance of ")[0]
        for problem in error.errors()[:3]
    ]
    return "; ".join(problems) + "."
