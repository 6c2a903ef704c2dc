"""A row of the input, in any file format."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
Cells = dict[str, Any]
"""Values that JSON can hold, by the file's own column names."""
RawRow = tuple[int, Cells | str]
"""What a reader yields: a line number, and that row's cells or an error message."""

UNDECODABLE = "It has bytes that are not text in the file's encoding."
MAX_RAW_TEXT = 2000  # characters
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


class InputRow(NamedTuple):
    number: int
    """From 0. Blank lines and the header do not count, so it does not depend on how the file was saved."""
    location: str
    """For error messages, such as "Line 7"."""
    cells: Cells
    error: str | None = None
    """If set, the row fails without being run. A row that could not be read has no cells."""


def with_raw_text(error: str, text: str) -> str:
    """The error of a row that has no cells, with the text from which the user can recognise and repair that row."""
    text = text.removesuffix("\n")
    shown = _ESCAPED_BYTE.sub(lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", text[:MAX_RAW_TEXT])
    return f"{error} Its text: {shown}" + "..." * (len(text) > MAX_RAW_TEXT)


def printable(text: str) -> str:
    """Escapes control characters, so that a row's text cannot send commands to the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def is_undecodable(text: str) -> bool:
    """Files are read with `surrogateescape`, so that an invalid byte fails only its own row."""
    return not text.isascii() and _ESCAPED_BYTE.search(text) is not None


@functools.lru_cache(maxsize=4096)
def normalize_name(column: str) -> str:
    """Columns are matched regardless of letter case and spacing: " Max Tokens" is max_tokens."""
    return re.sub(r"[\s_-]+", "_", column.strip().casefold())


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    unread = iter(items)
    while batch := list(itertools.islice(unread, size)):
        yield batch


def format_names(columns: Iterable[str]) -> str:
    return f"{', '.join(map(repr, columns)):.300}"
