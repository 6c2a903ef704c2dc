"""The input file, which gives the same rows each time that it is read, or an error."""

import codecs
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import msgspec

from crosswind.entrypoints.batch.digests import file_digest
from crosswind.entrypoints.batch.json_text import from_json
from crosswind.entrypoints.batch.rows import (
    UNDECODABLE,
    Cells,
    InputRow,
    RawRow,
    is_undecodable,
    printable,
    with_raw_text,
)
from crosswind.entrypoints.batch.snapshot import FileChangedError, FileSnapshot
from crosswind.entrypoints.batch.store import START_OVER
from crosswind.entrypoints.batch.tables import Line, read_table
from crosswind.log import logger

FORMATS = {
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "parquet": (".parquet", ".pq"),
    "lines": (".txt",),
}
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it begins
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
GZIP = b"\x1f\x8b"
UNSUPPORTED_FILES = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "is a workbook or a zip archive. Save the sheet as CSV, or unpack it.",
    rb"BZh\d1AY&SY|\xfd7zXZ|\x28\xb5\x2f\xfd": "is compressed, but not with gzip. Unpack it.",
}
"""The keys match the first bytes of the file."""
JSON_DOCUMENT = re.compile(r"\s*([\[{]\s*$|\[\s*{)")  # how an array, or an indented object, begins
ENCODING_REMEDY = "Name its encoding, as in --encoding gbk, cp1252 or utf-16-le, or save it as UTF-8."
PARQUET_ROWS = 64  # converted at a time; the conversion holds the GIL, which stalls the engine's thread


class InputFile:
    def __init__(self, path: Path, format: str | None, encoding: str | None, required: Sequence[Sequence[str]]) -> None:
        """A table's header is the first line that has all the columns of one of the `required` groups."""
        if not path.is_file():
            why = "is not a regular file, and a job must read it twice" if path.exists() else "does not exist"
            raise ValueError(f"The input {path} {why}.")
        self._changed_message = (
            f"The job stopped because the input changed. The output holds only rows of the earlier {path}. "
            f"To resume, restore that content. {START_OVER}"
        )
        self._snapshot = FileSnapshot(path, self._changed_message)
        self.digest = self._snapshot.digest
        with self._snapshot.open() as file:
            start = file.read(16)
        for mark, why in UNSUPPORTED_FILES.items():
            if re.match(mark, start):
                raise ValueError(f"{path} {why}")
        try:
            "".encode(encoding := encoding or "utf-8")
        except LookupError:
            raise ValueError(f"There is no text encoding {encoding!r}. Try gbk, cp1252 or utf-16-le.") from None
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        format = format or next((name for name, suffixes in FORMATS.items() if suffix in suffixes), None)
        if format is None:
            raise ValueError(f"The name of {path} does not show its format. Pass --format: {', '.join(FORMATS)}.")
        self.path, self.format, self.encoding = path, format, codecs.lookup(encoding).name
        self.required_columns = required
        self._gzipped = start.startswith(GZIP)

    def check_unchanged(self) -> None:
        """The rows come from a snapshot, which misses a change to a part that was read already, or to a new file."""
        if not self.path.exists():
            logger.warning("The input %s was moved or deleted while the job ran. All its rows were read.", self.path)
        elif file_digest(self.path) != self.digest:
            raise FileChangedError(self.path, self._changed_message)

    def __iter__(self) -> Iterator[InputRow]:
        unit = "Row" if self.format == "parquet" else "Line"
        for number, (line, content) in enumerate(self._parse()):
            cells, error = ({}, content) if isinstance(content, str) else (content, None)
            yield InputRow(number, f"{unit} {line}", cells, error)

    def _parse(self) -> Iterator[RawRow]:
        try:
            with self._snapshot.open() as stored:
                file: Any = gzip.open(stored) if self._gzipped else stored  # noqa: SIM115
                if self.format == "parquet":
                    yield from _read_parquet(file)
                elif self.format == "jsonl":
                    yield from _read_json_lines(self._lines(file))
                elif self.format == "lines":
                    yield from _read_plain_lines(self._lines(file), self.required_columns[0][0])
                else:
                    yield from read_table(self._lines(file), self.required_columns)
        except UnicodeError:
            raise ValueError(f"{self.path} is in another encoding, or is cut short. {ENCODING_REMEDY}") from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{self.path} is damaged or incomplete ({error}). Copy it again.") from None
        except ValueError as error:
            raise ValueError(f"{self.path}: {error}") from None

    def _lines(self, file: Any) -> Iterator[Line]:
        """Only CR and LF end a line. `str.splitlines` would also break at characters such as U+2028."""
        start = file.peek(4096)[:4096]
        encoding = next((name for mark, name in BYTE_ORDER_MARKS.items() if start.startswith(mark)), self.encoding)
        if encoding == "utf-8" and start.count(0) > len(start) // 8:
            raise UnicodeError
        with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
            for number, line in enumerate(text, 1):
                yield number, line.removeprefix("\ufeff")  # on any line, because files may be joined with cat


def _read_plain_lines(lines: Iterable[Line], column: str) -> Iterator[RawRow]:
    for number, line in lines:
        if line.strip():
            cells = {column: line.removesuffix("\n")}
            yield number, with_raw_text(UNDECODABLE, line) if is_undecodable(line) else cells


def _read_json_lines(lines: Iterable[Line]) -> Iterator[RawRow]:
    non_blank = ((number, line) for number, line in lines if line.strip())
    first = list(itertools.islice(non_blank, 1))
    if first and JSON_DOCUMENT.match(first[0][1]):
        raise ValueError("It is one JSON document, but a job needs an object on each line. `jq -c '.[]'` makes that.")
    for number, line in itertools.chain(first, non_blank):
        content = _json_cells(line)
        yield number, with_raw_text(content, line) if isinstance(content, str) else content


def _json_cells(line: str) -> Cells | str:
    if is_undecodable(line):
        return UNDECODABLE
    try:
        value = from_json(line.strip())
    except ValueError as error:
        return f"It {error}."
    return value if isinstance(value, dict) else 'It is not a JSON object, such as {"prompt": "Hi"}.'


def _read_parquet(file: IO[bytes]) -> Iterator[RawRow]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ValueError("Reading Parquet needs pyarrow: pip install pyarrow.") from None

    try:  # without the buffer, pyarrow reads a whole row group, and that may be the whole file
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(PARQUET_ROWS, use_threads=False)
        rows = (cells for batch in batches for cells in batch.to_pylist())
        for number, cells in enumerate(rows, 1):
            yield number, msgspec.to_builtins(cells, str_keys=True, enc_hook=str)
    except pyarrow.ArrowException as error:
        raise ValueError(f"It cannot be read as Parquet ({printable(str(error))}).") from None
