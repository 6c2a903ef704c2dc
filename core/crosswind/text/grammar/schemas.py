"""JSON Schema lets an object have properties that it does not list. A model would invent them without end."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

COMBINING = frozenset(("$ref", "allOf", "anyOf", "oneOf"))
BEYOND_THE_LIST = frozenset(("additionalProperties", "patternProperties", "minProperties", "enum", "const"))
NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
UNNAMED_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")


def closed(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in which an object that only lists its properties has no others. What fits it fits the original."""
    schema = copy.deepcopy(dict(schema))
    parts = list(_parts(schema))
    if not any(map(_needs_open_objects, parts)):
        for part in filter(_only_lists_properties, parts):
            part["additionalProperties"] = False
    return schema


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    """It has not been checked yet, so anything may stand anywhere."""
    if isinstance(schema, list):
        for each in schema:
            yield from _parts(each)
    elif isinstance(schema, dict):
        yield schema
        yield from _parts([schema[key] for key in UNNAMED_SCHEMAS if key in schema])
        yield from _parts([list(schema[key].values()) for key in NAMED_SCHEMAS if isinstance(schema.get(key), dict)])


def _only_lists_properties(part: dict[str, Any]) -> bool:
    listed, required = part.get("properties"), part.get("required", [])
    if not (isinstance(listed, dict) and isinstance(required, list) and BEYOND_THE_LIST.isdisjoint(part)):
        return False
    return all(isinstance(name, str) and name in listed for name in required)


def _needs_open_objects(part: dict[str, Any]) -> bool:
    """Whether one value is held to several schemas, each of which may list only some of its properties."""
    demands = len(COMBINING & part.keys()) + bool({"properties", "required", *BEYOND_THE_LIST} & part.keys())
    several = isinstance(part.get("allOf"), list) and len(part["allOf"]) > 1
    excludes = "not" in part or "if" in part or ("oneOf" in part and "discriminator" not in part)
    return demands > 1 or several or excludes
