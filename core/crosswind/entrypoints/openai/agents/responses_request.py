"""The body of `/v1/responses`, and its translation into a chat request."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, Literal

from msgspec import Struct, field

from crosswind.entrypoints.openai.agents import responses_tools
from crosswind.entrypoints.openai.agents.responses_tools import CUSTOM_INPUT, OfferedTool, function_name
from crosswind.entrypoints.openai.agents.translation import (
    CHAT_ONLY,
    AssistantTurn,
    Content,
    TranslatedRequest,
    chat_content,
    image_part,
    read_typed,
)
from crosswind.entrypoints.openai.protocol import ResponseFormat
from crosswind.entrypoints.openai.response_builder import Json
from crosswind.entrypoints.openai.unsupported import Unsupported
from crosswind.errors import InputError


class TextPart(Struct):
    text: str


class RefusalPart(Struct, rename={"text": "refusal"}):
    text: str


class ImagePart(Struct):
    image_url: str | None = None
    detail: str | None = None


class MessageItem(Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class ReasoningItem(Struct):
    """Its `encrypted_content` is skipped, because only the provider that wrote it can read it."""

    content: list[TextPart] = []
    summary: list[TextPart] = []


class FunctionCallItem(Struct):
    call_id: str
    name: str
    arguments: str
    namespace: str = ""


class CustomCallItem(Struct):
    call_id: str
    name: str
    input: str
    namespace: str = ""


class CallOutputItem(Struct):
    call_id: str
    output: Content


ITEMS: dict[str, type[Struct]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCallItem,
    "function_call_output": CallOutputItem,
    "custom_tool_call": CustomCallItem,
    "custom_tool_call_output": CallOutputItem,
}
PARTS: dict[str, type[TextPart | RefusalPart]] = {
    "input_text": TextPart,
    "output_text": TextPart,
    "text": TextPart,
    "refusal": RefusalPart,
}
INPUT_PARTS: dict[str, type[TextPart | RefusalPart | ImagePart]] = {**PARTS, "input_image": ImagePart}


class ReasoningOptions(Struct):
    effort: str | None = None
    mode: Literal["standard"] | None = None
    context: Literal["auto"] | None = None  # the chat template decides which earlier reasoning it shows


class TextOptions(Struct):
    format: dict[str, Any] | None = None


class ResponsesRequest(TranslatedRequest, kw_only=True):
    """Reply to a conversation, in OpenAI's Responses API. Nothing is stored, so `input` is the whole conversation."""

    unsupported: ClassVar[Unsupported] = CHAT_ONLY | {
        "previous_response_id": ("stored responses (send the whole conversation as input)", ()),
        "conversation": ("stored conversations (send the whole conversation as input)", ()),
        "prompt": ("stored prompts (send instructions)", ()),
        "background": ("responses in the background", (False,)),
        "background_options": ("responses in the background", ({},)),
        "context_management": ("compacting a conversation in the server", ([],)),
        "truncation": ("dropping items that do not fit the context", ("disabled",)),
        "top_logprobs": ("logprobs on this route (use /v1/chat/completions)", (0,)),
    }
    field_names: ClassVar[Mapping[str, str]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
    }

    input: Content
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    include: list[str] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def offered_tools(self) -> list[OfferedTool]:
        return list(responses_tools.read_tools(self.tools))

    def chat_fields(self) -> Json:
        if "message.output_text.logprobs" in self.include:  # every other value is for items that are never written
            raise InputError("This route gives no logprobs. Leave them out of include.", "include")
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        choice = self.tool_choice
        return {
            "messages": [*system, *_messages(items)],
            "max_tokens": self.max_output_tokens,
            "tools": [tool.function for tool in self.offered_tools],
            "tool_choice": choice if isinstance(choice, str) else responses_tools.read_tool_choice(choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "response_format": _response_format(self.text.format) if self.text and self.text.format else None,
        }


def _messages(items: list[Json]) -> Iterator[Json]:
    """Neighbouring reasoning, texts and calls of the assistant are one message."""
    turn = AssistantTurn()
    for index, given in enumerate(items):
        where, message = f"input[{index}]", None
        match item := read_typed(given, ITEMS, where, "message"):
            case MessageItem(role="assistant"):
                turn.texts.append(_text(item.content, f"{where}.content"))
            case MessageItem():
                message = {"role": item.role, "content": _content(item.content, f"{where}.content")}
            case ReasoningItem():
                turn.reasoning += [part.text for part in item.content or item.summary]
            case FunctionCallItem():
                turn.add_call(item.call_id, function_name(item.namespace, item.name), item.arguments)
            case CustomCallItem():
                turn.add_call(item.call_id, function_name(item.namespace, item.name), {CUSTOM_INPUT: item.input})
            case CallOutputItem():
                content = _content(item.output, f"{where}.output")
                message = {"role": "tool", "tool_call_id": item.call_id, "content": content}
        if (message or index == len(items) - 1) and turn != AssistantTurn():
            yield turn.message()
            turn = AssistantTurn()
        if message:
            yield message


def _text(content: Content, where: str) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(read_typed(part, PARTS, f"{where}[{index}]").text for index, part in enumerate(content))


def _content(content: Content, where: str) -> str | list[str | Json]:
    if isinstance(content, str):
        return content
    return chat_content([_chat_part(part, f"{where}[{index}]") for index, part in enumerate(content)])


def _chat_part(given: Json, where: str) -> str | Json:
    part = read_typed(given, INPUT_PARTS, where)
    if not isinstance(part, ImagePart):
        return part.text
    if not part.image_url:
        raise InputError(f"{where} is an input_image with no image_url. Crosswind stores no files.", "input")
    return image_part(part.image_url, part.detail)


def _response_format(given: Json) -> ResponseFormat:
    formats = dict.fromkeys(("text", "json_object", "json_schema"), ResponseFormat)
    response_format = read_typed(given, formats, "text.format")
    if response_format.type == "json_schema" and response_format.schema is None:
        raise InputError('A text.format of type "json_schema" needs a "schema".', "text.format")
    return response_format
