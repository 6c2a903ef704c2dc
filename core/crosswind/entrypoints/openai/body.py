"""From a request's bytes to one of the structs of `protocol`, within the server's limits."""

import re
from typing import Any, TypeVar

import msgspec
import numpy as np
from starlette.requests import ClientDisconnect, Request

from crosswind.entrypoints.openai.errors import CLIENT_LEFT, ApiError
from crosswind.entrypoints.openai.protocol import UNSUPPORTED, Body

B = TypeVar("B", bound=Body)

FIELD_IN_MESSAGE = re.compile(r"`\$\.(\w+)|^Object missing required field `(\w+)`$")
NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:'))
MOST_PARTS = 300_000
"""Of lists, objects and keys. The parser holds the GIL, and millions of these would stop every stream for seconds."""


async def read_bytes(request: Request, limit: int) -> bytes:
    too_large = f"The request is larger than {limit:,} bytes (--max-body-bytes)."
    if int(request.headers.get("content-length", 0)) > limit:
        raise ApiError(413, too_large)
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                raise ApiError(413, too_large)
    except ClientDisconnect:
        raise ApiError(CLIENT_LEFT, "The client left before its request was whole.") from None
    return bytes(body)


def parse_body(data: bytes, kind: type[B], max_depth: int) -> B:
    if len(data) > MOST_PARTS or data.count(b"[") + data.count(b"{") > max_depth:
        _check_structure(data, max_depth)
    try:
        given = msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _malformed(f"The body must be a JSON object. {error}.") from None
    fields = {name: value for name, value in given.items() if value is not None}
    _refuse_unsupported(fields, kind)
    try:
        return msgspec.convert(fields, kind, strict=False)  # as in vLLM, 16.0 and "16" are 16
    except msgspec.ValidationError as error:
        match = FIELD_IN_MESSAGE.search(str(error))
        raise _malformed(f"{error}.", match and (match[1] or match[2])) from None


def _refuse_unsupported(fields: dict[str, Any], kind: type[Body]) -> None:
    for name in sorted(fields.keys() - kind.__struct_fields__):
        value = fields[name]
        feature, idle = ("this kind of form", ()) if name.startswith("guided_") else UNSUPPORTED.get(name, ("", ()))
        if feature and value not in idle:
            raise ApiError(400, f"Crosswind does not support {feature}. Leave {name:.80} out.", name[:80])


def _check_structure(data: bytes, max_depth: int) -> None:
    """Without parsing, from the brackets and colons that stand outside strings."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    closing = (marks == ord("]")) | (marks == ord("}"))
    if np.count_nonzero(~closing) > MOST_PARTS:
        raise _malformed(f"The JSON has more than {MOST_PARTS:,} lists, objects and keys. Send smaller requests.")
    depths = np.cumsum(np.where(closing, np.int8(-1), marks != ord(":")), dtype=np.int32)
    if depths.max(initial=0) > max_depth:
        raise _malformed(f"The JSON is nested more than {max_depth} deep (--max-json-depth).")


def _malformed(message: str, field: str | None = None) -> ApiError:
    """vLLM marks a fault of form in this way."""
    return ApiError(400, message, f"body.{field}" if field else "body", "Bad Request")
