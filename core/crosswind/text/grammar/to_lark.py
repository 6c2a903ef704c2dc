"""Writes every kind of structured output as a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from crosswind.checks import text
from crosswind.structured_outputs import StructuredOutputsParams
from crosswind.text.grammar.schemas import close_objects

WHITESPACE = r" |\n[ \t]{0,8}"
"""The white space between two JSON tokens. It is bounded, or a model could write white space until `max_tokens`."""
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# With forcing, llguidance calls the tokenizer, which would take the GIL on the threads that fill masks. It would also
# allow only a single token, which `bad_words` or `allowed_token_ids` might forbid.
OPTIONS = '%llguidance {"no_forcing": true}'


def to_lark(params: StructuredOutputsParams, is_reasoning: bool, special_tokens: Mapping[str, int]) -> str:
    """`is_reasoning` says that the prompt has opened the reasoning. Raises `ValueError` for an invalid grammar."""
    start = "start: @answer"
    if params.reasoning:
        start = _after_reasoning(*params.reasoning, is_reasoning, special_tokens)
    grammars = [{"lark_grammar": f"{OPTIONS}\n{start}"}, {"name": "answer", "lark_grammar": _answer_grammar(params)}]
    return text("it", json.dumps({"grammars": grammars}, ensure_ascii=False))  # refuses half a surrogate pair


def json_rule(schema: Mapping[str, Any], layout: Mapping[str, Any] | None = None) -> str:
    """The body of a rule that matches this schema. Options in the schema's own `x-guidance` take precedence."""
    own = schema.get("x-guidance")
    options = {**(layout or {"whitespace_pattern": WHITESPACE}), **(own if isinstance(own, Mapping) else {})}
    return "%json " + json.dumps({**schema, "x-guidance": options}, ensure_ascii=False)


def literal(string: str) -> str:
    return json.dumps(string, ensure_ascii=False).replace("\x7f", r"\u007f")


def _answer_grammar(params: StructuredOutputsParams) -> str:
    if params.regex is not None:
        return f"start: /{regex_to_lark(params.regex, 'd') or '()'}/"
    if params.choice is not None:  # as one terminal, because the parser limits the number of alternatives
        return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, params.choice))
    if params.grammar is not None:
        return _lark(params.grammar)
    layout: Mapping[str, Any] | None = None
    if params.disable_any_whitespace:
        layout = ONE_LINE
    elif params.whitespace_pattern is not None:
        layout = {"whitespace_pattern": params.whitespace_pattern}
    return "start: " + json_rule({"type": "object"} if params.json_object else _schema(params.json), layout)


def _schema(written: str) -> Mapping[str, Any]:
    try:
        schema = json.loads(written)
    except ValueError as error:
        raise ValueError(f"it is not JSON: {error}") from None
    if schema is not True and not isinstance(schema, dict):
        raise ValueError(f"it must be a JSON object, not {written:.80}")
    return {} if schema is True else close_objects(schema)


def _lark(grammar: str) -> str:
    if is_lark_syntax(grammar) or "::=" not in grammar:
        return grammar
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # it raises the base class
        raise ValueError(f"it is not valid GBNF: {error}") from None


def _after_reasoning(opening: str, closing: str, is_reasoning: bool, special_tokens: Mapping[str, int]) -> str:
    opener, closer = (f"<[{special_tokens[m]}]>" if m in special_tokens else literal(m) for m in (opening, closing))
    lazy = "" if closing in special_tokens else "[lazy]"
    rest = r"reasoning /[ \n]{1,4}/?"
    start = f"{rest} @answer" if is_reasoning else f"({opener} {rest})? @answer"
    return f"start: {start}\nreasoning{lazy}: ANYTHING {closer}\nANYTHING: /(?s:.*)/"
