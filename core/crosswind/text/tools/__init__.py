"""Finds reasoning and tool calls in a streamed reply. This module registers the built-in parsers as a plugin."""

from crosswind.backend import ReasoningParser, ToolParser, hookimpl
from crosswind.text.tools.formats import FORMATS
from crosswind.text.tools.parsers import FormatParser
from crosswind.text.tools.reasoning import REASONING_PARSERS


@hookimpl
def crosswind_tool_parsers() -> list[ToolParser]:
    return [FormatParser(name, formats) for names, formats in FORMATS.items() for name in names]


@hookimpl
def crosswind_reasoning_parsers() -> list[ReasoningParser]:
    return REASONING_PARSERS
