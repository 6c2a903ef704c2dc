"""Decides how a chat request's reply is constrained and parsed, from its tools and the server's parsers."""

from collections.abc import Collection
from typing import Any

from crosswind.backend.registry import installed
from crosswind.backend.tool_parser import ToolParser
from crosswind.entrypoints.openai.output_format import OutputFormats, requested_formats
from crosswind.entrypoints.openai.protocol import ChatRequest, NamedTool, TranslatedChat
from crosswind.entrypoints.openai.settings import Settings
from crosswind.errors import InputError
from crosswind.text.conversation import content_text
from crosswind.text.grammar.lark_syntax import json_layout
from crosswind.text.tokenizer import Tokenizer
from crosswind.text.tools.forced import NAMED_CALL, REQUIRED_CALLS
from crosswind.text.tools.grammars import CallGrammars, Tool
from crosswind.text.tools.message import MessageParser
from crosswind.text.tools.parsers import FormatParser
from crosswind.text.tools.reasoning import NO_REASONING, THINK, Reasoning, ReasoningState

MAX_TOOLS = 8192  # transformers copies them all for a template, and collecting that garbage pauses every stream


def check_tool_count(count: int) -> None:
    if count > MAX_TOOLS:
        raise InputError(f"tools: this server takes at most {MAX_TOOLS} tools. Send fewer.", "tools")


def has_strict_tool(body: ChatRequest) -> bool:
    """`body` has not been validated yet."""
    return any(isinstance(tool.get("function"), dict) and tool["function"].get("strict") for tool in body.tools or ())


class TagTokens:
    """Which of a model's tags are tokens of their own."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, eos_ids: Collection[int]) -> None:
        self.special: dict[str, int] = {}
        self._added: tuple[bytes, ...] = ()
        if tokenizer:
            token_ids = [token_id for token_id in tokenizer.special_ids.difference(eos_ids) if token_id < vocab_size]
            self.special = {tokenizer.token_text(token_id).strip(): token_id for token_id in token_ids}
            self._added = tuple(filter(bytes.strip, tokenizer.added_tokens.values()))

    def has_special_token(self, tags: Collection[str]) -> bool:
        text = " ".join(tags)
        return bool(text) and any(token in text for token in self.special if token)

    def starts_with_token(self, tag: str) -> bool:
        return tag.encode().startswith(self._added)


class ToolUse:
    """Responses and Messages separate `<think>` text from the content even without `--reasoning-parser`."""

    def __init__(self, body: ChatRequest, settings: Settings) -> None:
        self._body = body
        tags = installed().reasoning_parsers[settings.reasoning_parser or settings.template_reasoning_parser]
        # Other tags than <think> are special tokens. Without them, a client could not tell reasoning from content.
        separates = isinstance(body, TranslatedChat) or settings.reasoning_parser or tags.opening != THINK.opening
        self._reasoning_tags = tags if separates else None
        offered = _tools(body.tools or [])
        self._mode, self._tools = _choose_tools(body.tool_choice, offered)
        self._is_restricted = len(self._tools) < len(offered)
        self._parallel = body.parallel_tool_calls and not self.is_named
        self._parser = self._choose_parser(settings.tool_call_parser)

    @property
    def is_named(self) -> bool:
        return self._mode == "named"

    @property
    def separates_reasoning(self) -> bool:
        return self._reasoning_tags is not None

    @property
    def markers(self) -> tuple[str, ...]:
        """The tags that the parsers must see, even if they are special tokens."""
        parser, tags = self._parser, self._reasoning_tags
        call_markers = parser.tags if isinstance(parser, FormatParser) else parser.markers if parser else ()
        return (*call_markers, tags.opening, tags.closing, *tags.answer_openings) if tags else call_markers

    def output_formats(self, prompt: str | None, tags: TagTokens) -> OutputFormats:
        """The formats that the request asks for, combined with what its tools need."""
        body, parser, formats = self._body, self._parser, requested_formats(self._body)
        described = parser.formats if isinstance(parser, FormatParser) else ()
        layout = json_layout(body.guided_whitespace_pattern)
        grammars = CallGrammars(self._tools, described, self._parallel, layout, tags.special)
        before_answer = "".join(self._reasoning_tags.answer_openings[:1]) if self._reasoning_tags else ""
        if self._mode in ("named", "required"):
            formats.pop("response_format", None)  # it is for content, and there is none
            forced = {"grammar": grammars.required()} if described else {"json": self._tools[0].schema()}
            formats, before_answer = {"tools": forced, **formats}, ""
        elif "response_format" in formats and parser and (described or parser.markers):
            content = formats["response_format"].get("json", {"type": "object"})
            grammar = grammars.calls_or_content(content, before_answer, parser.markers)
            formats["response_format"], before_answer = {"grammar": grammar}, ""

        if formats or body.thinking_token_budget is not None:
            reasoning = self._reasoning_markers(prompt, tags, before_answer)
            formats = {name: {"reasoning": reasoning, **fields} for name, fields in formats.items()}
        limits_names = self._is_restricted and any(each.is_distinctive for each in described)
        if parser and not formats and (limits_names or any(tool.strict for tool in self._tools)):
            return {"tools": {"grammar": grammars.free_text()}}  # it allows any text, and so reasoning too
        return formats

    def reasoning(self, prompt: str | None) -> Reasoning:
        """Only the model's own turn counts, because earlier messages may mention the tags."""
        if not (tags := self._reasoning_tags):
            return NO_REASONING
        written = next((tag for tag in (tags.opening, tags.closing) if (prompt or "").rstrip().endswith(tag)), "")
        if self._body.continue_final_message and not written:
            written = content_text(self._body.messages[-1])
        if tags.closing in written:  # where every message ends with this tag, the user's does too
            return Reasoning(ReasoningState.POSSIBLE if tags.answer_openings else ReasoningState.CLOSED, tags)
        return Reasoning(ReasoningState.OPEN if tags.opening in written else ReasoningState.POSSIBLE, tags)

    def message_parsers(self, reasoning: Reasoning, choices: int) -> list[MessageParser]:
        """One for each choice, or none if the text needs no parsing."""
        if not (self._reasoning_tags or self._parser):
            return []
        parser = self._parser
        markers = parser.markers if parser and self._mode == "auto" else ()
        schemas = {tool.name: tool.parameters or {} for tool in self._tools}
        readers = [parser.reader_with_schemas(schemas) if parser else None for _ in range(choices)]
        allowed = {tool.name for tool in self._tools} if self._is_restricted else None
        return [MessageParser(reasoning, reader, self._parallel, markers, allowed) for reader in readers]

    def _reasoning_markers(self, prompt: str | None, tags: TagTokens, before_answer: str) -> tuple[str, str] | None:
        """The tags between which the model may reason freely, before structured output applies."""
        state, parser = self.reasoning(prompt)
        if state is ReasoningState.OPEN and not (prompt or "").rstrip().endswith(parser.opening):
            message = "Structured output and thinking_token_budget cannot continue from the middle of reasoning."
            raise InputError(f"{message} Close it with {parser.closing}.", "continue_final_message")
        # A model with no token for the tag never starts to reason by itself, but a sampled "<" would force it to.
        may_open = state is ReasoningState.POSSIBLE and tags.starts_with_token(parser.opening)
        if not (may_open or state is ReasoningState.OPEN):
            return None
        return parser.opening, parser.closing + before_answer

    def _choose_parser(self, name: str | None) -> ToolParser | None:
        if self._mode == "none" or not self._tools:
            return None
        parser = installed().tool_parsers[name] if name else None
        if self._mode != "auto" and not isinstance(parser, FormatParser):
            return NAMED_CALL if self.is_named else REQUIRED_CALLS
        if parser is None:
            raise InputError(
                'For tool_choice "auto", start the server with --enable-auto-tool-choice and --tool-call-parser. '
                'Without them, it can be "required", "none" or a named tool.',
                "tool_choice",
            )
        return parser


def _choose_tools(choice: str | NamedTool, offered: dict[str, Tool]) -> tuple[str, list[Tool]]:
    """The mode, which is "none", "auto", "required" or "named", and the tools that may be called."""
    if isinstance(choice, str):
        mode, names = choice, list(offered)
    elif choice.type == "function" and choice.function:
        mode, names = "named", [choice.function.name]
    elif choice.type == "allowed_tools" and choice.allowed_tools:
        mode, names = choice.allowed_tools.mode, [tool.function.name for tool in choice.allowed_tools.tools]
    else:
        raise InputError(f'A tool_choice of type "{choice.type}" needs the field "{choice.type}".', "tool_choice")
    if unknown := [name for name in names if name not in offered]:
        raise InputError(f"tool_choice names {unknown[0]!r:.200}, which is not in tools.", "tool_choice")
    if mode == "required" and not names:
        raise InputError('tool_choice "required" needs at least one tool.', "tool_choice")
    return mode, [offered[name] for name in dict.fromkeys(names)]


def _tools(given: list[dict[str, Any]]) -> dict[str, Tool]:
    """The validated tools, by name. The request keeps its dicts, so that the template shows what was sent."""
    tools: dict[str, Tool] = {}
    for index, tool in enumerate(given):
        function = tool.get("function")
        if tool.get("type", "function") != "function" or not isinstance(function, dict):
            raise InputError(f'Tool {index} must be {{"type": "function", "function": {{"name": ...}}}}.', "tools")
        name = function.get("name")
        if not (isinstance(name, str) and name and name.isprintable()):
            raise InputError(f"Tool {index} needs a name of printable characters.", "tools")
        parameters = function.get("parameters") or {}
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise InputError(f'The parameters of the tool {name!r:.200} must be a schema of type "object".', "tools")
        if name in tools:
            raise InputError(f"There are several tools named {name!r:.200}. Their names must differ.", "tools")
        tools[name] = Tool(name, parameters, bool(function.get("strict")))
    return tools
