"""Checks a conversation in OpenAI's format, and reads each message's content as one text."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from crosswind.errors import InputError
from crosswind.text.media.parts import IMAGE_TYPES, MARKER, ImageInput, mark_image

Message = Mapping[str, Any]
Conversation = list[dict[str, Any]]
"""Each message has a `role`, and a `content` that is a string. `tool_calls` is absent or not empty."""


def read_messages(messages: Sequence[Any], images: list[ImageInput]) -> Conversation:
    """Each image is appended to `images`, and leaves a marker in its message's text."""
    conversation: Conversation = []
    awaited_id = None
    for index, given in enumerate(messages):
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
            raise InputError(f"Message {index} must be a dict with a 'role' and a 'content'.", "messages")
        if given.get("audio"):
            raise InputError(f"Message {index} has audio, but Crosswind takes only text and images.", "messages")
        # Templates test whether a key such as tool_calls is present, not whether it is null.
        message = {key: value for key, value in given.items() if value is not None}
        message["content"] = _marked_text(given, index, images)
        if message["role"] == "function" and awaited_id:
            message |= {"role": "tool", "tool_call_id": awaited_id}
        calls = message.pop("tool_calls", [])
        awaited_id = None
        if not calls and (function := message.pop("function_call", None)):  # OpenAI's older format has no ids
            awaited_id = f"call_{index}"
            calls = [{"id": awaited_id, "type": "function", "function": function}]
        if calls:
            message["tool_calls"] = _read_calls(calls, index)
        conversation.append(message)
    return conversation


def content_text(message: Message) -> str:
    """The content's texts and any `refusal`, as one string. The message has passed `read_messages`."""
    return MARKER.sub("", _marked_text(message, 0, []))


def has_images(messages: Any) -> bool:
    """`messages` may be malformed."""
    listed = messages if isinstance(messages, list | tuple) else ()
    contents = (message.get("content") for message in listed if isinstance(message, Mapping))
    return any(_is_image(part) for content in contents if isinstance(content, list | tuple) for part in content)


def function_of(call: Message) -> Message:
    """transformers' templates also accept a call that has its name and arguments at the top level."""
    return call.get("function", call)


def _read_calls(calls: Any, index: int) -> list[Message]:
    if isinstance(calls, list | tuple) and all(isinstance(call, Mapping) for call in calls):
        functions = [_custom_as_function(call) if isinstance(call.get("custom"), Mapping) else call for call in calls]
        if all(isinstance(function_of(call), Mapping) for call in functions):
            return functions
    wanted = '[{"id": ..., "type": "function", "function": {"name": ..., "arguments": ...}}]'
    raise InputError(f"The tool_calls of message {index} must be a list such as {wanted}.", "messages")


def _custom_as_function(call: Message) -> Message:
    function = {"name": call["custom"].get("name"), "arguments": {"input": call["custom"].get("input")}}
    return {"id": call.get("id"), "type": "function", "function": function}


def _marked_text(message: Message, index: int, images: list[ImageInput]) -> str:
    """A line break goes between two texts. Nothing goes around an image, since that is for the template to decide."""
    content = message.get("content")
    if not isinstance(content, str | list | tuple | None):
        raise InputError(f"The content of message {index} must be a string or a list of parts.", "messages")
    parts: list[Any] = [content] if content and isinstance(content, str) else list(content or ())
    if message.get("refusal") and message["refusal"] != content:
        parts.append({"type": "refusal", "refusal": message["refusal"]})
    return "".join(
        "".join(mark_image(part, index, images) for part in group)
        if are_images
        else "\n".join(_part_text(part, index) for part in group)
        for are_images, group in groupby(parts, _is_image)
    )


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES


def _part_text(part: Any, index: int) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
    if kind not in ("text", "input_text", "output_text", "refusal"):
        raise InputError(
            f"Message {index} has a part of type {kind!r:.80}, but Crosswind takes only text and images.", "messages"
        )
    value = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(value, str):
        raise InputError(f"Message {index} has a part of type {kind!r} that holds no string.", "messages")
    return value
