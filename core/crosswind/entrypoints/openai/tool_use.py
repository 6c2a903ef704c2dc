"""What a chat request's tools, and the server's parsers, mean for its prompt, its form and the reading of its reply."""

import dataclasses
from collections import Counter
from typing import Any

from crosswind.backend.registry import installed
from crosswind.backend.tool_parser import CallReader, ToolParser
from crosswind.entrypoints.openai.protocol import ChatRequest
from crosswind.entrypoints.openai.settings import Settings
from crosswind.errors import InputError
from crosswind.log import logger
from crosswind.text.chat import content_text
from crosswind.text.tokenizer import Tokenizer
from crosswind.text.tools.forced import ListedCalls, NamedCall, Schema, arguments_schema, calls_schema
from crosswind.text.tools.message import MessageReader
from crosswind.text.tools.reasoning import END_THINK, THINK, Thinking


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
    for name in reversed(parsers):  # a plugin's first, since it knows its model better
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
    """Of a body that has not been checked yet."""
    return any(isinstance(tool.get("function"), dict) and tool["function"].get("strict") for tool in body.tools or ())


class ToolUse:
    def __init__(self, body: ChatRequest, settings: Settings) -> None:
        self._body = body
        self._reasons = settings.reasoning_parser is not None
        functions = _functions(body.tools or [])
        self._tools: dict[str, Schema | None] = {each["name"]: each.get("parameters") for each in functions}
        choice = body.tool_choice
        self.named = None if isinstance(choice, str) else choice.function.name
        self._required = choice == "required"
        if self.named is not None and self.named not in self._tools:
            raise InputError(f"tool_choice names {self.named!r:.200}, which is not in tools.", "tool_choice")
        if self._required and not self._tools:
            raise InputError('tool_choice "required" needs at least one tool in tools.', "tool_choice")
        self._parser = None
        self.strict: dict[str, Schema | None] = {}
        """The tools that the model may call by itself, but only with arguments that follow their schemas."""
        if choice == "auto" and self._tools:
            if not settings.tool_call_parser:
                raise InputError(
                    'For tool_choice "auto", start the server with --enable-auto-tool-choice and --tool-call-parser. '
                    'Without them, it can be "required", "none" or a named tool.',
                    "tool_choice",
                )
            self._parser = tool_parser(settings.tool_call_parser)
            self.strict = {each["name"]: each.get("parameters") for each in functions if each.get("strict")}

    @property
    def markers(self) -> tuple[str, ...]:
        """What has to stay in the text for the reply to be read."""
        return (*(self._parser.markers if self._parser else ()), *((THINK, END_THINK) if self._reasons else ()))

    def forced_schema(self) -> Schema | None:
        if self.named is not None:
            return arguments_schema(self._tools[self.named])
        return calls_schema(self._tools, self._body.parallel_tool_calls) if self._required else None

    def thinking(self, prompt: str | None) -> Thinking:
        """Only the model's own turn counts: earlier messages may well speak of the tags."""
        if not self._reasons:
            return Thinking.OVER
        opening = next((tag for tag in (THINK, END_THINK) if (prompt or "").rstrip().endswith(tag)), "")
        if self._body.continue_final_message and not opening:
            opening = content_text(self._body.messages[-1], 0)
        return Thinking.after(opening)

    def message_readers(self, prompt: str | None, choices: int) -> list[MessageReader]:
        """One for each choice, or none if the text is simply the content."""
        if not (self._reasons or self._call_reader()):
            return []
        thinking = self.thinking(prompt)
        return [MessageReader(thinking, self._call_reader(), self._body.parallel_tool_calls) for _ in range(choices)]

    def _call_reader(self) -> CallReader | None:
        if self.named is not None:
            return NamedCall(self.named)
        if self._required:
            return ListedCalls()
        return self._parser.reader(self._tools.keys()) if self._parser else None


def _functions(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The tools stay dicts, so that the template shows them to the model just as they were sent."""
    functions = []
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
        functions.append(function)
    for name, count in Counter(function["name"] for function in functions).items():
        if count > 1:
            raise InputError(f"There are {count} tools named {name!r:.200}. Give each a name of its own.", "tools")
    return functions
