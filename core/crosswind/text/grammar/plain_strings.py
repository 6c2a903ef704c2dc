"""Decides from a schema whether `length_masks.py` may be used for it.

That module is right only inside a plain string: one that nothing but `minLength` and `maxLength` constrains. It takes
every place where a limited number of `PROBE` characters may come next for the inside of one.
"""

import json
from typing import Any

from crosswind.structured_outputs import StructuredOutputsParams
from crosswind.text.grammar.expressions import UnsupportedSyntax
from crosswind.text.grammar.json_scalars import may_contain
from crosswind.text.grammar.schemas import TOOL_KEYWORD, Schema

PROBE = "\x7f"
"""The control character DEL. JSON allows it in a string without an escape, but no `format` and few patterns do."""
SCALAR_TYPES_BUT_STRING = ("null", "boolean", "integer", "number")


def can_derive_masks(params: StructuredOutputsParams) -> bool:
    """Whether there is a `maxLength`, and only a plain string can limit how many times `PROBE` may come next.

    When in doubt the answer is False, which costs only time.
    """
    if params.json is None or params.whitespace_pattern is not None:
        return False
    parts: list[Schema] = []  # every object, since a `$ref` may point to any

    def collect(part: Schema) -> Schema:
        parts.append(part)
        return part

    unescaped = json.dumps(json.loads(params.json, object_hook=collect), ensure_ascii=False)
    markers = "".join(params.reasoning or ())
    if PROBE in unescaped + markers or '"' in markers:
        return False
    return any("maxLength" in part for part in parts) and not any(map(_may_look_like_plain_string, parts))


def _may_look_like_plain_string(part: Schema) -> bool:
    """Whether this part may allow `PROBE` at a place where more than one length limit decides what comes next."""
    if part.keys() & {"patternProperties", "x-guidance", TOOL_KEYWORD}:  # other patterns, or another syntax
        return True
    for alternatives in (part.get("anyOf"), part.get("oneOf")):  # one string may match two, each with its own limit
        if isinstance(alternatives, list) and sum(map(_may_hold_string, alternatives)) > 1:
            return True
    try:
        return isinstance(pattern := part.get("pattern"), str) and may_contain(pattern, PROBE)
    except (UnsupportedSyntax, RecursionError):
        return True


def _may_hold_string(schema: Any) -> bool:
    return not isinstance(schema, dict) or "$ref" in schema or schema.get("type") not in SCALAR_TYPES_BUT_STRING
