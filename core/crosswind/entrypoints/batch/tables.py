"""CSV and TSV as spreadsheets and people save them. Every cell stays text."""

import csv
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from crosswind.entrypoints.batch.rows import (
    UNDECODABLE,
    Cells,
    RawRow,
    format_names,
    is_undecodable,
    normalize_name,
    with_raw_text,
)

Line = tuple[int, str]

DELIMITERS = ",;\t|"
NO_DELIMITER = "\ud800"  # occurs in no decoded text; used for a table of one column, where a comma is text
HEADER_WITHIN_LINES = 100
MAX_CELL_LENGTH = 1 << 24  # characters; also how far an unclosed quote is followed


def read_table(lines: Iterator[Line], required: Sequence[Sequence[str]]) -> Iterator[RawRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_LENGTH))
    top = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    if not any(line.strip() for _, line in top):
        return
    index, dialect = _find_header([line for _, line in top], required)
    buffer = _LineBuffer(itertools.chain(top[index:], lines))
    header = next(csv.reader(buffer, **dialect))
    if is_undecodable("".join(header)):
        raise UnicodeError
    columns = _columns(header, required)
    reader = csv.reader(buffer, strict=True, **dialect)
    while True:
        buffer.taken.clear()
        error = None
        try:
            values = next(reader)
        except StopIteration:
            return
        except csv.Error:
            # An unclosed quote made the reader consume the following lines. They are read again as rows.
            buffer.put_back_all_but_first()
            values = buffer.taken[0][1].removesuffix("\n").split(dialect["delimiter"])
            if dialect["delimiter"] not in ("\t", NO_DELIMITER):  # these are often written with no quoting at all
                error = 'Its quotes do not pair up. Within a quoted cell, write a quote as "".'
        if error or any(value.strip() for value in values):
            content = error or _cells(columns, values)
            if isinstance(content, str):
                content = with_raw_text(content, "".join(line for _, line in buffer.taken))
            yield buffer.taken[0][0], content


class _LineBuffer:
    """Feeds a `csv.reader`, and remembers the lines of the last record so that they can be read again."""

    def __init__(self, lines: Iterator[Line]) -> None:
        self.taken: list[Line] = []
        self._lines = lines
        self._put_back: deque[Line] = deque()

    def __iter__(self) -> "_LineBuffer":
        return self

    def __next__(self) -> str:
        if self._put_back and self.taken:  # another open quote would fail the same way, and make reading quadratic
            raise StopIteration
        line = self._put_back.popleft() if self._put_back else next(self._lines)
        self.taken.append(line)
        return line[1]

    def put_back_all_but_first(self) -> None:
        self._put_back.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]


def _find_header(lines: list[str], required: Sequence[Sequence[str]]) -> tuple[int, dict[str, Any]]:
    """The index of the first line that has the required columns, and its CSV dialect. A title may precede it."""
    groups = [set(map(normalize_name, columns)) for columns in required]
    for index in range(len(lines)):
        for delimiter in DELIMITERS:
            try:
                names = next(csv.reader(lines[index:], delimiter=delimiter, skipinitialspace=True))
            except csv.Error:
                continue
            if any(group.issubset(map(normalize_name, names)) for group in groups):
                if len(names) == 1:
                    return index, {"delimiter": NO_DELIMITER}
                is_padded = names != next(csv.reader(lines[index:], delimiter=delimiter))
                return index, {"delimiter": delimiter, "skipinitialspace": is_padded}
    if any(map(is_undecodable, lines)):
        raise UnicodeError
    expected = " or ".join(map(format_names, required))
    first = next(line.strip() for line in lines if line.strip())
    raise ValueError(
        f"No line near the top is a header with {expected}. The first is {first!r:.200}. "
        "Name the prompt's column with --prompt-column or --template. For a prompt on each line, pass --format lines."
    )


def _columns(header: list[str], required: Sequence[Sequence[str]]) -> list[str]:
    """A repeated name gets its position as a suffix, so that no cell is lost. An empty name stays empty."""
    needed = {normalize_name(name) for columns in required for name in columns}
    columns: list[str] = []
    for position, name in enumerate(map(str.strip, header), 1):
        if name and name in columns and normalize_name(name) in needed:
            raise ValueError(f"Its header has two columns named {name!r}. Rename one.")
        columns.append(_unique(f"{name}_{position}", [*header, *columns]) if name and name in columns else name)
    return columns


def _cells(columns: list[str], values: list[str]) -> Cells | str:
    if is_undecodable("".join(values)):
        return UNDECODABLE
    if any(value.strip() for value in values[len(columns) :]):
        return f"It has {len(values)} cells, but the header has {len(columns)}. Quote a cell that holds the delimiter."
    pairs = enumerate(itertools.zip_longest(columns, values[: len(columns)], fillvalue=""), 1)
    return {name or _unique(f"column_{position}", columns): value for position, (name, value) in pairs if name or value}


def _unique(name: str, taken: list[str]) -> str:
    return _unique(f"{name}_", taken) if name in taken else name
