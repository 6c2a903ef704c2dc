"""Receives a request's body and parses it into one of the structs of `protocol`, within the server's limits."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec
import numpy as np
from starlette.requests import Request

from crosswind.entrypoints.openai.errors import ApiError
from crosswind.entrypoints.openai.protocol import RequestBody

B = TypeVar("B", bound=RequestBody)

FIELD_IN_MESSAGE = re.compile(r"`\$\.(\w+)|^Object missing required field `(\w+)`$")
LIST_IN_LIST, OTHER_ITEM_AFTER_LIST = re.compile(rb"\[\s*\["), re.compile(rb"\]\s*,\s*[^\s\[]")
NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:,'))
# The parser holds the GIL, so every stream pauses while it runs. These limits keep that below 0.2 s.
MAX_JSON_NODES = 300_000
"""Lists, objects and keys."""
MAX_JSON_STRINGS = 400_000


async def read_bytes(request: Request, limit: int) -> bytes:
    too_large = f"The request is larger than {limit:,} bytes (--max-body-bytes)."
    if int(request.headers.get("content-length", 0)) > limit:
        raise ApiError(413, too_large)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise ApiError(413, too_large)
    return bytes(body)


def parse_body(data: bytes, body_type: type[B], max_depth: int) -> B:
    is_large = len(data) > MAX_JSON_NODES
    needs_check = is_large or data.count(b"[") + data.count(b"{") > max_depth
    if needs_check and _check_size([data], body_type.max_json_values) > max_depth:
        raise _malformed(f"The JSON is nested more than {max_depth} deep (--max-json-depth).")
    try:
        given = _decode_in_steps(data) if is_large else msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _malformed(f"The body must be a JSON object. {error}.") from None
    fields = {name: value for name, value in given.items() if value is not None}
    _refuse_unsupported(fields, body_type)
    if is_large:
        _check_size((text.encode() for text in _embedded_json(fields)), MAX_JSON_NODES)
    try:
        return msgspec.convert(fields, body_type, strict=False)  # as in vLLM, 16.0 and "16" are 16
    except msgspec.ValidationError as error:
        match = FIELD_IN_MESSAGE.search(str(error))
        raise _malformed(f"{error}.", match and (match[1] or match[2])) from None


def _decode_in_steps(data: bytes) -> dict[str, Any]:
    """Decodes a list of lists, such as many prompts' token ids, item by item, so that other threads can run between."""
    decode, fields = msgspec.json.decode, {}
    for name, raw in decode(data, type=dict[str, msgspec.Raw]).items():
        holds_only_lists = LIST_IN_LIST.match(raw) and not OTHER_ITEM_AFTER_LIST.search(raw)
        fields[name] = (
            [decode(item) for item in decode(raw, type=list[msgspec.Raw])] if holds_only_lists else decode(raw)
        )
    return fields


def _refuse_unsupported(fields: dict[str, Any], body_type: type[RequestBody]) -> None:
    for name in sorted(fields.keys() - body_type.__struct_fields__):
        feature, harmless = body_type.unsupported.get(name, ("", ()))
        if name.startswith("guided_"):
            feature = "this kind of structured output"
        if feature and fields[name] not in harmless:
            raise ApiError(400, f"Crosswind does not support {feature}. Leave {name:.80} out.", name[:80])


def _embedded_json(fields: dict[str, Any]) -> Iterator[str]:
    """The strings in the body that are parsed as JSON later: schemas, and the arguments of tool calls."""
    found = [fields.get("guided_json"), _field(fields.get("structured_outputs"), "json")]
    for message in _list(fields.get("messages")):
        for call in [_field(message, "function_call"), *_list(_field(message, "tool_calls"))]:
            found.append(_field(_field(call, "function") or call, "arguments"))
    found += (_field(item, "arguments") for item in _list(fields.get("input")) if isinstance(item, dict))
    return (value for value in found if isinstance(value, str))


def _field(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _check_size(texts: Iterable[bytes], max_values: int) -> int:
    """Checks JSON texts together before parsing, from the punctuation outside strings. Returns the greatest depth."""
    nodes = strings = values = depth = 0
    for text in texts:
        unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        marks = np.frombuffer(unescaped.translate(None, NOT_STRUCTURE), np.uint8)
        quotes = marks == ord('"')
        marks = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
        opening, closing = ((marks == ord(bracket)) | (marks == ord(brace)) for bracket, brace in ("[{", "]}"))
        nodes += int(max(np.count_nonzero(opening), np.count_nonzero(closing)) + np.count_nonzero(marks == ord(":")))
        strings += int(np.count_nonzero(quotes)) // 2
        values += int(np.count_nonzero(marks == ord(",")))
        for count, limit, what in (
            (nodes, MAX_JSON_NODES, "lists, objects and keys"),
            (strings, MAX_JSON_STRINGS, "strings"),
            (values, max_values, "values"),
        ):
            if count > limit:
                raise _malformed(f"The JSON has more than {limit:,} {what}. Send smaller requests.")
        depths = np.cumsum(opening.view(np.int8) - closing.view(np.int8), dtype=np.int32)
        depth = max(depth, int(depths.max(initial=0)))
    return depth


def _malformed(message: str, field: str | None = None) -> ApiError:
    """vLLM reports bad JSON and wrong types with this `param` and `type`."""
    return ApiError(400, message, f"body.{field}" if field else "body", "Bad Request")
