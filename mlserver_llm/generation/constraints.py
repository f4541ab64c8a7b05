"""Reads the ways to ask for structured output, and refuses what no engine should be given."""

import functools
import json
from typing import Annotated, Any, Literal

from llguidance import LLMatcher
from pydantic import PlainValidator

from mlserver_llm.contract import Constraint
from mlserver_llm.errors import either, shorten
from mlserver_llm.grammar import brief, to_grammar

# Compile time grows faster than size, so these keep a refusal or a compile to about a second.
_MOST_CHARACTERS = 200_000
_MOST_PROPERTIES = 1000
_DEEPEST = 64

SHORT_FORMS = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "regex": "regex",
    "choice": "choice",
}
"""Options that stand for a `response_format`, each with the kind of its value."""
_FORMATS = ("text", "json_object", "json_schema", "regex", "choice")


def to_response_format(option: str, value: Any) -> Any:
    """vLLM's spellings, as ours. What is wrong with one is left for `ResponseFormat` to find."""
    kind = SHORT_FORMS.get(option)
    if option == "structured_outputs":
        given = [k for k, v in value.items() if v] if isinstance(value, dict) else []
        kind, value = (given[0], value[given[0]]) if len(given) == 1 else ("", None)
    if kind == "json":
        return {"type": "json_schema", "json_schema": {"schema": value}}
    return value if kind is None else {"type": kind, kind: value}


def _read_format(given: Any) -> Constraint | Literal["text"]:
    kind = given.get("type") if isinstance(given, dict) else None
    if kind not in _FORMATS:
        raise ValueError(f"Input should be an object whose type is {either(_FORMATS)}")
    value = given.get(kind)
    if kind == "text":
        return "text"
    if kind == "json_object":
        # llama.cpp's clients put a schema here.
        return json_constraint(given.get("schema") or {"type": "object"})
    if kind == "json_schema":
        if not isinstance(value, dict) or value.get("schema") is None:
            raise ValueError("The schema belongs in `json_schema.schema`")
        return json_constraint(value["schema"])
    if kind == "regex":
        if not (isinstance(value, str) and value):
            raise ValueError("The regex should be a string, and not empty")
        return _checked(Constraint("regex", value))
    if not (isinstance(value, list) and value and all(isinstance(v, str) and v for v in value)):
        raise ValueError("The choice should be a list of strings, with none empty")
    return _checked(Constraint("choice", json.dumps(value, ensure_ascii=False)))


ResponseFormat = Annotated[Constraint | Literal["text"], PlainValidator(_read_format)]


def json_constraint(schema: Any) -> Constraint:
    """Raises `ValueError` with the reason, if the schema can't be followed."""
    if isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except (ValueError, RecursionError):
            raise ValueError("The schema is not valid JSON") from None
    if not isinstance(schema, dict):
        raise ValueError("The schema should be an object")
    _check_shape(schema, 0)
    return _checked(Constraint("json", json.dumps(schema, ensure_ascii=False, allow_nan=False)))


def _check_shape(part: Any, depth: int) -> None:
    if depth > _DEEPEST:
        raise ValueError(f"The schema is nested more than {_DEEPEST} levels deep")
    if isinstance(part, dict):
        properties, target = part.get("properties"), part.get("$ref")
        if isinstance(properties, dict) and len(properties) > _MOST_PROPERTIES:
            raise ValueError(f"An object has {len(properties)} properties, over {_MOST_PROPERTIES}")
        # Some engines would fetch it.
        if isinstance(target, str) and not target.startswith("#"):
            raise ValueError(f"A `$ref` must point into the schema, not to {shorten(target)!r}")
        part = list(part.values())
    if isinstance(part, list):
        for item in part:
            _check_shape(item, depth + 1)


@functools.lru_cache(64)
def _checked(constraint: Constraint) -> Constraint:
    if (size := len(constraint.source)) > _MOST_CHARACTERS:
        raise ValueError(f"It has {size} characters, and the limit is {_MOST_CHARACTERS}")
    if error := LLMatcher.validate_grammar(to_grammar(constraint)):
        raise ValueError(brief(error))
    return constraint
