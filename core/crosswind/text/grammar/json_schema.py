r"""Writes a JSON schema as a Lark grammar.

llguidance's own `%json` forbids some valid texts, and a model that is halfway through one then writes a wrong value:
`\/` anywhere, `\u00f8` under a pattern, `1e-05` under a bound, and an optional property that comes late. So `%json`
only validates the schema, and matches the rare parts that this module does not translate.
"""

import functools
import itertools
import json
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from crosswind.text.grammar.expressions import UnsupportedSyntax, quantifier
from crosswind.text.grammar.json_scalars import (
    BOUNDS,
    constant_terminal,
    number_terminal,
    other_key_terminal,
    string_terminal,
)
from crosswind.text.grammar.lark_syntax import Layout, json_rule, layout_rules
from crosswind.text.grammar.schemas import Schema, resolve, subschemas

KEYWORDS_BY_TYPE = {
    "null": (),
    "boolean": (),
    "integer": (*BOUNDS, "multipleOf"),
    "number": (*BOUNDS, "multipleOf"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": ("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    "object": ("properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"),
}
KEYWORDS = frozenset(("type", "enum", "const", "anyOf", "oneOf")).union(*KEYWORDS_BY_TYPE.values())
"""With `$ref` and `allOf`, these are all the assertions that llguidance lets pass."""
LEFT_TO_LLGUIDANCE = frozenset(("format", "multipleOf", "patternProperties", "minProperties", "maxProperties"))
INTERDEPENDENT = (
    {"properties", "additionalProperties", "patternProperties"},
    {"items", "prefixItems", "additionalItems"},
)
UNICODE_ESCAPES = {"json_allow_general_unicode_escapes": True}
TYPE_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
# A rule's parameter has 64 bits. The low ones count the required properties, and each optional property has one.
COUNTER_BITS = 16
MAX_LATE_PROPERTIES = 64 - COUNTER_BITS
MAX_UNORDERED = 256  # the rule is right-recursive, and the parser limits how many levels may end at one place
# llguidance compiles a chain of rules by recursion, and some hundreds overflow its stack.
MAX_CHAIN = 32
MAX_DEPTH = 48


def schema_to_lark(schema: Schema, layout: Layout, compiles: Callable[[Schema], bool]) -> str:
    """llguidance must have accepted `schema`. `compiles` asks it about a part. May raise `UnsupportedSyntax`."""
    writer = SchemaWriter(schema, layout, compiles)
    return "\n".join([f"start: {writer.value(schema)}", *writer.lines])


class SchemaWriter:
    """Subclasses change how keys, strings and constants are spelt."""

    def __init__(self, root: Schema, layout: Layout, compiles: Callable[[Schema], bool]) -> None:
        self.lines = layout_rules(layout)
        self._root = root
        self._layout = layout
        self._compiles = compiles
        self._depth = 0
        self._numbers = itertools.count()
        self._rules: dict[str, str] = {}  # by the schema's text
        self._terminals: dict[str, str] = {}  # by the definition
        self._has_nested_ids = any(
            isinstance(part.get("$id", part.get("id")), str) for part in subschemas(root) if part is not root
        )

    def value(self, schema: Any) -> str:
        """The name of a rule for this schema."""
        key = json.dumps(schema)
        if key not in self._rules:
            name = self._rules[key] = self._new_name("value")  # before its definition, which may refer to it
            self._depth += 1
            try:
                if self._depth > MAX_DEPTH:
                    raise UnsupportedSyntax
                body = " | ".join(self._alternatives(self._flatten(schema)))
            except UnsupportedSyntax:
                with suppress(UnsupportedSyntax):
                    schema = self._flatten(schema)  # that may remove its only reference
                if schema is False or '"$ref"' in json.dumps(schema) or not self._compiles(schema):
                    del self._rules[key]
                    raise  # a schema around this one is left to llguidance instead
                body = json_rule(schema, {**self._layout, **UNICODE_ESCAPES})
            finally:
                self._depth -= 1
            self.lines.append(f"{name}: {body}")
        return self._rules[key]

    def _flatten(self, schema: Any) -> Schema:
        """Only the assertions, merged with those under `$ref` and `allOf`. Properties keep the order of the text."""
        if schema is True:
            return {}
        if not isinstance(schema, dict) or ("$ref" in schema and self._has_nested_ids):
            raise UnsupportedSyntax
        own = {keyword: value for keyword, value in schema.items() if keyword in KEYWORDS}
        parts = [] if "properties" in schema else [own]
        for keyword, value in schema.items():
            if keyword == "properties":
                parts.append(own)
            elif keyword == "allOf":
                parts += map(self._flatten, value)
            elif keyword == "$ref":
                parts.append(self._flatten(resolve(self._root, value)))
        return functools.reduce(_merge, parts)

    def _alternatives(self, schema: Schema) -> list[str]:
        if (options := self._union(schema)) is not None:
            return list(map(self.value, options))
        if (values := self._listed_values(schema)) is not None:
            return [self._constants(values)]
        types = allowed_types(schema)
        if not types or _keywords_for(schema, types) & LEFT_TO_LLGUIDANCE:
            raise UnsupportedSyntax
        if "number" in types:
            types.remove("integer")
        return [self._typed(name, schema) for name in sorted(types)]

    def _union(self, schema: Schema) -> list[Any] | None:
        for keyword in ("anyOf", "oneOf"):  # llguidance accepts only a oneOf whose alternatives cannot overlap
            if keyword in schema:
                rest = {other: value for other, value in schema.items() if other != keyword}
                return [{"allOf": [rest, option]} if rest else option for option in schema[keyword]]
        return None

    def _listed_values(self, schema: Schema) -> list[Any] | None:
        """Those of `enum` or `const`."""
        if not ("enum" in schema or "const" in schema):
            return None
        values, types = schema["enum"] if "enum" in schema else [schema["const"]], allowed_types(schema)
        are_scalars = set(map(type, values)) <= TYPE_NAMES.keys()
        if _keywords_for(schema, types) or {"enum", "const"} <= schema.keys() or not are_scalars:
            raise UnsupportedSyntax
        if "number" not in types:
            values = [int(value) if isinstance(value, float) and value.is_integer() else value for value in values]
        if not (values := [value for value in values if TYPE_NAMES[type(value)] in types]):
            raise UnsupportedSyntax
        return values

    def _constants(self, values: list[Any]) -> str:
        return self._terminal(" | ".join(map(self._constant, values)))

    def _constant(self, value: Any) -> str:
        return constant_terminal(value)

    def _typed(self, name: str, schema: Schema) -> str:
        own = keywords_of_type(schema, name)
        if name == "object":
            return f'"{{" {self._members(own, self._key, self._member, "COMMA")} "}}"'
        if name == "array":
            return self._array(own)
        if name in ("null", "boolean"):
            return self._constants([None] if name == "null" else [True, False])
        # Draft 4 writes an exclusive bound with a boolean. A schema that does not compile matches nothing.
        if own and (bool in map(type, own.values()) or not self._compiles({"type": name, **own})):
            raise UnsupportedSyntax
        return self._string(own) if name == "string" else self._terminal(number_terminal(own, name == "integer"))

    def _string(self, schema: Schema) -> str:
        return self._terminal(string_terminal(schema))

    def _key(self, name: str | None, listed: Collection[str]) -> str:
        """The key `name`, or with None any key that is not `listed`."""
        return self._terminal(other_key_terminal(listed) if name is None else constant_terminal(name))

    def _member(self, key: str, schema: Any) -> str:
        return f"{key} COLON {self.value(schema)}"

    def _array(self, schema: Schema) -> str:
        prefix, rest = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(rest, list):  # before draft 2020-12
            prefix, rest = rest, schema.get("additionalItems", True)
        minimum, maximum = schema.get("minItems", 0), schema.get("maxItems")
        if rest is False:
            maximum = len(prefix) if maximum is None else min(maximum, len(prefix))
        if (maximum is not None and minimum > maximum) or len(prefix) > MAX_CHAIN:
            raise UnsupportedSyntax
        prefix = (prefix or [rest])[:maximum]
        tail = ""
        if maximum != len(prefix):
            more = quantifier(max(minimum - len(prefix), 0), maximum and maximum - len(prefix))
            tail = f"(COMMA {self.value(rest)}){more}"
        for index in reversed(range(len(prefix))):
            tail = self._rule(f"{'COMMA' if index else ''} {self.value(prefix[index])} {tail}") + "?" * (
                index >= minimum
            )
        return f'"[" {tail} "]"'

    def _members(
        self,
        schema: Schema,
        key: Callable[[str | None, Collection[str]], str],
        member: Callable[[str, Any], str],
        comma: str,
    ) -> str:
        """A property comes after all the required ones that are listed before it. Unlisted properties come last.

        The order matters: schemas put a field such as `reasoning` first so that the model writes it first.
        """
        others, required = schema.get("additionalProperties", True), dict.fromkeys(schema.get("required", ()))
        listed = schema.get("properties", {})
        listed = listed | {name: others for name in required if name not in listed}
        members = [
            (member(key(name, listed), value), name in required)
            for name, value in listed.items()
            if value is not False or name in required
        ]
        unlisted = []
        if others is not False:
            other = member(key(None, listed), others)
            unlisted = [self._rule(f"{other} ({comma} {other})*")]
        may_come_late = not all(is_required for _, is_required in members[:-1])
        if may_come_late and len(members) - len(required) <= MAX_LATE_PROPERTIES and len(members) <= MAX_UNORDERED:
            body = self._unordered_members(members, unlisted, comma)
        else:
            body = self._ordered_members(members + [(each, False) for each in unlisted], comma)
        return body + ("?" if body and not required else "")

    def _ordered_members(self, members: list[tuple[str, bool]], comma: str) -> str:
        """A rule for one member or more, each given with whether it is required."""
        if len(members) > MAX_CHAIN:
            groups = [members[start : start + MAX_CHAIN] for start in range(0, len(members), MAX_CHAIN)]
            members = [(self._ordered_members(each, comma), any(dict(each).values())) for each in groups]
            return self._ordered_members(members, comma)
        later, later_are_optional = "", True  # built from the end
        for member, is_required in reversed(members):
            rest = later and (f"({comma} {later})?" if later_are_optional else f"{comma} {later}")
            later = f"{member} {rest}" + (f" | {later}" if later and not is_required else "")
            later = later if is_required else self._rule(later)
            later_are_optional &= not is_required
        return later and self._rule(later)

    def _unordered_members(self, members: list[tuple[str, bool]], unlisted: list[str], comma: str) -> str:
        """A rule for one member or more. Its parameter records which members have been written."""
        name, rest = self._new_name("members"), self._new_name("rest")
        counter, count, bit = f"[0:{COUNTER_BITS}]", 0, COUNTER_BITS
        options = []
        for member, is_required in members:
            if is_required:
                options.append(f"{member} {rest}::incr({counter}) %if eq({counter}, {count})")
                count += 1
            else:
                options.append(f"{member} {rest}::set_bit({bit}) %if and(ge({counter}, {count}), bit_clear({bit}))")
                bit += 1
        may_end = f"eq({counter}, {count})"
        may_go_on = "true" if unlisted else f"not(and({may_end}, is_ones([{COUNTER_BITS}:{bit}])))"
        options += [f"{member} %if {may_end}" for member in unlisted]
        self.lines.append(f"{name}::_ : {' | '.join(options)}")
        self.lines.append(f'{rest}::_ : {comma} {name}::_ %if {may_go_on} | "" %if {may_end}')
        return self._rule(f"{name}::0")

    def _terminal(self, definition: str) -> str:
        if definition not in self._terminals:
            self._terminals[definition] = self._new_name("TERMINAL")
            self.lines.append(f"{self._terminals[definition]}: {definition}")
        return self._terminals[definition]

    def _rule(self, body: str) -> str:
        name = self._new_name("rule")
        self.lines.append(f"{name}: {body}")
        return name

    def _new_name(self, prefix: str) -> str:
        return f"{prefix}_{next(self._numbers)}"


def allowed_types(schema: Mapping[str, Any]) -> set[str]:
    given = schema.get("type", KEYWORDS_BY_TYPE)
    types = {given} if isinstance(given, str) else set(given)
    return types | {"integer"} if "number" in types else types


def keywords_of_type(schema: Schema, name: str) -> Schema:
    """The part of the schema that applies to values of this type."""
    return {keyword: schema[keyword] for keyword in KEYWORDS_BY_TYPE[name] if keyword in schema}


def _keywords_for(schema: Schema, types: set[str]) -> set[str]:
    return schema.keys() & {keyword for name in types for keyword in KEYWORDS_BY_TYPE[name]}


def _merge(first: Schema, second: Schema) -> Schema:
    """A schema for the values that match both."""
    for group in INTERDEPENDENT:
        if group & first.keys() and group & second.keys() and group & {*first, *second} != {"properties"}:
            raise UnsupportedSyntax
    merged = first | second
    for keyword in first.keys() & second.keys():
        ours, theirs = first[keyword], second[keyword]
        if keyword == "type":
            merged["type"] = sorted(allowed_types(first) & allowed_types(second))
        elif keyword == "required":
            merged["required"] = list(dict.fromkeys(ours + theirs))
        elif keyword == "properties":
            both = {name: {"allOf": [ours[name], theirs[name]]} for name in ours.keys() & theirs.keys()}
            merged["properties"] = ours | theirs | both
        elif json.dumps(ours) != json.dumps(theirs):
            raise UnsupportedSyntax
    return merged
