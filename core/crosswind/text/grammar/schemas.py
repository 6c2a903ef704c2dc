"""JSON Schema allows properties that a schema does not list. A model would keep inventing them, so they are banned."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

COMBINING_KEYWORDS = frozenset(("$ref", "allOf", "anyOf", "oneOf"))
OPEN_KEYWORDS = frozenset(("additionalProperties", "patternProperties", "minProperties", "enum", "const"))
MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
SUBSCHEMA_KEYWORDS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")


def close_objects(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with `additionalProperties: false` on each object that only lists its properties."""
    schema = copy.deepcopy(dict(schema))
    parts = list(_subschemas(schema))
    if not any(map(_needs_open_objects, parts)):
        for part in filter(_only_lists_properties, parts):
            part["additionalProperties"] = False
    return schema


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema and all schemas inside it. It has not been validated yet, so any value may have any type."""
    if isinstance(schema, list):
        for each in schema:
            yield from _subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        yield from _subschemas([schema[key] for key in SUBSCHEMA_KEYWORDS if key in schema])
        yield from _subschemas([[*schema[key].values()] for key in MAP_KEYWORDS if isinstance(schema.get(key), dict)])


def _only_lists_properties(part: dict[str, Any]) -> bool:
    listed, required = part.get("properties"), part.get("required", [])
    if not (isinstance(listed, dict) and isinstance(required, list) and OPEN_KEYWORDS.isdisjoint(part)):
        return False
    return all(isinstance(name, str) and name in listed for name in required)


def _needs_open_objects(part: dict[str, Any]) -> bool:
    """Whether one value must match several schemas, each of which may list only some of its properties."""
    constraints = len(COMBINING_KEYWORDS & part.keys()) + bool({"properties", "required", *OPEN_KEYWORDS} & part.keys())
    several = isinstance(part.get("allOf"), list) and len(part["allOf"]) > 1
    excludes = "not" in part or "if" in part or ("oneOf" in part and "discriminator" not in part)
    return constraints > 1 or several or excludes
