"""Decides how a chat request's reply is constrained and parsed, from its tools and the server's parsers."""

import dataclasses
from typing import Any

from crosswind.backend.registry import installed
from crosswind.backend.tool_parser import CallReader, ToolParser
from crosswind.entrypoints.openai.protocol import ChatRequest
from crosswind.entrypoints.openai.settings import Settings
from crosswind.errors import InputError
from crosswind.log import logger
from crosswind.text.chat import content_text
from crosswind.text.tokenizer import Tokenizer
from crosswind.text.tools.forced import NamedCallParser, RequiredCallsParser
from crosswind.text.tools.grammars import Schema, arguments_schema, calls_schema
from crosswind.text.tools.message import MessageParser
from crosswind.text.tools.reasoning import END_THINK, THINK, ReasoningState


def tool_parser(name: str) -> ToolParser:
    parsers = installed().tool_parsers
    if name not in parsers:
        raise ValueError(f"There is no --tool-call-parser {name!r}. Use {' or '.join(parsers)}, or install a plugin.")
    return parsers[name]


def choose_tool_parser(settings: Settings, tokenizer: Tokenizer | None) -> Settings:
    """The settings, with the parser that suits the chat template if they name none."""
    template = settings.chat_template or (tokenizer and tokenizer.hf.chat_template) or ""
    if isinstance(template, dict):
        template = template.get("tool_use") or template.get("default", "")
    if settings.tool_call_parser:
        tool_parser(settings.tool_call_parser)
        if "tools" not in template:
            logger.warning("The chat template never shows the model its tools. Pass a --chat-template that does.")
        return settings
    parsers = installed().tool_parsers
    for name in reversed(parsers):  # plugins first, since they are more specific than the built-in parsers
        if parsers[name].suits(template):
            logger.info("Tool calls are read by the %s parser, which suits the chat template.", name)
            return dataclasses.replace(settings, tool_call_parser=name)
    if settings.enable_auto_tool_choice:
        raise ValueError(
            "--enable-auto-tool-choice needs a parser, and the chat template does not show which. "
            f"Pass --tool-call-parser {' or '.join(parsers)}."
        )
    return settings


def has_strict_tool(body: ChatRequest) -> bool:
    """`body` has not been validated yet."""
    return any(isinstance(tool.get("function"), dict) and tool["function"].get("strict") for tool in body.tools or ())


class ToolUse:
    def __init__(self, body: ChatRequest, settings: Settings) -> None:
        self._body = body
        self._has_reasoning_parser = settings.reasoning_parser is not None
        functions = _functions(body.tools or [])
        self._tools: dict[str, Schema | None] = {name: each.get("parameters") for name, each in functions.items()}
        choice = body.tool_choice
        self.named = None if isinstance(choice, str) else choice.function.name
        self._required = choice == "required"
        if self.named is not None and self.named not in self._tools:
            raise InputError(f"tool_choice names {self.named!r:.200}, which is not in tools.", "tool_choice")
        if self._required and not self._tools:
            raise InputError('tool_choice "required" needs at least one tool in tools.', "tool_choice")
        self._parser = None
        self.strict: dict[str, Schema | None] = {}
        """The tools whose schemas are enforced under `tool_choice: "auto"`."""
        if choice == "auto" and self._tools:
            if not settings.tool_call_parser:
                raise InputError(
                    'For tool_choice "auto", start the server with --enable-auto-tool-choice and --tool-call-parser. '
                    'Without them, it can be "required", "none" or a named tool.',
                    "tool_choice",
                )
            self._parser = tool_parser(settings.tool_call_parser)
            self.strict = {name: self._tools[name] for name, each in functions.items() if each.get("strict")}

    @property
    def markers(self) -> tuple[str, ...]:
        """The tags that the parsers must see, even if they are special tokens."""
        call_markers = self._parser.markers if self._parser else ()
        return (*call_markers, THINK, END_THINK) if self._has_reasoning_parser else call_markers

    def forced_schema(self) -> Schema | None:
        if self.named is not None:
            return arguments_schema(self._tools[self.named])
        return calls_schema(self._tools, self._body.parallel_tool_calls) if self._required else None

    def reasoning_state(self, prompt: str | None) -> ReasoningState:
        """Only the model's own turn counts, because earlier messages may mention the tags."""
        if not self._has_reasoning_parser:
            return ReasoningState.CLOSED
        opening = next((tag for tag in (THINK, END_THINK) if (prompt or "").rstrip().endswith(tag)), "")
        if self._body.continue_final_message and not opening:
            opening = content_text(self._body.messages[-1], 0)
        if END_THINK in opening:
            return ReasoningState.CLOSED
        return ReasoningState.OPEN if THINK in opening else ReasoningState.POSSIBLE

    def message_parsers(self, prompt: str | None, choices: int) -> list[MessageParser]:
        """One for each choice, or none if the text needs no parsing."""
        if not (self._has_reasoning_parser or self._call_reader()):
            return []
        state = self.reasoning_state(prompt)
        return [MessageParser(state, self._call_reader(), self._body.parallel_tool_calls) for _ in range(choices)]

    def _call_reader(self) -> CallReader | None:
        if self.named is not None:
            return NamedCallParser(self.named)
        if self._required:
            return RequiredCallsParser()
        return self._parser.reader(self._tools.keys()) if self._parser else None


def _functions(tools: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """The validated tools, by name. They stay dicts, so that the template shows them exactly as they were sent."""
    functions = {}
    for index, tool in enumerate(tools):
        function = tool.get("function")
        if tool.get("type", "function") != "function" or not isinstance(function, dict):
            raise InputError(f'Tool {index} must be {{"type": "function", "function": {{"name": ...}}}}.', "tools")
        name = function.get("name")
        if not (isinstance(name, str) and name and name.isprintable()):
            raise InputError(f"Tool {index} needs a name of printable characters.", "tools")
        parameters = function.get("parameters") or {}
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise InputError(f'The parameters of the tool {name!r:.200} must be a schema of type "object".', "tools")
        if name in functions:
            raise InputError(f"There are several tools named {name!r:.200}. Their names must differ.", "tools")
        functions[name] = function
    return functions
