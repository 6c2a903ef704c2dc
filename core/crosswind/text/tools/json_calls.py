"""Parses calls such as `{"name": ..., "arguments": {...}}`. Most models write these, each with its own tags."""

import json
from collections.abc import Collection
from typing import Any

from crosswind.backend.tool_parser import Arguments, CallStart, Piece
from crosswind.text.tools.incremental import IncrementalParser, Parsing

ARGUMENT_KEYS = ("arguments", "parameters")
KEYS = ("name", "type", "id", *ARGUMENT_KEYS)
MAX_BACKTRACK = 256  # characters


class JsonCallParser(IncrementalParser[Piece]):
    """A call starts once its name is known and its arguments have opened. The arguments are then streamed."""

    def call(self, names: Collection[str] | None) -> Parsing[bool]:
        """Parse a call of one of `names`, or of any tool if None. If there is no call, consume nothing."""
        members: dict[str, Any] = {}
        separator = "{"
        while (yield from self.accept(separator)):
            separator, key = ",", (yield from self._value())
            if key not in KEYS or not (yield from self.accept(":")):
                return False
            if key in ARGUMENT_KEYS and _names_a_tool(members, names) and (yield from self.skip_space()) == "{":
                self.events.append(CallStart(members["name"]))
                self.consume()
                yield from self.scan_value(as_arguments=True)
                yield from self._end_call()
                return True
            members["arguments" if key in ARGUMENT_KEYS else key] = yield from self._value()

        # The arguments came before the name, or within a string, or not at all.
        arguments = members.get("arguments", {})
        arguments = _decode(arguments) if isinstance(arguments, str) else arguments
        if not (_names_a_tool(members, names) and isinstance(arguments, dict) and (yield from self.accept("}"))):
            return False
        # Half of a surrogate pair cannot be encoded, so it stays the escape that the model wrote.
        text = json.dumps(arguments, ensure_ascii=False).encode(errors="backslashreplace").decode()
        self.events += CallStart(members["name"]), Arguments(text)
        self.consume()
        return True

    def backtrack(self, marker: str) -> None:
        """Emit a failed call as content. A real call may start inside it, so the text after `marker` is parsed again.

        A long text is not, because a model that keeps repeating a call's opening would take quadratic time.
        """
        if self.position <= MAX_BACKTRACK:
            self.position = len(marker)
        self.events.append(self.consume())

    def skip(self, tag: str) -> Parsing[None]:
        """Drop a closing tag or a separator, if it comes next."""
        if (yield from self.accept_tag(tag, allow_truncated=True)):
            self.consume()

    def _end_call(self) -> Parsing[None]:
        while (yield from self.accept(",")):
            if (yield from self._value()) not in KEYS or not (yield from self.accept(":")):
                break
            yield from self._value()
            self.consume()
        self.position = 0
        yield from self.skip("}")

    def _value(self) -> Parsing[Any]:
        """The string or the object that comes next, or else None."""
        if (yield from self.skip_space()) not in ('"', "{"):
            return None
        start = self.position
        yield from self.scan_value()
        return _decode(self.buffer[start : self.position])

    def scan_value(self, as_arguments: bool = False) -> Parsing[None]:
        """Move to the end of a string or an object. An object with a missing bracket ends at the next tag."""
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
            if as_arguments and self.position == len(self.buffer):
                self.events.append(Arguments(self.consume()))
        if as_arguments and self.position:
            self.events.append(Arguments(self.consume()))


def _names_a_tool(members: dict[str, Any], names: Collection[str] | None) -> bool:
    name = members.get("name")
    return isinstance(name, str) and name.isprintable() and (bool(name) if names is None else name in names)


def _decode(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
