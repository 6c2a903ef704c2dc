"""Small pieces of llguidance's dialect of Lark, for the modules that read or write it."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from llguidance import regex_to_lark

STRING = r'"(?:\\.|[^"\\])*"'
LARK_REGEX = r"/(?:\\.|[^/\\])+/[imslux]*"
LARK_COMMENT = r"(?:#|//)[^\n]*"

ANY_TEXT = "/(?s:.*)/"
WHITESPACE = r" |\n[ \t]{0,8}"
"""The white space between two JSON tokens. It is bounded, or a model could write white space until `max_tokens`."""
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
LAYOUT_OPTIONS = frozenset(("whitespace_pattern", *ONE_LINE))
GAP_RULE = f"GAP: /{WHITESPACE}/"
WORD_RULE = "WORD: /[0-9A-Za-z]{1,16}/"

Layout = Mapping[str, Any]
"""The options of llguidance's `x-guidance` that set JSON's white space."""


def json_layout(whitespace_pattern: str | None) -> Layout:
    return {"whitespace_pattern": WHITESPACE if whitespace_pattern is None else whitespace_pattern}


def layout_rules(layout: Layout) -> list[str]:
    """Allows the layout's white space between all terminals of a grammar, and defines `COMMA` and `COLON`."""
    space = layout.get("whitespace_pattern")
    if space is None and layout.get("whitespace_flexible", True):
        space = r"[ \n\r\t]+"
    return [
        *(['%llguidance {"ignore_once": true}', f"%ignore {regex(space)}"] if space else []),
        f"COMMA: {regex(layout.get('item_separator', ','))}",
        f"COLON: {regex(layout.get('key_separator', ':'))}",
    ]


def json_rule(schema: Mapping[str, Any], layout: Layout) -> str:
    """The body of a rule that matches this schema. Options in the schema's own `x-guidance` take precedence."""
    own = schema.get("x-guidance")
    options = {**layout, **(own if isinstance(own, Mapping) else {})}
    return "%json " + json.dumps({**schema, "x-guidance": options}, ensure_ascii=False)


def literal(string: str) -> str:
    return json.dumps(string, ensure_ascii=False).replace("\x7f", r"\u007f")


def marker(tag: str, special_tokens: Mapping[str, int]) -> str:
    """A tag such as `<think>`. No text matches the special tokens in it."""
    parts = split_at_special_tokens(tag, special_tokens)
    return " ".join(f"<[{special_tokens[part]}]>" if part in special_tokens else literal(part) for part in parts)


def spaced_marker(tag: str, special_tokens: Mapping[str, int], gap: str = "GAP?") -> str:
    """A tag in which a newline stands for optional white space (`GAP_RULE`), and `*` for a word (`WORD_RULE`)."""
    wildcards = {"\n": gap, "*": "WORD"}
    return " ".join(wildcards.get(part) or marker(part, special_tokens) for part in re.findall(r"[*\n]|[^*\n]+", tag))


def split_at_special_tokens(tag: str, special_tokens: Collection[str]) -> list[str]:
    """The special tokens in a tag, and the texts between them."""
    inside = sorted((token for token in special_tokens if token and token in tag), key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, inside))})", tag) if inside else [tag]
    return list(filter(None, parts))


def split_leading_text(tag: str, special_tokens: Mapping[str, int]) -> tuple[str, str]:
    """The literal for a tag's text before its first special token, and the rule for the rest. Either may be empty.

    The lexer never goes back, so free text and the text that ends it must be one terminal. A special token cannot be
    part of a terminal.
    """
    first = split_at_special_tokens(tag, special_tokens)[0]
    if first in special_tokens:
        return "", marker(tag, special_tokens)
    return literal(first), marker(tag.removeprefix(first), special_tokens)


def regex(pattern: str, ascii_classes: str = "") -> str:
    return f"/{regex_to_lark(pattern, ascii_classes) or '()'}/"
