"""Required and named calls of a model whose own format is not described. A grammar forces them into plain JSON."""

from collections.abc import Collection

from crosswind.backend.tool_parser import Arguments, CallReader, CallStart, Piece, ToolParser
from crosswind.text.tools.formats import JSON_ARRAY
from crosswind.text.tools.incremental import IncrementalParser, Parsing
from crosswind.text.tools.parsers import FormatParser


class OnlyArguments(ToolParser):
    """The whole reply is the arguments of the one tool that may be called."""

    name = "arguments"

    def reader(self, tool_names: Collection[str]) -> CallReader:
        return _OnlyArgumentsReader(*tool_names)


class _OnlyArgumentsReader(IncrementalParser[Piece]):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def parse(self) -> Parsing[None]:
        if (yield from self.skip_space()):
            self.consume()
            self.events.append(CallStart(self._name))
            yield from self.emit_until(Arguments)


NAMED_CALL, REQUIRED_CALLS = OnlyArguments(), FormatParser("array", [JSON_ARRAY])
