"""What the two protocols share in translating a request into a chat request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import msgspec

from crosswind.entrypoints.openai.protocol import MAX_CHAT_VALUES, ChatRequest, CommonSamplingFields, TranslatedChat
from crosswind.entrypoints.openai.response_builder import Json
from crosswind.entrypoints.openai.unsupported import UNSUPPORTED, Unsupported
from crosswind.errors import InputError

T = TypeVar("T")
Content = str | list[dict[str, Any]]

CHAT_ONLY: Unsupported = UNSUPPORTED | {
    each.name: ("this field of chat completions on this route", (1 if each.name == "n" else each.default,))
    for each in msgspec.structs.fields(ChatRequest)
    if each.name != "stream_options"  # usage is always sent
}
"""A request's own fields are never looked up here, so this refuses only those that its protocol lacks."""


class TranslatedRequest(CommonSamplingFields, kw_only=True, dict=True):
    """The fields here go to the chat request unchanged."""

    max_json_values: ClassVar[int] = MAX_CHAT_VALUES
    field_names: ClassVar[Mapping[str, str]]
    """The protocol's own names for the fields of a chat request, for errors."""

    add_special_tokens: bool = False
    stream: bool = False
    structured_outputs: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None

    @cached_property
    def chat(self) -> TranslatedChat:
        common = {name: getattr(self, name) for name in TranslatedRequest.__struct_fields__}
        return TranslatedChat(**common | self.chat_fields())

    def chat_fields(self) -> Json:
        """The other fields of the chat request."""
        raise NotImplementedError


@dataclass
class AssistantTurn:
    """Both protocols list reasoning, texts and calls one after another, where a chat has one message."""

    reasoning: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        self.calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})

    def message(self) -> Json:
        reasoning, content = "\n".join(self.reasoning) or None, "\n".join(self.texts)
        return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": self.calls}


def read_typed(given: Json, types: Mapping[str, type[T]], where: str, default_type: str | None = None) -> T:
    """Reads an object as the one of `types` that its "type" names. `where` is its position, such as `input[3]`."""
    name, param = given.get("type") or default_type, where.partition("[")[0]
    if not isinstance(name, str) or name not in types:
        message = f"{where} has the type {name!r:.80}, which Crosswind does not support there."
        raise InputError(f"{message} It takes {', '.join(types)}.", param)
    try:
        return msgspec.convert({key: value for key, value in given.items() if value is not None}, types[name])
    except msgspec.ValidationError as error:
        raise InputError(f"{where}: {error}.", param) from None


def function_tool(name: str, description: str, parameters: Json | None, strict: bool) -> Json:
    """A chat's tool. Templates print all of its keys, so the optional ones are left out unless they are set."""
    parameters = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | {"strict": True} if strict else function}


def chat_content(parts: list[str | Json]) -> str | list[str | Json]:
    """One text, unless there are images."""
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def image_part(url: str, detail: str | None = None) -> Json:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
