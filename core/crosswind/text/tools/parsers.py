"""The ways of writing calls that Crosswind knows by itself."""

from collections.abc import Collection

from crosswind.backend.tool_parser import CallReader, ToolParser
from crosswind.text.tools.json_calls import JsonCalls
from crosswind.text.tools.scanner import Reading

OPENING, CLOSING = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"


class Hermes(ToolParser):
    """Each call stands between tags. Hermes, Qwen2.5, Qwen3 and SmolLM3 write so."""

    name = "hermes"
    markers = (OPENING, CLOSING)

    def suits(self, chat_template: str) -> bool:
        # Qwen3-Coder and GLM-4.5 put XML between the same tags.
        return OPENING in chat_template and "<function=" not in chat_template and "<arg_key>" not in chat_template

    def reader(self, tool_names: Collection[str]) -> CallReader:
        return _TaggedCalls()


class Llama3Json(ToolParser):
    """Calls stand bare in the text, so only an object that names one of the request's tools is taken for one."""

    name = "llama3_json"

    def suits(self, chat_template: str) -> bool:
        return "ipython" in chat_template and '"parameters"' in chat_template

    def reader(self, tool_names: Collection[str]) -> CallReader:
        return _BareCalls(tool_names)


class _TaggedCalls(JsonCalls):
    def parse(self) -> Reading[None]:
        while (yield from self.pass_on(self.content, OPENING)):
            self.position = len(OPENING)
            if (yield from self.call(None)):
                yield from self.skip(CLOSING)
            else:
                self.retreat(OPENING)


class _BareCalls(JsonCalls):
    def __init__(self, names: Collection[str]) -> None:
        super().__init__()
        self._names = names

    def parse(self) -> Reading[None]:
        while marker := (yield from self.pass_on(self.content, PYTHON_TAG, "{")):
            self.position = len(PYTHON_TAG) if marker == PYTHON_TAG else 0
            if (yield from self.call(self._names)):
                yield from self.skip(";")
            else:
                self.retreat(marker)
