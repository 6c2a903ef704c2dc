"""A row of the input, whatever file it came from."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
Cells = dict[str, Any]


class Row(NamedTuple):
    number: int
    """From 0. Blank lines and the header do not count, so it does not depend on how the file was saved."""
    place: str
    """Where a person finds it, such as "Line 7"."""
    cells: Cells
    """Values that JSON can hold, under the file's own column names."""
    problem: str | None = None
    """Why it fails without being run. One that could not be read has no cells."""


Entry = tuple[int, Cells | str]
"""What a reader yields: a line number, and that row's cells or its problem."""

UNDECODABLE = "It has bytes that are not text in the file's encoding."
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


def is_undecodable(text: str) -> bool:
    """Files are read with `surrogateescape`, so that a stray byte costs only its row."""
    return not text.isascii() and _ESCAPED_BYTE.search(text) is not None


@functools.lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """Columns are matched whatever their letter case and spacing: " Max Tokens" is max_tokens."""
    return re.sub(r"[\s_-]+", "_", column.strip().casefold())


def in_groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    unread = iter(items)
    while group := list(itertools.islice(unread, size)):
        yield group


def listed(columns: Iterable[str]) -> str:
    return f"{', '.join(map(repr, columns)):.300}"
