"""Parses required and named tool calls. They are constrained to plain JSON, so they need no model-specific parser."""

from crosswind.backend.tool_parser import Arguments, CallStart, Piece
from crosswind.text.tools.incremental import IncrementalParser, Parsing
from crosswind.text.tools.json_calls import JsonCallParser


class NamedCallParser(IncrementalParser[Piece]):
    """The whole reply is the arguments of one call."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def parse(self) -> Parsing[None]:
        if (yield from self.skip_space()):
            self.consume()
            self.events.append(CallStart(self._name))
            yield from self.emit_until(Arguments)


class RequiredCallsParser(JsonCallParser):
    """The reply is a JSON array of calls."""

    def parse(self) -> Parsing[None]:
        separator = "["
        while (yield from self.accept(separator)) and (yield from self.call(None)):
            separator = ","
        self.position = 0
        yield from self.skip("]")
        yield from self.emit_until(str)  # a call that was cut off before its arguments
