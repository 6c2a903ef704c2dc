"""Finds the parser for a model: the chat template renders a call, and each parser tries to read it back."""

import json
from collections.abc import Mapping
from contextlib import suppress

from crosswind.backend.tool_parser import Arguments, CallStart, ToolParser
from crosswind.text.chat import load_template
from crosswind.text.chat_template import ChatTemplate
from crosswind.text.conversation import Conversation
from crosswind.text.tokenizer import Tokenizer
from crosswind.text.tools.formats import FORMATS
from crosswind.text.tools.parsers import FormatParser

NAME, ARGUMENTS = "find_tides", {"port": "Bergen", "days": 2}
PROPERTIES = {"port": {"type": "string", "description": "text"}, "days": {"type": "integer", "description": "text"}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}
TOOLS = [{"type": "function", "function": {"name": NAME, "description": "text", "parameters": SCHEMA}}]
QUESTION = {"role": "user", "content": "When is the next high tide?"}
CALL = {"id": "call_0", "type": "function", "function": {"name": NAME, "arguments": json.dumps(ARGUMENTS)}}
REPLY = {"role": "assistant", "content": "", "tool_calls": [CALL]}


def find_parser(
    parsers: Mapping[str, ToolParser], tokenizer: Tokenizer, source: str, content_format: str | None = None
) -> str | None:
    """`source` is the template's text. Plugins come first, since they are more specific than the built-in parsers."""
    for name, parser in reversed(list(parsers.items())):
        if not isinstance(parser, FormatParser) and parser.suits(source):
            return name
    built_in = [FormatParser(names[0], formats) for names, formats in FORMATS.items()]
    template = load_template(tokenizer, source, content_format)
    prompt = _after_question(template, [QUESTION], add_generation_prompt=True)
    rendered = _after_question(template, [QUESTION, REPLY], add_generation_prompt=False)
    for parser in built_in:
        # A format with no tags of its own would also read the inside of another, so the reply must begin with it.
        if _reads_call(parser, rendered, None if parser.markers else prompt):
            return parser.name
    return next((parser.name for parser in built_in if parser.suits(source)), None)


def _after_question(template: ChatTemplate, conversation: Conversation, add_generation_prompt: bool) -> str:
    options = {"tools": TOOLS, "add_generation_prompt": add_generation_prompt}
    return (template.render_without_repairs(conversation, options) or "").partition(QUESTION["content"])[2]


def _reads_call(parser: FormatParser, text: str, only_after: str | None) -> bool:
    pieces = list(parser.reader_with_schemas({NAME: SCHEMA}).read(text, last=True))
    if CallStart(NAME) not in pieces:
        return False
    before = pieces[: pieces.index(CallStart(NAME))]
    if only_after is not None and "".join(map(str, before)).strip() != only_after.strip():
        return False
    with suppress(ValueError):
        return json.loads("".join(piece.text for piece in pieces if isinstance(piece, Arguments))) == ARGUMENTS
    return False
