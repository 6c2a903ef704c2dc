"""Chooses the parsers for tool calls and reasoning at start-up, from the flags and the chat template."""

import dataclasses
from collections.abc import Collection

from crosswind.backend.registry import installed
from crosswind.backend.tool_parser import ToolParser
from crosswind.entrypoints.openai.settings import Settings
from crosswind.log import logger
from crosswind.text.tokenizer import Tokenizer
from crosswind.text.tools.detection import find_parser
from crosswind.text.tools.reasoning import THINK


def tool_parser(name: str) -> ToolParser:
    parsers = installed().tool_parsers
    if name not in parsers:
        raise ValueError(f"There is no --tool-call-parser {name!r}. Use {_one_of(parsers)}, or install a plugin.")
    return parsers[name]


def choose_tool_parser(settings: Settings, tokenizer: Tokenizer | None) -> Settings:
    """The settings, with the parsers that suit the chat template if they name none."""
    template = settings.chat_template or (tokenizer and tokenizer.hf.chat_template) or ""
    if isinstance(template, dict):
        template = template.get("tool_use") or template.get("default", "")
    for name, tags in reversed(installed().reasoning_parsers.items()):
        if tags.opening != THINK.opening and tags.opening in template:
            settings = dataclasses.replace(settings, template_reasoning_parser=name)
            break
    if settings.tool_call_parser:
        tool_parser(settings.tool_call_parser)
        if "tools" not in template:
            logger.warning("The chat template never shows the model its tools. Pass a --chat-template that does.")
        return settings
    parsers = installed().tool_parsers
    if tokenizer and (parser := find_parser(parsers, tokenizer, template, settings.chat_template_content_format)):
        logger.info("Tool calls are read by the %s parser, which suits the chat template.", parser)
        return dataclasses.replace(settings, tool_call_parser=parser)
    if settings.enable_auto_tool_choice:
        raise ValueError(
            "--enable-auto-tool-choice needs a parser, and the chat template does not show which. "
            f"Pass --tool-call-parser with {_one_of(parsers)}."
        )
    return settings


def _one_of(names: Collection[str]) -> str:
    return "one of " + ", ".join(sorted(names))
