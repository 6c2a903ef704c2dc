"""Writes every kind of structured output as a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from llguidance import LLTokenizer
from llguidance.gbnf_to_lark import is_lark_syntax

from crosswind.checks import text
from crosswind.structured_outputs import StructuredOutputsParams
from crosswind.text.grammar.argument_syntax import ArgumentSyntax
from crosswind.text.grammar.arguments import arguments_to_lark
from crosswind.text.grammar.context_free import gbnf_to_lark, rewrite_lark
from crosswind.text.grammar.expressions import UnsupportedSyntax
from crosswind.text.grammar.json_schema import UNICODE_ESCAPES, schema_to_lark
from crosswind.text.grammar.lark_syntax import (
    ANY_TEXT,
    LARK_COMMENT,
    LARK_REGEX,
    LAYOUT_OPTIONS,
    ONE_LINE,
    STRING,
    json_layout,
    json_rule,
    literal,
    marker,
    regex,
    split_leading_text,
)
from crosswind.text.grammar.schemas import TOOL_KEYWORD, Schema, close_objects, relax, resolve
from crosswind.text.grammar.token_table import new_matcher

# With forcing, llguidance calls the tokenizer, which would take the GIL on the threads that fill masks. It would also
# allow only a single token, which `bad_words` or `allowed_token_ids` might forbid.
OPTIONS = '%llguidance {"no_forcing": true}'
JSON_DIRECTIVE = re.compile(rf"{STRING}|{LARK_COMMENT}|{LARK_REGEX}|<[^<>\s]+>|(%json\s*)(?=\{{)")
MAX_TRANSLATED_CHARACTERS = 200_000  # a larger schema or Lark grammar would take too long to translate


class SchemaError(ValueError):
    def __init__(self, reason: str, tool: str | None = None) -> None:
        super().__init__(reason)
        self.tool = tool


class GrammarWriter:
    """It compiles parts of a grammar to test them, so it runs only in the checker's child process."""

    def __init__(self, tokenizer: LLTokenizer, special_tokens: Mapping[str, int]) -> None:
        self._tokenizer = tokenizer
        self._special_tokens = special_tokens

    def write(self, params: StructuredOutputsParams, is_reasoning: bool) -> str:
        """`is_reasoning` says that the prompt has opened the reasoning. Raises `ValueError` for an invalid grammar."""
        start = self._after_reasoning(*params.reasoning, is_reasoning) if params.reasoning else "start: @answer"
        answer, schemas = _extract_schemas(text("it", self._answer(params)))  # refuses half of a surrogate pair
        named = {"answer": answer} | {name: self._json(schema) for name, schema in schemas.items()}
        grammars = [{"name": name, "lark_grammar": grammar} for name, grammar in named.items()]
        return json.dumps({"grammars": [{"lark_grammar": f"{OPTIONS}\n{start}"}, *grammars]}, ensure_ascii=False)

    def _answer(self, params: StructuredOutputsParams) -> str:
        if params.regex is not None:
            return f"start: {regex(params.regex, ascii_classes='d')}"
        if params.choice is not None:  # as one terminal, because the parser limits the number of alternatives
            return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, params.choice))
        if params.grammar is not None:
            return self._context_free(params.grammar)
        layout = ONE_LINE if params.disable_any_whitespace else json_layout(params.whitespace_pattern)
        return "start: " + json_rule({"type": "object"} if params.json_object else _schema(params.json), layout)

    def _context_free(self, grammar: str) -> str:
        if "::=" in grammar and not is_lark_syntax(grammar):
            try:
                return gbnf_to_lark(grammar)
            except UnsupportedSyntax as error:
                raise ValueError(f"it is not valid GBNF: {error}") from None
        if len(grammar) <= MAX_TRANSLATED_CHARACTERS:
            with suppress(UnsupportedSyntax):
                rewritten = rewrite_lark(grammar)
                if not (self._error(grammar) or self._error(rewritten)):  # llguidance is the judge of what is valid
                    return rewritten
        return grammar

    def _json(self, schema: Schema) -> str:
        options, tool = schema.pop("x-guidance", {}), schema.pop(TOOL_KEYWORD, None)
        if not isinstance(options, dict):
            raise ValueError("x-guidance must be a JSON object")

        def untranslated(part: Schema) -> str:
            return "start: " + json_rule(part, UNICODE_ESCAPES | options)

        def compiles(part: Schema) -> bool:
            return not self._error(untranslated(part))

        if reason := self._error(untranslated(schema)):
            if not compiles({}):  # the white space is at fault
                raise ValueError(reason)
            if not isinstance(tool, dict):
                raise SchemaError(reason)
            keywords = relax(schema, compiles)
            if tool.get("strict"):
                what = ", ".join(keywords) or "its schema"
                raise SchemaError(f"it is strict, but {what} cannot be enforced: {reason}", tool.get("name"))
            if not compiles(schema):
                if str(root := schema.get("$ref")).startswith("#/") and resolve(schema, root) is None:
                    raise SchemaError(reason, tool.get("name"))  # the schema is missing, so nothing is left to relax
                schema = {"type": "object"}

        translations = [partial(schema_to_lark, schema, options)] if options.keys() <= LAYOUT_OPTIONS else []
        if isinstance(tool, dict) and tool.get("syntax"):  # if this fails, JSON is left, which every parser also reads
            syntax = msgspec.convert(tool["syntax"], ArgumentSyntax)
            translations.insert(0, partial(arguments_to_lark, schema, syntax, self._special_tokens))
        for translate in translations if len(json.dumps(schema)) <= MAX_TRANSLATED_CHARACTERS else ():
            with suppress(UnsupportedSyntax, RecursionError):
                if not self._error(translated := translate(compiles)):  # it may exceed a limit
                    return translated
        return untranslated(schema)

    def _error(self, grammar: str) -> str | None:
        try:
            new_matcher(self._tokenizer, f"{OPTIONS}\n{grammar}")
        except ValueError as error:
            return str(error)
        return None

    def _after_reasoning(self, opening: str, closing: str, is_reasoning: bool) -> str:
        opener = marker(opening, self._special_tokens)
        closing_text, closing_tokens = split_leading_text(closing, self._special_tokens)
        lazy = "" if closing_tokens else "[lazy]"
        rest = rf"reasoning {closing_tokens} /[ \n]{{1,4}}/?"
        start = f"{rest} @answer" if is_reasoning else f"({opener} {rest})? @answer"
        return f"start: {start}\nreasoning{lazy}: REASONING\nREASONING: {ANY_TEXT} {closing_text}"


def _schema(written: str) -> Mapping[str, Any]:
    try:
        schema = json.loads(written)
    except ValueError as error:
        raise ValueError(f"it is not JSON: {error}") from None
    if schema is not True and not isinstance(schema, dict):
        raise ValueError(f"it must be a JSON object, not {written:.80}")
    return {} if schema is True else close_objects(schema)


def _extract_schemas(grammar: str) -> tuple[str, dict[str, Schema]]:
    """Replaces each `%json {...}` with a reference to a grammar of its own."""
    parts = []
    schemas: dict[str, Schema] = {}
    copied = position = 0
    while match := JSON_DIRECTIVE.search(grammar, position):
        position = match.end()
        if match[1]:
            name = f"json-{len(schemas)}"
            schemas[name], position = json.JSONDecoder().raw_decode(grammar, position)
            parts.append(f"{grammar[copied : match.start()]}@{name} ")
            copied = position
    return "".join(parts) + grammar[copied:], schemas
