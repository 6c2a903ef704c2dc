"""Changes to a JSON schema before it is compiled. It has not been validated yet, so any value may have any type."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

TOOL_KEYWORD = "x-tool"
"""Marks a tool's parameters with its `name`, whether it is `strict`, and the `syntax` in which they are written."""

COMBINING_KEYWORDS = frozenset(("$ref", "allOf", "anyOf", "oneOf"))
OPEN_KEYWORDS = frozenset(("additionalProperties", "patternProperties", "minProperties", "enum", "const"))
MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
SUBSCHEMA_KEYWORDS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")


def close_objects(schema: Mapping[str, Any]) -> Schema:
    """A copy with `additionalProperties: false` on each object that only lists its properties.

    JSON Schema allows other properties by default, but a model would keep inventing them.
    """
    schema = copy.deepcopy(dict(schema))
    parts = list(subschemas(schema))
    if not any(map(_needs_open_objects, parts)):
        for part in filter(_only_lists_properties, parts):
            part["additionalProperties"] = False
    return schema


def subschemas(schema: Any) -> Iterator[Schema]:
    """The schema and all schemas inside it."""
    if isinstance(schema, list):
        for each in schema:
            yield from subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        yield from subschemas([schema[key] for key in SUBSCHEMA_KEYWORDS if key in schema])
        yield from subschemas([[*schema[key].values()] for key in MAP_KEYWORDS if isinstance(schema.get(key), dict)])


def resolve(root: Mapping[str, Any], reference: Any) -> Any:
    """The target of a JSON pointer into `root`, or None for any other reference."""
    base, _, pointer = str(reference).partition("#")
    if base not in ("", str(root.get("$id", root.get("id"))).removesuffix("#")) or pointer[:1] not in ("", "/"):
        return None
    target: Any = root
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def relax(schema: Schema, compiles: Callable[[Schema], bool]) -> list[str]:
    """Remove what llguidance cannot enforce, and return those keywords. Every value that matched before still does."""
    removed = []
    draft = {"$schema": schema["$schema"]} if "$schema" in schema else {}
    for part in subschemas(schema):
        if "oneOf" in part:
            removed += [] if compiles(part) else ["oneOf"]
            part.setdefault("anyOf", part.pop("oneOf"))
        # Each part is tested without its subschemas. The meaning of the other keywords depends on the type.
        keywords = sorted(part.keys() - {"$ref"}, key=lambda keyword: (keyword != "type", keyword))
        stubs = {keyword: _without_subschemas(keyword, part[keyword]) for keyword in keywords}
        if compiles(draft | stubs):
            continue
        kept = dict(draft)
        for keyword, stub in stubs.items():
            if compiles(kept | {keyword: stub}):
                kept[keyword] = stub
            else:
                removed.append(keyword)
                del part[keyword]
                if keyword in ("properties", "patternProperties"):
                    part["additionalProperties"] = True
    if not compiles(schema):
        for part in subschemas(schema):
            if part is not schema and "$ref" in part and resolve(schema, part["$ref"]) is None:
                removed.append("$ref")
                del part["$ref"]
    return list(dict.fromkeys(removed))


def _without_subschemas(keyword: str, value: Any) -> Any:
    if keyword in MAP_KEYWORDS and isinstance(value, dict):
        return {name: True if isinstance(each, dict) else each for name, each in value.items()}
    if keyword in SUBSCHEMA_KEYWORDS and isinstance(value, list):
        return [True if isinstance(each, dict) else each for each in value]
    return True if keyword in SUBSCHEMA_KEYWORDS and isinstance(value, dict) else value


def _only_lists_properties(part: Schema) -> bool:
    listed, required = part.get("properties"), part.get("required", [])
    if not (isinstance(listed, dict) and isinstance(required, list) and OPEN_KEYWORDS.isdisjoint(part)):
        return False
    return all(isinstance(name, str) and name in listed for name in required)


def _needs_open_objects(part: Schema) -> bool:
    """Whether one value must match several schemas, each of which may list only some of its properties."""
    constraints = len(COMBINING_KEYWORDS & part.keys()) + bool({"properties", "required", *OPEN_KEYWORDS} & part.keys())
    several = isinstance(part.get("allOf"), list) and len(part["allOf"]) > 1
    excludes = "not" in part or "if" in part or ("oneOf" in part and "discriminator" not in part)
    return constraints > 1 or several or excludes
