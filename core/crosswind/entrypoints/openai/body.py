"""Receives a request's body and parses it into one of the structs of `protocol`, within the server's limits."""

import re
from typing import Any, TypeVar

import msgspec
import numpy as np
from starlette.requests import ClientDisconnect, Request

from crosswind.entrypoints.openai.errors import CLIENT_LEFT, ApiError
from crosswind.entrypoints.openai.protocol import UNSUPPORTED, RequestBody

B = TypeVar("B", bound=RequestBody)

FIELD_IN_MESSAGE = re.compile(r"`\$\.(\w+)|^Object missing required field `(\w+)`$")
NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:'))
MAX_JSON_NODES = 300_000
"""Lists, objects and keys. The parser holds the GIL, so millions of these would pause every stream for seconds."""


async def read_bytes(request: Request, limit: int) -> bytes:
    too_large = f"The request is larger than {limit:,} bytes (--max-body-bytes)."
    if int(request.headers.get("content-length", 0)) > limit:
        raise ApiError(413, too_large)
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise ApiError(413, too_large)
    except ClientDisconnect:
        raise ApiError(CLIENT_LEFT, "The client disconnected before it had sent the whole request.") from None
    return bytes(body)


def parse_body(data: bytes, body_type: type[B], max_depth: int) -> B:
    if len(data) > MAX_JSON_NODES or data.count(b"[") + data.count(b"{") > max_depth:
        _check_structure(data, max_depth)
    try:
        given = msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _malformed(f"The body must be a JSON object. {error}.") from None
    fields = {name: value for name, value in given.items() if value is not None}
    _refuse_unsupported(fields, body_type)
    try:
        return msgspec.convert(fields, body_type, strict=False)  # as in vLLM, 16.0 and "16" are 16
    except msgspec.ValidationError as error:
        match = FIELD_IN_MESSAGE.search(str(error))
        raise _malformed(f"{error}.", match and (match[1] or match[2])) from None


def _refuse_unsupported(fields: dict[str, Any], body_type: type[RequestBody]) -> None:
    for name in sorted(fields.keys() - body_type.__struct_fields__):
        value = fields[name]
        feature, harmless = (
            ("this kind of structured output", ()) if name.startswith("guided_") else UNSUPPORTED.get(name, ("", ()))
        )
        if feature and value not in harmless:
            raise ApiError(400, f"Crosswind does not support {feature}. Leave {name:.80} out.", name[:80])


def _check_structure(data: bytes, max_depth: int) -> None:
    """Checks the size and the depth before parsing, by counting the brackets and colons outside strings."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    closing = (marks == ord("]")) | (marks == ord("}"))
    if np.count_nonzero(~closing) > MAX_JSON_NODES:
        raise _malformed(f"The JSON has more than {MAX_JSON_NODES:,} lists, objects and keys. Send smaller requests.")
    depths = np.cumsum(np.where(closing, np.int8(-1), marks != ord(":")), dtype=np.int32)
    if depths.max(initial=0) > max_depth:
        raise _malformed(f"The JSON is nested more than {max_depth} deep (--max-json-depth).")


def _malformed(message: str, field: str | None = None) -> ApiError:
    """vLLM reports bad JSON and wrong types with this `param` and `type`."""
    return ApiError(400, message, f"body.{field}" if field else "body", "Bad Request")
