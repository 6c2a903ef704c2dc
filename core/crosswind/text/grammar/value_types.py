"""Which types a tool's schema allows for an argument. The schema has not been validated, and may be of any size."""

from collections.abc import Iterator, Mapping
from itertools import count, islice
from typing import Any, NamedTuple

from crosswind.text.grammar.schemas import resolve

MAX_SCHEMAS = 256  # that are read for one argument
TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
ALL_TYPES = frozenset(TYPE_NAMES.values())


class ValueTypes(NamedTuple):
    names: frozenset[str]
    """An integer counts as a number."""
    may_be_quoted: bool
    """Whether a grammar may have forced a JSON string, where the model's format has a string without quotes."""

    @classmethod
    def of(cls, schema: Any, root: Mapping[str, Any]) -> "ValueTypes":
        parts = islice(_parts(schema, root), MAX_SCHEMAS)
        is_constrained = any("format" in part or "pattern" in part for part in parts)
        return cls(_names(schema, root, count()) or ALL_TYPES, is_constrained)


def property_schema(root: Mapping[str, Any], key: str) -> Any:
    """A schema that allows at least the values that the property may have."""
    parts = list(islice(_parts(root, root), MAX_SCHEMAS))
    listed = [each[key] for part in parts if isinstance(each := part.get("properties"), dict) and key in each]
    return {"anyOf": listed or [each for part in parts if (each := part.get("additionalProperties"))]}


def _parts(schema: Any, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The schemas that apply to the same value as this one. It does not end if they refer to one another."""
    parts = [schema]
    for part in parts:
        if isinstance(part, Mapping):
            yield part
            parts += _required_schemas(part, root) + _listed(part, "anyOf") + _listed(part, "oneOf")


def _names(schema: Any, root: Mapping[str, Any], counter: Iterator[int]) -> frozenset[str]:
    if not isinstance(schema, Mapping) or next(counter) > MAX_SCHEMAS:
        return ALL_TYPES
    names, given = ALL_TYPES, schema.get("type")
    listed = [given] if isinstance(given, str) else _listed(schema, "type")
    if declared := ALL_TYPES.intersection("number" if each == "integer" else str(each) for each in listed):
        names = declared
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        names &= {TYPE_NAMES[each] for each in set(map(type, values))} if isinstance(values, list) else ALL_TYPES
    for part in _required_schemas(schema, root):
        names &= _names(part, root, counter)
    for keyword in ("anyOf", "oneOf"):
        if options := _listed(schema, keyword):
            names &= frozenset().union(*[_names(option, root, counter) for option in options])
    return names


def _required_schemas(schema: Mapping[str, Any], root: Mapping[str, Any]) -> list[Any]:
    return _listed(schema, "allOf") + ([resolve(root, schema["$ref"])] if "$ref" in schema else [])


def _listed(schema: Mapping[str, Any], keyword: str) -> list[Any]:
    given = schema.get(keyword)
    return given[:MAX_SCHEMAS] if isinstance(given, list) else []
