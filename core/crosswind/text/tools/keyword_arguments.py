"""Translates arguments such as `city='Oslo', days=[1, 2]` to JSON, while they are being written."""

import json
import re
import sys
from collections.abc import Callable

from crosswind.backend.tool_parser import Arguments, Piece
from crosswind.text.grammar.argument_syntax import NUMBER, WORDS, Keywords
from crosswind.text.tools.incremental import IncrementalParser, Parsing

MAX_DEPTH = 64
BRACKETS = {"[": "]", "(": ")"}
ESCAPES = {"'": "'", "\n": ""} | {each: "\\" + each for each in '"\\/bfnrt'}
HEX_ESCAPES = {"x": 2, "u": 4, "U": 8}


class MalformedValue(Exception):
    """The text has ended inside a value, or does not follow the syntax."""


def read_keywords(text: IncrementalParser[Piece], syntax: Keywords, end: str, closing: str) -> Parsing[None]:
    """Read up to the tag `end`. What cannot be translated is passed on as it is, up to the tag `closing`."""
    try:
        yield from LiteralReader(text, syntax.quote).members(syntax.after_key, end)
    except MalformedValue:
        yield from text.emit_until(Arguments, closing.partition("\n")[0])


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class LiteralReader:
    """Reads values in the syntax of JSON or of Python. It consumes only what it has passed on."""

    def __init__(self, text: IncrementalParser[Piece], quote: str | None = None) -> None:
        self._text = text
        self._quote = quote
        self._depth = 0

    def value(self) -> Parsing[None]:
        character = yield from self._text.skip_space()
        if character == "{" or character in BRACKETS:
            self._text.position += 1
            end = BRACKETS.get(character, "}")
            yield from self.members(":", end) if character == "{" else self._sequence("[]", self.value, end)
            yield from self._text.accept(end)
            self._text.consume()
        elif not (yield from self._string()):
            word = yield from self._word(",]})<")
            self._emit(word if re.fullmatch(NUMBER, word) else json.dumps(WORDS.get(word, word), ensure_ascii=False))

    def members(self, after_key: str, end: str) -> Parsing[None]:
        """Read the members of an object, and stop before the tag `end`."""

        def member() -> Parsing[None]:
            if not (yield from self._string()):
                self._emit(f'"{escaped((yield from self._word(",]})<" + after_key)))}"')
            if not (yield from self._text.accept(after_key)):
                raise MalformedValue
            self._emit(": ")
            yield from self.value()

        return self._sequence("{}", member, end)

    def _sequence(self, brackets: str, read_item: Callable[[], Parsing[None]], end: str) -> Parsing[None]:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise MalformedValue
        self._emit(brackets[0])
        separator = ""
        while not (yield from self._text.is_next(end)):
            if separator and not (yield from self._text.accept(",")):
                raise MalformedValue
            if not (yield from self._text.is_next(end)):  # Python allows a comma after the last item
                self._emit(separator)
                yield from read_item()
            separator = ", "
        self._emit(brackets[1])
        self._depth -= 1

    def _word(self, delimiters: str) -> Parsing[str]:
        yield from self._text.skip_space()
        word = yield from self._text.read_while(lambda word: word[-1] not in delimiters + "([{")
        if not (word and (yield from self._text.peek())):
            raise MalformedValue
        return word.rstrip()

    def _string(self) -> Parsing[bool]:
        text = self._text
        quote = yield from text.accept_any(filter(None, (self._quote, '"""', "'''", '"', "'")))
        if quote is None:
            return False
        self._emit('"')
        stops = (quote,) if quote == self._quote else (quote, "\\")
        while (stop := (yield from text.emit_until(lambda piece: Arguments(escaped(piece)), *stops))) == "\\":
            text.position = 1
            self._emit((yield from self._escape()))
        if not stop:
            raise MalformedValue
        text.position = len(quote)
        self._emit('"')
        return True

    def _escape(self) -> Parsing[str]:
        """The JSON for what follows a backslash. As in Python, the backslash of an unknown escape is a character."""
        text = self._text
        letter = yield from text.peek()
        text.position += len(letter)
        if letter in ESCAPES:
            return ESCAPES[letter]
        size = HEX_ESCAPES.get(letter, 0)
        digits = yield from text.read_while(lambda read: read[-1] in "0123456789abcdefABCDEF", limit=size)
        if size and len(digits) == size and int(digits, 16) <= sys.maxunicode:
            return json.dumps(chr(int(digits, 16)))[1:-1]
        return escaped("\\" + letter + digits)

    def _emit(self, json_text: str) -> None:
        self._text.consume()
        if json_text:
            self._text.events.append(Arguments(json_text))
