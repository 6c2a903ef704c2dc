"""Translates arguments such as `<parameter=city>Oslo</parameter>` to JSON, while they are being written."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from crosswind.backend.tool_parser import Arguments, Piece
from crosswind.text.grammar.argument_syntax import WORDS, Tagged
from crosswind.text.grammar.value_types import ValueTypes, property_schema
from crosswind.text.tools.incremental import IncrementalParser, Parsing
from crosswind.text.tools.keyword_arguments import LiteralReader, MalformedValue, escaped

STRING = ValueTypes(frozenset({"string"}), may_be_quoted=False)
JSON = ValueTypes(frozenset(), may_be_quoted=True)
TYPE_BY_FIRST_CHARACTER = {'"': "string", "[": "array", "{": "object", "t": "boolean", "f": "boolean", "n": "null"}


class TaggedArgumentsReader:
    """`ends` are the tags that may follow the last argument. A call that is cut off leaves its JSON unfinished."""

    def __init__(
        self, text: IncrementalParser[Piece], syntax: Tagged, schema: Mapping[str, Any], ends: Sequence[str]
    ) -> None:
        self._text = text
        self._syntax = syntax
        self._schema = schema
        self._ends = ends

    def read(self) -> Parsing[None]:
        text, syntax, separator = self._text, self._syntax, ""
        self._emit("{")
        while (yield from text.accept_tag(syntax.before_key)):
            key = yield from text.read_while(lambda key: key[-1] != syntax.after_key[0])
            after_key = yield from text.accept_any(filter(None, (syntax.after_key, syntax.after_key_of_json)))
            if after_key is None:
                break
            self._emit(f'{separator}"{escaped(key.strip())}": ')
            if syntax.padding and (yield from text.peek()) == syntax.padding:
                text.position += 1
            text.consume()
            if not (yield from self._value(self._types(key.strip(), after_key))):
                return
            separator = ", "
        text.position = 0
        if (yield from text.is_next(*self._ends)):
            self._emit("}")
        else:
            yield from text.emit_until(Arguments, *self._ends)

    def _types(self, key: str, after_key: str) -> ValueTypes:
        if self._syntax.after_key_of_json:
            return STRING if after_key == self._syntax.after_key else JSON
        return ValueTypes.of(property_schema(self._schema, key), self._schema)

    def _value(self, types: ValueTypes) -> Parsing[bool]:
        """Returns whether the value came to an end."""
        if "string" not in types.names and (yield from self._text.is_next("[", "{")):
            with suppress(MalformedValue):
                yield from LiteralReader(self._text).value()
            self._text.position = 0
            return (yield from self._pass_to_end(self._emit))

        # The text is held back for as long as it may be something other than a string.
        is_text = "string" in types.names and types.names <= {"string", "null", "boolean"} and not types.may_be_quoted
        longest_held = math.inf if not is_text else 0 if types == STRING else max(map(len, WORDS))
        held: list[str] = []
        length = 0

        def add(piece: str) -> None:
            nonlocal length
            was_streaming, length = length > longest_held, length + len(piece)
            held.append(piece)
            if length > longest_held:
                self._emit(("" if was_streaming else '"') + escaped("".join(held)))
                held.clear()

        has_ended = yield from self._pass_to_end(add)
        if has_ended:
            self._emit('"' if length > longest_held else _to_json("".join(held), types))
        elif held:
            self._emit('"' * ("string" in types.names) + escaped("".join(held)))
        return has_ended

    def _pass_to_end(self, add: Callable[[str], None]) -> Parsing[bool]:
        """A closing tag that is followed by neither an argument nor the call's end is part of the value."""
        text, syntax = self._text, self._syntax
        closings = (syntax.padding + syntax.after_value, syntax.after_value)
        while (tag := (yield from text.pass_until(add, *closings, *syntax.other_ends))) in closings:
            text.position = len(tag)
            has_ended = yield from text.is_next(syntax.before_key, *self._ends, allow_truncated=True)
            text.consume()
            if has_ended:
                break
            add(tag)
        return bool(tag)

    def _emit(self, json_text: str) -> None:
        self._text.events.append(Arguments(json_text))


def _to_json(text: str, types: ValueTypes) -> str:
    """A text that is no value of another allowed type is a string, even where the schema allows none."""
    written = text.strip()
    written = json.dumps(WORDS[written]) if written in WORDS else written
    with suppress(ValueError, RecursionError):
        json.loads(written, parse_int=str, parse_constant=int)  # `int` refuses NaN and Infinity
        name = TYPE_BY_FIRST_CHARACTER.get(written[0], "number")
        if "string" not in types.names or (types.may_be_quoted if name == "string" else name in types.names):
            return written
    return f'"{escaped(text)}"'
