"""Finds reasoning and tool calls in a streamed reply. This module registers the built-in parsers as a plugin."""

from crosswind.backend import hookimpl
from crosswind.backend.tool_parser import ToolParser
from crosswind.text.tools.parsers import Hermes, Llama3Json


@hookimpl
def crosswind_tool_parsers() -> list[ToolParser]:
    return [Hermes(), Llama3Json()]
