"""Encodes JSON in small parts, so that a large response neither blocks the event loop nor exists as Python objects."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from msgspec import Raw
from msgspec.json import encode

PLACEHOLDER = b"\0"  # JSON escapes this byte, so it appears nowhere else
PART_BYTES = 1 << 16
MAX_ITEMS_PER_PART = 256


class LazyText:
    """A string that is given in pieces."""

    def __init__(self, pieces: Iterable[str]) -> None:
        self.pieces = pieces


def json_parts(value: Any) -> Iterator[bytes]:
    """Within `value`, an iterator stands for an array. It is consumed only when the output reaches it."""
    return _fill_placeholders(*_encode_with_placeholders(value))


def object_parts(fields: Iterable[tuple[str, Any]]) -> Iterator[bytes]:
    """An object with at least one field. A field is taken from `fields` only after the earlier ones are encoded."""
    separator = b"{"
    for name, value in fields:
        yield b"%b%b:" % (separator, encode(name))
        yield from json_parts(value)
        separator = b","
    yield b"}"


def _encode_with_placeholders(value: Any) -> tuple[bytes, list[Any]]:
    postponed: list[Any] = []

    def postpone(lazy: Any) -> Raw:
        postponed.append(lazy)
        return Raw(PLACEHOLDER)

    return encode(value, enc_hook=postpone), postponed


def _fill_placeholders(data: bytes, postponed: list[Any]) -> Iterator[bytes]:
    *befores, last = data.split(PLACEHOLDER)
    for before, lazy in zip(befores, postponed, strict=True):
        yield before
        yield from _text_parts(lazy) if isinstance(lazy, LazyText) else _array_parts(lazy)
    yield last


def _text_parts(text: LazyText) -> Iterator[bytes]:
    yield b'"'
    yield from (encode(piece)[1:-1] for piece in text.pieces)
    yield b'"'


def _array_parts(items: Iterator[Any]) -> Iterator[bytes]:
    """Items may be numbers or megabytes, so each part's size sets the number of items in the next."""
    separator, count = b"[", 1
    while batch := list(islice(items, count)):
        data, postponed = _encode_with_placeholders(batch)
        yield from _fill_placeholders(separator + data[1:-1], postponed)
        separator, count = b",", min(2 * count, MAX_ITEMS_PER_PART, count * PART_BYTES // len(data) + 1)
    yield b"]" if separator == b"," else b"[]"
