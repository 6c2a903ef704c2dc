"""The body of `/v1/messages`, and its translation into a chat request."""

import base64
import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from crosswind.entrypoints.openai.agents.translation import (
    CHAT_ONLY,
    AssistantTurn,
    Content,
    TranslatedRequest,
    chat_content,
    function_tool,
    image_part,
    paragraphs,
    read_typed,
)
from crosswind.entrypoints.openai.preprocessor import thinking_variables
from crosswind.entrypoints.openai.protocol import FunctionName, NamedTool, ResponseFormat
from crosswind.entrypoints.openai.response_builder import Json
from crosswind.entrypoints.openai.unsupported import Unsupported
from crosswind.errors import InputError

BILLING_HEADER = "x-anthropic-billing-header"
"""Claude Code starts its system prompt with this line. It changes with every request, so no prefix would be cached."""
KEEP_ALL_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
SIGNATURE_PREFIX = "crosswind:"


class TextBlock(Struct):
    text: str


class Base64Source(Struct, tag="base64"):
    data: str


class UrlSource(Struct, tag="url"):
    url: str


class ImageBlock(Struct):
    source: Base64Source | UrlSource

    def as_part(self) -> Json:
        source = self.source
        return image_part(source.url if isinstance(source, UrlSource) else f"data:;base64,{source.data}")


class ThinkingBlock(Struct):
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(Struct):
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Struct):
    tool_use_id: str
    content: Content = ""
    is_error: bool = False


RESULT_BLOCKS: dict[str, type[TextBlock | ImageBlock]] = {"text": TextBlock, "image": ImageBlock}
BLOCKS: dict[str, dict[str, type[Struct]]] = {
    "user": {**RESULT_BLOCKS, "tool_result": ToolResultBlock},
    "assistant": {
        "text": TextBlock,
        "thinking": ThinkingBlock,
        "redacted_thinking": ThinkingBlock,  # it counts as empty, because only Anthropic can read it
        "tool_use": ToolUseBlock,
    },
}


class ClientTool(Struct):
    name: str
    input_schema: dict[str, Any]
    description: str = ""
    input_examples: list[Any] = []
    strict: bool = False

    def as_function(self) -> Json:
        examples = json.dumps(self.input_examples, ensure_ascii=False)
        description = paragraphs(self.description, f"Examples of input: {examples}" if self.input_examples else "")
        return function_tool(self.name, description, self.input_schema, self.strict)


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingOptions(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputSchema(Struct):
    schema: dict[str, Any]
    type: Literal["json_schema"] = "json_schema"


class OutputOptions(Struct, forbid_unknown_fields=True):
    effort: str | None = None
    format: OutputSchema | None = None


class MessagesRequest(TranslatedRequest, kw_only=True):
    """A conversation in Anthropic's Messages API. A last message of the assistant is continued."""

    unsupported: ClassVar[Unsupported] = CHAT_ONLY | {
        "container": ("running code in the server", ()),
        "mcp_servers": ("calling MCP servers", ([],)),
        "context_management": ("editing a conversation in the server", ({}, {"edits": []}, KEEP_ALL_THINKING)),
        "compaction": ("compacting a conversation in the server", ()),
        "thread": ("stored conversations (send the whole conversation as messages)", ()),
        "resumption": ("resuming a reply", ()),
        "output_format": ("the older spelling of output_config.format", ()),
    }
    field_names: ClassVar[Mapping[str, str]] = {
        "stop": "stop_sequences",
        "response_format": "output_config.format",
        "continue_final_message": "messages",
    }

    messages: list[InputMessage]
    system: Content = ""
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: ToolChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions | None = None

    def chat_fields(self) -> Json:
        messages = list(_system_messages(self.system, "system"))
        for index, message in enumerate(self.messages):
            messages += _messages(message, f"messages[{index}].content")
        if not self.messages:
            raise InputError("messages must be a list of at least one message.", "messages")
        last = messages[-1] if messages else {}
        continues = last.get("role") == "assistant" and not last["tool_calls"]
        if continues and not last["content"]:  # there is nothing to continue
            messages, continues = messages[:-1], False
        output = self.output_config or OutputOptions()
        return {
            "messages": messages,
            "continue_final_message": continues,
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "reasoning_effort": output.effort,
            "response_format": output.format and ResponseFormat("json_schema", schema=output.format.schema),
            **self._tool_fields(),
            **self._thinking_fields(),
        }

    def _tool_fields(self) -> Json:
        tools = (read_typed(each, {"custom": ClientTool}, f"tools[{i}]", "custom") for i, each in enumerate(self.tools))
        choice = self.tool_choice or ToolChoice()
        choices = {"any": "required", "tool": NamedTool(FunctionName(choice.name))}
        return {
            "tools": [tool.as_function() for tool in tools],
            "tool_choice": choices.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }

    def _thinking_fields(self) -> Json:
        if self.thinking is None:
            return {}
        variables = thinking_variables(self.thinking.type != "disabled") | (self.chat_template_kwargs or {})
        fields: Json = {"chat_template_kwargs": variables}
        # Enforcing a budget slows every step. Claude Code sends max_tokens - 1, which leaves no room for an answer.
        budget = self.thinking.budget_tokens
        if budget is not None and (self.max_tokens is None or budget + 1 < self.max_tokens):
            fields["thinking_token_budget"] = budget
        return fields


def signature(hidden_reasoning: str) -> str:
    """Clients send it back unchanged, so it can carry the reasoning that `display: "omitted"` hides."""
    return SIGNATURE_PREFIX + base64.b64encode(hidden_reasoning.encode()).decode()


def _messages(message: InputMessage, where: str) -> Iterator[Json]:
    if message.role == "system":
        yield from _system_messages(message.content, where)
        return
    content = [{"type": "text", "text": message.content}] if isinstance(message.content, str) else message.content
    turn, has_results = AssistantTurn(), False
    user_parts: list[str | Json] = []
    for index, given in enumerate(content):
        match block := read_typed(given, BLOCKS[message.role], f"{where}[{index}]"):
            case TextBlock():
                (turn.texts if message.role == "assistant" else user_parts).append(block.text)
            case ImageBlock():
                user_parts.append(block.as_part())
            case ThinkingBlock():
                turn.reasoning += filter(None, [block.thinking or _hidden_reasoning(block, f"{where}[{index}]")])
            case ToolUseBlock():
                turn.add_call(block.id, block.name, block.input)
            case ToolResultBlock():  # in a chat, results come straight after their calls
                result = chat_content(_result_parts(block, f"{where}[{index}].content"))
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": result}
                has_results = True
    if message.role == "assistant":
        yield turn.message()
    elif user_parts or not has_results:
        yield {"role": "user", "content": chat_content(user_parts)}


def _result_parts(result: ToolResultBlock, where: str) -> list[str | Json]:
    given = [{"type": "text", "text": result.content}] if isinstance(result.content, str) else result.content
    blocks = (read_typed(block, RESULT_BLOCKS, f"{where}[{index}]") for index, block in enumerate(given))
    parts = [block.as_part() if isinstance(block, ImageBlock) else block.text for block in blocks]
    if result.is_error:
        parts.insert(0, f"Error: {parts.pop(0) if parts and isinstance(parts[0], str) else ''}")
    return parts


def _system_messages(content: Content, where: str) -> Iterator[Json]:
    texts = (text.partition("\n")[2] if text.startswith(BILLING_HEADER) else text for text in _texts(content, where))
    if text := "\n".join(filter(None, texts)):
        yield {"role": "system", "content": text}


def _texts(content: Content, where: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [read_typed(block, {"text": TextBlock}, f"{where}[{index}]").text for index, block in enumerate(content)]


def _hidden_reasoning(block: ThinkingBlock, where: str) -> str:
    if not block.signature.startswith(SIGNATURE_PREFIX):
        return ""
    try:
        return base64.b64decode(block.signature.removeprefix(SIGNATURE_PREFIX), validate=True).decode()
    except ValueError:
        raise InputError(f"The signature of {where} has been changed. Send it back as it came.", "messages") from None
