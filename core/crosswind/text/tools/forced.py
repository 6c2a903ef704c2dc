"""Calls that a request insists on. A schema holds the reply to plain JSON, so they need no parser of the model's."""

from collections.abc import Mapping
from typing import Any

from crosswind.backend.tool_parser import Arguments, CallStart, Piece
from crosswind.text.grammar.schemas import closed
from crosswind.text.tools.json_calls import JsonCalls
from crosswind.text.tools.scanner import Reading, Scanner

Schema = dict[str, Any]


def arguments_schema(parameters: Schema | None) -> Schema:
    return closed({"type": "object", **(parameters or {"properties": {}})})


def calls_schema(parameters: Mapping[str, Schema | None], parallel: bool) -> Schema:
    """A list of at least one call. An `$id` makes each tool's references point within its own schema."""
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"const": name},
                "arguments": arguments_schema(schema) | {"$id": f"tool-{index}.json"},
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for index, (name, schema) in enumerate(parameters.items())
    ]
    return {"type": "array", "items": {"anyOf": calls}, "minItems": 1} | ({} if parallel else {"maxItems": 1})


class NamedCall(Scanner[Piece]):
    """The reply follows `arguments_schema`."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def parse(self) -> Reading[None]:
        if (yield from self.skip_space()):
            self.settle()
            self.found.append(CallStart(self._name))
            yield from self.pass_on(lambda text: self.found.append(Arguments(text)))


class ListedCalls(JsonCalls):
    """The reply follows `calls_schema`."""

    def parse(self) -> Reading[None]:
        separator = "["
        while (yield from self.accept(separator)) and (yield from self.call(None)):
            separator = ","
        self.position = 0
        yield from self.skip("]")
        yield from self.pass_on(self.content)  # a call that was cut off before its arguments
