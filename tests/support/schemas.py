"""Twenty JSON schemas, each with another feature."""


def record(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    closed = {"required": required, "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


WORD = {"type": "string", "maxLength": 12}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
FLAG = {"type": "boolean"}
SCHEMAS = {
    "flat": record(name=WORD, age={"type": "integer"}),
    "optional": record(["b", "c"], a=FLAG, b=DIGIT, c=WORD),
    "nested": record(outer=record(inner=record(value=FLAG))),
    "enum": {"enum": ["red", 7, None, {"a": [True]}, 'é"😀']},
    "const": record(kind={"const": "point"}, x=DIGIT),
    "range": record(x={"type": "number", "exclusiveMinimum": -1.5, "maximum": 2.25}),
    "multiple": {"type": "integer", "multipleOf": 7, "minimum": 10, "maximum": 500},
    "length": {"type": "string", "minLength": 3, "maxLength": 6},
    "pattern": record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    "format": record(
        day={"type": "string", "format": "date"}, ip={"format": "ipv4", "type": "string"}
    ),
    "array": {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
    "tuple": {"type": "array", "prefixItems": [WORD, FLAG], "items": False, "minItems": 2},
    "nullable": record(note={"type": ["string", "null"], "maxLength": 8}),
    "any_of": {"anyOf": [record(cat=FLAG), record(dog=DIGIT)]},
    "one_of": {"oneOf": [record(kind={"const": "a"}, n=DIGIT), record(kind={"const": "b"})]},
    "all_of": {"allOf": [{"type": "integer", "minimum": 5}, {"maximum": 8}]},
    "reference": record(home={"$ref": "#/$defs/place"}) | {"$defs": {"place": record(city=WORD)}},
    "recursive": record(children={"type": "array", "items": {"$ref": "#"}, "maxItems": 1}),
    "map": {"type": "object", "additionalProperties": DIGIT, "maxProperties": 2},
    "unicode": record(**{"名前": WORD, 'a "b"\n': FLAG}),
}
