"""Tools with `strict`, where the model itself decides whether to call them."""

from collections.abc import Collection, Mapping

from crosswind.text.grammar.source import json_rule, literal
from crosswind.text.tools.forced import Schema, arguments_schema
from crosswind.text.tools.json_calls import ARGUMENT_KEYS


def strict_grammar(parameters: Mapping[str, Schema | None], special_ids: Collection[int]) -> str:
    """Any text, but where it names one of these tools and comes to its arguments, they follow the tool's schema.

    It knows no envelope, so it serves every parser of calls in JSON, and leaves reasoning and other tools free.
    """
    parts = [f'opening_{index} " "? arguments_{index}' for index in range(len(parameters))]
    if special_ids:  # no text matches them
        parts.append(f"TEXT <[{','.join(map(str, sorted(special_ids)))}]>")
    rules = [f"start: ({' | '.join(parts)})* TEXT", "TEXT: /(?s:.*)/", r"GAP: /\s*/"]
    key = " | ".join(literal(f'"{key}"') for key in ARGUMENT_KEYS)
    for index, (name, schema) in enumerate(parameters.items()):
        words = [literal('"name"'), '":"', literal(literal(name)), '","', f"({key})", '":"']
        rules.append(f"opening_{index}[lazy]: TEXT {' GAP '.join(words)}")
        rules.append(f"arguments_{index}: {json_rule(arguments_schema(schema))}")
    return "\n".join(rules)
