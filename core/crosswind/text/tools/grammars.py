"""Schemas and grammars that constrain tool calls."""

from collections.abc import Collection, Mapping
from typing import Any

from crosswind.text.grammar.schemas import close_objects
from crosswind.text.grammar.to_lark import json_rule, literal
from crosswind.text.tools.json_calls import ARGUMENT_KEYS

Schema = dict[str, Any]


def arguments_schema(parameters: Schema | None) -> Schema:
    return close_objects({"type": "object", **(parameters or {"properties": {}})})


def calls_schema(parameters: Mapping[str, Schema | None], parallel: bool) -> Schema:
    """A list of at least one call. An `$id` makes each tool's references point within its own schema."""
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"const": name},
                "arguments": arguments_schema(schema) | {"$id": f"tool-{index}.json"},
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for index, (name, schema) in enumerate(parameters.items())
    ]
    return {"type": "array", "items": {"anyOf": calls}, "minItems": 1} | ({} if parallel else {"maxItems": 1})


def strict_grammar(parameters: Mapping[str, Schema | None], special_ids: Collection[int]) -> str:
    """Any text, except that the arguments of a call of one of these tools must follow the tool's schema.

    It looks only for the name and the key of the arguments, so it works with any tags around a JSON call.
    """
    parts = [f'opening_{index} " "? arguments_{index}' for index in range(len(parameters))]
    if special_ids:  # TEXT does not match special tokens
        parts.append(f"TEXT <[{','.join(map(str, sorted(special_ids)))}]>")
    rules = [f"start: ({' | '.join(parts)})* TEXT", "TEXT: /(?s:.*)/", r"GAP: /\s*/"]
    key = " | ".join(literal(f'"{key}"') for key in ARGUMENT_KEYS)
    for index, (name, schema) in enumerate(parameters.items()):
        words = [literal('"name"'), '":"', literal(literal(name)), '","', f"({key})", '":"']
        rules.append(f"opening_{index}[lazy]: TEXT {' GAP '.join(words)}")
        rules.append(f"arguments_{index}: {json_rule(arguments_schema(schema))}")
    return "\n".join(rules)
