"""The built-in tool-call parsers."""

from collections.abc import Collection
from typing import ClassVar

from crosswind.backend.tool_parser import CallReader, ToolParser
from crosswind.text.tools.incremental import Parsing
from crosswind.text.tools.json_calls import JsonCallParser

OPENING, CLOSING = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"


class JsonToolParser(ToolParser):
    """A parser of calls in JSON, which describes the text around them, so that a grammar can offer them."""

    opening: ClassVar[str]
    """The tag before each call. It is optional unless it is one of the `markers`."""
    closing: ClassVar[str] = ""
    separator: ClassVar[str] = ""


class Hermes(JsonToolParser):
    """Each call is JSON between tags, as Hermes, Qwen2.5, Qwen3 and SmolLM3 write it."""

    name = "hermes"
    markers = opening, closing = OPENING, CLOSING

    def suits(self, chat_template: str) -> bool:
        # Qwen3-Coder and GLM-4.5 put XML between the same tags.
        return OPENING in chat_template and "<function=" not in chat_template and "<arg_key>" not in chat_template

    def reader(self, tool_names: Collection[str]) -> CallReader:
        return _HermesCallParser()


class Llama3Json(JsonToolParser):
    """Calls have no tags around them, so an object counts as a call only if it names one of the request's tools."""

    name = "llama3_json"
    opening, separator = PYTHON_TAG, ";"

    def suits(self, chat_template: str) -> bool:
        return "ipython" in chat_template and '"parameters"' in chat_template

    def reader(self, tool_names: Collection[str]) -> CallReader:
        return _Llama3CallParser(tool_names)


class _HermesCallParser(JsonCallParser):
    def parse(self) -> Parsing[None]:
        while (yield from self.emit_until(str, OPENING)):
            self.position = len(OPENING)
            if (yield from self.call(None)):
                yield from self.skip(CLOSING)
            else:
                self.backtrack(OPENING)


class _Llama3CallParser(JsonCallParser):
    def __init__(self, names: Collection[str]) -> None:
        super().__init__()
        self._names = names

    def parse(self) -> Parsing[None]:
        while marker := (yield from self.emit_until(str, PYTHON_TAG, "{")):
            self.position = len(PYTHON_TAG) if marker == PYTHON_TAG else 0
            if (yield from self.call(self._names)):
                yield from self.skip(Llama3Json.separator)
            else:
                self.backtrack(marker)
