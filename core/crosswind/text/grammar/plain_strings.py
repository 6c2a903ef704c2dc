"""Decides from a schema whether `length_masks.py` may be used for it."""

import json
from typing import Any

from crosswind.structured_outputs import StructuredOutputsParams
from crosswind.text.grammar.expressions import UnsupportedSyntax
from crosswind.text.grammar.json_scalars import may_contain
from crosswind.text.grammar.schemas import TOOL_KEYWORD, Schema

PROBE = "\x7f"
"""A plain string, which is one that only its length constrains, may contain this character. Little else does."""
UNQUOTED_TYPES = ("null", "boolean", "integer", "number")


def probe_finds_limits(params: StructuredOutputsParams) -> bool:
    """Whether there is a `maxLength`, and only a plain string can limit how many times `PROBE` may come next.

    That string must also be the only way to read the text so far. When in doubt, the answer is False.
    """
    if params.json is None or params.whitespace_pattern is not None:
        return False
    parts: list[Schema] = []  # every object, since a `$ref` may point to any

    def collect(part: Schema) -> Schema:
        parts.append(part)
        return part

    literals = json.dumps(json.loads(params.json, object_hook=collect), ensure_ascii=False)
    markers = "".join(params.reasoning or ())
    if PROBE in literals + markers or '"' in markers:
        return False
    return any("maxLength" in part for part in parts) and not any(map(_may_mislead, parts))


def _may_mislead(part: Schema) -> bool:
    if part.keys() & {"patternProperties", "x-guidance", TOOL_KEYWORD}:
        return True
    for options in (part.get("anyOf"), part.get("oneOf")):
        if isinstance(options, list) and sum(map(_may_hold_string, options)) > 1:
            return True
    try:
        return isinstance(pattern := part.get("pattern"), str) and may_contain(pattern, PROBE)
    except (UnsupportedSyntax, RecursionError):
        return True


def _may_hold_string(schema: Any) -> bool:
    return not isinstance(schema, dict) or "$ref" in schema or schema.get("type") not in UNQUOTED_TYPES
