"""CSV and TSV as spreadsheets and people save them. Every cell stays text."""

import csv
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from crosswind.entrypoints.batch.rows import UNDECODABLE, Cells, Entry, is_undecodable, listed, plain_name

Line = tuple[int, str]

DELIMITERS = ",;\t|"
NO_DELIMITER = "\ud800"  # in no decoded text; for a table of one column, whose commas are text
HEADER_WITHIN_LINES = 100
LONGEST_CELL = 1 << 24  # characters; also how far an unclosed quote is followed


def read_table(lines: Iterator[Line], wanted: Sequence[Sequence[str]]) -> Iterator[Entry]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    top = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    if not any(line.strip() for _, line in top):
        return
    index, dialect = _find_header([line for _, line in top], wanted)
    feed = _Feed(itertools.chain(top[index:], lines))
    header = next(csv.reader(feed, **dialect))
    if is_undecodable("".join(header)):
        raise UnicodeError
    columns = _columns(header, wanted)
    reader = csv.reader(feed, strict=True, **dialect)
    while True:
        feed.taken.clear()
        problem = None
        try:
            values = next(reader)
        except StopIteration:
            return
        except csv.Error:
            # A quote that is never closed has swallowed the rows after it. They get their own turn.
            feed.put_back_all_but_first()
            values = feed.taken[0][1].removesuffix("\n").split(dialect["delimiter"])
            if dialect["delimiter"] not in ("\t", NO_DELIMITER):  # these are often written with no quoting at all
                problem = 'Its quotes do not pair up. Within a quoted cell, write a quote as "".'
        if problem or any(value.strip() for value in values):
            yield feed.taken[0][0], problem or _cells(columns, values)


class _Feed:
    """The lines for a `csv.reader`. It knows which of them made the last record."""

    def __init__(self, lines: Iterator[Line]) -> None:
        self.taken: list[Line] = []
        self._lines = lines
        self._again: deque[Line] = deque()

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> str:
        if self._again and self.taken:  # within a quote on a line that was put back, it would fail as the last one did
            raise StopIteration
        line = self._again.popleft() if self._again else next(self._lines)
        self.taken.append(line)
        return line[1]

    def put_back_all_but_first(self) -> None:
        self._again.extendleft(reversed(self.taken[1:]))


def _find_header(lines: list[str], wanted: Sequence[Sequence[str]]) -> tuple[int, dict[str, Any]]:
    """The first line that has the wanted columns under some delimiter, and how to read it. A title may come before."""
    needs = [set(map(plain_name, columns)) for columns in wanted]
    for index in range(len(lines)):
        for delimiter in DELIMITERS:
            try:
                names = next(csv.reader(lines[index:], delimiter=delimiter, skipinitialspace=True))
            except csv.Error:
                continue
            if any(need.issubset(map(plain_name, names)) for need in needs):
                if len(names) == 1:
                    return index, {"delimiter": NO_DELIMITER}
                is_padded = names != next(csv.reader(lines[index:], delimiter=delimiter))
                return index, {"delimiter": delimiter, "skipinitialspace": is_padded}
    if any(map(is_undecodable, lines)):
        raise UnicodeError
    first = next(line.strip() for line in lines if line.strip())
    raise ValueError(
        f"No line near the top is a header with {' or '.join(map(listed, wanted))}. The first is {first!r:.200}. "
        "Name the prompt's column with --prompt-column or --template. For a prompt on each line, pass --format lines."
    )


def _columns(header: list[str], wanted: Sequence[Sequence[str]]) -> list[str]:
    """A name that is repeated gets its position, so that no cell is lost. An empty one stays empty."""
    needed = {plain_name(name) for columns in wanted for name in columns}
    columns: list[str] = []
    for position, name in enumerate(map(str.strip, header), 1):
        if name and name in columns and plain_name(name) in needed:
            raise ValueError(f"Its header has two columns named {name!r}. Rename one.")
        columns.append(_unused(f"{name}_{position}", [*header, *columns]) if name and name in columns else name)
    return columns


def _cells(columns: list[str], values: list[str]) -> Cells | str:
    if is_undecodable("".join(values)):
        return UNDECODABLE
    if any(value.strip() for value in values[len(columns) :]):
        return f"It has {len(values)} cells, but the header has {len(columns)}. Quote a cell that holds the delimiter."
    pairs = enumerate(itertools.zip_longest(columns, values[: len(columns)], fillvalue=""), 1)
    return {name or _unused(f"column_{position}", columns): value for position, (name, value) in pairs if name or value}


def _unused(name: str, taken: list[str]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name
