"""Field types and error messages shared by settings and requests."""

import difflib
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import AllowInfNan, BeforeValidator, ValidationError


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


def suggest(name: str, known: Iterable[str]) -> str:
    """A clause to end a sentence about an unknown name."""
    matches = difflib.get_close_matches(shorten(name).lower(), list(known), n=1)
    return f"; did you mean `{matches[0]}`?" if matches else "."


def shorten(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:77]}..."
