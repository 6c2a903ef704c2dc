"""Writes a tool's schema as a Lark grammar for arguments that are not in JSON."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from crosswind.text.grammar.argument_syntax import KEY, NUMBER, WORDS, ArgumentSyntax, Keywords, Tagged
from crosswind.text.grammar.expressions import UnsupportedSyntax
from crosswind.text.grammar.json_scalars import constant_terminal, single_quoted_terminal, text_terminal
from crosswind.text.grammar.json_schema import LEFT_TO_LLGUIDANCE, SchemaWriter, allowed_types, keywords_of_type
from crosswind.text.grammar.lark_syntax import ANY_TEXT, GAP_RULE, literal, regex, spaced_marker, split_leading_text
from crosswind.text.grammar.schemas import Schema
from crosswind.text.grammar.value_types import ValueTypes

# A layout that ignores white space between terminals would also ignore it at the start of a string without quotes.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
READ_AS = {
    "boolean": r"\s*([tT]rue|[fF]alse)\s*",
    "number": rf"\s*{NUMBER}\s*",
    "array": r"\s*\[(?s:.*)",
    "object": r"\s*\{(?s:.*)",
}
"""The texts that the parser takes for a value of each type, where the schema allows both that type and a string."""
QUOTED = r'\s*"(?s:.*)'


def arguments_to_lark(
    schema: Schema, syntax: ArgumentSyntax, special_tokens: Mapping[str, int], compiles: Callable[[Schema], bool]
) -> str:
    """As `schema_to_lark`."""
    writer: _ArgumentsWriter
    if isinstance(syntax, Tagged):
        writer = _TaggedWriter(schema, compiles, special_tokens, syntax)
    else:
        writer = _KeywordsWriter(schema, compiles, special_tokens, syntax)
    return "\n".join([f"start: {' | '.join(writer.arguments(schema))}", GAP_RULE, *writer.lines])


class _ArgumentsWriter(SchemaWriter):
    separator = "COMMA"

    def __init__(self, root: Schema, compiles: Callable[[Schema], bool], special_tokens: Mapping[str, int]) -> None:
        super().__init__(root, LAYOUT, compiles)
        self._special_tokens = special_tokens

    def arguments(self, schema: Any) -> Iterator[str]:
        for option in self._options(schema):
            if option.keys() & {"enum", "const", *LEFT_TO_LLGUIDANCE}:
                raise UnsupportedSyntax
            yield self._members(option, self._bare_key, self._argument, self.separator) or '""'

    def _argument(self, key: str, schema: Any) -> str:
        raise NotImplementedError

    def _options(self, schema: Any) -> Iterator[Schema]:
        """Schemas without `anyOf` that together allow the same values."""
        schema = self._flatten(schema)
        options = self._union(schema)
        if options is None:
            yield schema
        for option in options or ():
            yield from self._options(option)

    def _bare_key(self, name: str | None, listed: Collection[str]) -> str:
        if name is None:
            return self._terminal(regex(KEY) + (f" & ~({' | '.join(map(literal, listed))})" if listed else ""))
        if not re.fullmatch(KEY, name):
            raise UnsupportedSyntax
        return literal(name)

    def _constant(self, value: Any) -> str:
        words = [word for word, meaning in WORDS.items() if meaning is value]
        return " | ".join(map(literal, words)) or constant_terminal(value)

    def _followed_by(self, terminal: str, tag: str) -> str:
        text, rest = split_leading_text(tag, self._special_tokens)
        return f"{self._terminal(f'({terminal}) {text}')} {rest}"


class _KeywordsWriter(_ArgumentsWriter):
    def __init__(
        self, root: Schema, compiles: Callable[[Schema], bool], special_tokens: Mapping[str, int], syntax: Keywords
    ) -> None:
        super().__init__(root, compiles, special_tokens)
        self._syntax = syntax

    def _argument(self, key: str, schema: Any) -> str:
        return f"{key} {literal(self._syntax.after_key)} {self.value(schema)}"

    def _key(self, name: str | None, listed: Collection[str]) -> str:
        return (self._bare_key if self._syntax.quote else super()._key)(name, listed)

    def _constant(self, value: Any) -> str:
        is_string = isinstance(value, str) and value.isprintable()
        return super()._constant(value) + (f" | {literal(repr(value))}" if is_string else "")

    def _constants(self, values: list[Any]) -> str:
        if not (self._syntax.quote and (strings := [value for value in values if isinstance(value, str)])):
            return super()._constants(values)
        others = [value for value in values if not isinstance(value, str)]
        quoted = self._quoted(" | ".join(map(literal, strings)), self._syntax.quote)
        return f"{quoted} | {super()._constants(others)}" if others else quoted

    def _string(self, schema: Schema) -> str:
        if self._syntax.quote:
            return self._quoted(text_terminal(schema), self._syntax.quote)
        return f"{super()._string(schema)} | {self._terminal(single_quoted_terminal(schema))}"

    def _quoted(self, terminal: str, quote: str) -> str:
        return f"{spaced_marker(quote, self._special_tokens)} {self._followed_by(_without(terminal, [quote]), quote)}"


class _TaggedWriter(_ArgumentsWriter):
    """A scalar and the tag after it are one terminal, because the lexer cannot tell it from a string any sooner."""

    separator = "GAP?"

    def __init__(
        self, root: Schema, compiles: Callable[[Schema], bool], special_tokens: Mapping[str, int], syntax: Tagged
    ) -> None:
        super().__init__(root, compiles, special_tokens)
        self._syntax = syntax

    def _argument(self, key: str, schema: Any) -> str:
        options = list(self._options(schema))
        if {} in options and not self._syntax.after_key_of_json:
            values = [self._text(ANY_TEXT)]
        else:
            types = ValueTypes.of(schema, self._root)
            values = [each for option in options for each in self._values(option, types)]
        before_key = spaced_marker(self._syntax.before_key, self._special_tokens)
        return f"{before_key} {key} {self._rule(' | '.join(values))}"

    def _values(self, schema: Schema, in_all_options: ValueTypes) -> Iterator[str]:
        if (constants := self._listed_values(schema)) is not None:
            strings = [value for value in constants if isinstance(value, str)]
            if any(re.fullmatch(each, text) for each in self._misread(in_all_options) for text in strings):
                raise UnsupportedSyntax
            if strings:
                yield self._text(" | ".join(map(literal, strings)))
            if others := [value for value in constants if not isinstance(value, str)]:
                yield self._json(self._constants(others), is_terminal=True)
            return
        for name in sorted(allowed_types(schema)):
            own = keywords_of_type(schema, name)
            if name == "string":
                yield from self._strings(own, in_all_options)
            elif name in ("array", "object") or own.keys() & LEFT_TO_LLGUIDANCE:
                yield self._json(self.value({"type": name, **own}), is_terminal=False)
            else:
                yield self._json(self._typed(name, own), is_terminal=True)

    def _strings(self, schema: Schema, in_all_options: ValueTypes) -> Iterator[str]:
        """Only llguidance can match a `format` and some patterns, and only in a JSON string."""
        if "format" not in schema:
            with suppress(UnsupportedSyntax):
                misread = [f"~{regex(each)}" for each in self._misread(in_all_options)]
                yield self._text(" & ".join([text_terminal(schema), *misread]))
        if schema.keys() & {"format", "pattern"}:
            yield self._json(self.value({"type": "string", **schema}), is_terminal=False)

    def _misread(self, allowed: ValueTypes) -> list[str]:
        """Regular expressions for the texts that the parser would not read as the same string."""
        if self._syntax.after_key_of_json:
            return []
        return [each for name, each in READ_AS.items() if name in allowed.names] + [QUOTED] * allowed.may_be_quoted

    def _text(self, terminal: str) -> str:
        syntax = self._syntax
        text = _without(terminal, [syntax.after_value, *syntax.other_ends])
        return f"{self._after_key(syntax.after_key)} {self._followed_by(text, syntax.padding + syntax.after_value)}"

    def _json(self, value: str, is_terminal: bool) -> str:
        syntax, end = self._syntax, self._syntax.padding + self._syntax.after_value
        text, rest = split_leading_text(end, self._special_tokens)
        value = self._followed_by(value, end) if is_terminal else f"{value} {text} {rest}"
        return f"{self._after_key(syntax.after_key_of_json or syntax.after_key)} {value}"

    def _after_key(self, tag: str) -> str:
        padding = self._syntax.padding
        return f"{spaced_marker(tag, self._special_tokens)} {padding and literal(padding)}"


def _without(terminal: str, tags: Iterable[str]) -> str:
    return f"({terminal}) & ~({ANY_TEXT} ({' | '.join(map(literal, tags))}) {ANY_TEXT})"
