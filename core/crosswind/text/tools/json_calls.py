"""Reads calls of the form `{"name": ..., "arguments": {...}}`, which most models write in some envelope or other."""

import json
from collections.abc import Collection
from typing import Any

from crosswind.backend.tool_parser import Arguments, CallStart, Piece
from crosswind.text.tools.scanner import Reading, Scanner

ARGUMENT_KEYS = ("arguments", "parameters")
KEYS = ("name", "type", "id", *ARGUMENT_KEYS)
LONGEST_RETREAT = 256  # characters


class JsonCalls(Scanner[Piece]):
    """A call counts once its name is known and its arguments have opened. From there on they are streamed."""

    def content(self, text: str) -> None:
        self.found.append(text)

    def call(self, names: Collection[str] | None) -> Reading[bool]:
        """Read a call of one of `names`, or of any if None. Where there is none, settle nothing and return False."""
        members: dict[str, Any] = {}
        separator = "{"
        while (yield from self.accept(separator)):
            separator, key = ",", (yield from self._value())
            if key not in KEYS or not (yield from self.accept(":")):
                return False
            if key in ARGUMENT_KEYS and _names_a_tool(members, names) and (yield from self.skip_space()) == "{":
                self.found.append(CallStart(members["name"]))
                self.settle()
                yield from self._pass_value(as_arguments=True)
                yield from self._end_call()
                return True
            members["arguments" if key in ARGUMENT_KEYS else key] = yield from self._value()

        # The arguments came before the name, or within a string, or not at all.
        arguments = members.get("arguments", {})
        arguments = _decode(arguments) if isinstance(arguments, str) else arguments
        if not (_names_a_tool(members, names) and isinstance(arguments, dict) and (yield from self.accept("}"))):
            return False
        self.found += CallStart(members["name"]), Arguments(_encodable(json.dumps(arguments, ensure_ascii=False)))
        self.settle()
        return True

    def retreat(self, marker: str) -> None:
        """What began with `marker` is no call, but content. One may begin within it, so it is read again if short.

        A model that repeats a call's opening without end would otherwise cost the square of its length.
        """
        if self.position <= LONGEST_RETREAT:
            self.position = len(marker)
        self.content(self.settle())

    def skip(self, word: str) -> Reading[None]:
        """Drop a part of the envelope, if it comes next."""
        if (yield from self.accept(word, or_its_start=True)):
            self.settle()

    def _end_call(self) -> Reading[None]:
        while (yield from self.accept(",")):
            if (yield from self._value()) not in KEYS or not (yield from self.accept(":")):
                break
            yield from self._value()
            self.settle()
        self.position = 0
        yield from self.skip("}")

    def _value(self) -> Reading[Any]:
        """The string or the object that comes next, or else None."""
        if (yield from self.skip_space()) not in ('"', "{"):
            return None
        start = self.position
        yield from self._pass_value()
        return _decode(self.text[start : self.position])

    def _pass_value(self, as_arguments: bool = False) -> Reading[None]:
        """To the end of a string or an object. One with a bracket missing ends at the next tag."""
        depth, quoted, escaped = 0, False, False
        while (character := (yield from self.peek())) and (quoted or character != "<"):
            self.position += 1
            if quoted:
                quoted, escaped = escaped or character != '"', not escaped and character == "\\"
            else:
                quoted = character == '"'
                depth += (character in "{[") - (character in "}]")
            if not (depth or quoted):
                break
            if as_arguments and self.position == len(self.text):
                self.found.append(Arguments(self.settle()))
        if as_arguments and self.position:
            self.found.append(Arguments(self.settle()))


def _names_a_tool(members: dict[str, Any], names: Collection[str] | None) -> bool:
    name = members.get("name")
    return isinstance(name, str) and name.isprintable() and (bool(name) if names is None else name in names)


def _decode(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _encodable(text: str) -> str:
    """Half a surrogate pair goes back to being the escape that the model wrote."""
    return text.encode(errors="backslashreplace").decode()
