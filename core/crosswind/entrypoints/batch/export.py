"""Copies a finished job's output into a CSV or Parquet table, a part at a time."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from crosswind.entrypoints.batch.json_text import ExactNumber, decode_exactly, to_json
from crosswind.entrypoints.batch.rows import Cells, batched
from crosswind.entrypoints.batch.snapshot import FileSnapshot

FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
"""The beginnings that make a spreadsheet evaluate a cell."""
SIGNED_NUMBER = re.compile(r"\s*[+-](\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
ROW_GROUP_BYTES = 8 << 20  # of the output's JSON


def check_export_path(path: Path, input_path: Path, output: Path) -> None:
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise ValueError(f"--export writes a .csv or a .parquet file, not {path.name}.")
    if path.suffix.lower() == ".parquet" and not find_spec("pyarrow"):
        raise ValueError("Writing Parquet needs pyarrow: pip install pyarrow.")
    if path.is_dir() or not path.resolve().parent.is_dir():
        raise ValueError(f"--export must name a file in a folder that exists, and {path} does not.")
    if path.exists() and any(other.exists() and path.samefile(other) for other in (input_path, output)):
        raise ValueError(f"--export {path} would overwrite the job's input or output. Name another file.")


def export_table(output: FileSnapshot, flatten: Callable[[Cells], Cells], path: Path) -> None:
    """The table appears at `path` only when it is complete."""

    def rows() -> Iterator[Cells]:
        with output.open() as file:
            for line in file:
                yield flatten(decode_exactly(line.decode("utf-8-sig", "surrogatepass")))

    kinds: dict[str, set[str]] = {}
    count = 0
    for row in rows():
        count += 1
        for column, value in row.items():
            kinds.setdefault(column, set()).add(_kind(value))
    target = path.resolve()
    partial = target.with_name(f"{target.name}.partial")
    try:
        if path.suffix.lower() == ".csv":
            _write_csv(partial, list(kinds), rows())
        else:
            _write_parquet(partial, kinds, batched(rows(), max(1, ROW_GROUP_BYTES * count // output.size)))
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _write_csv(path: Path, columns: list[str], rows: Iterable[Cells]) -> None:
    """Excel needs the byte order mark. Where it splits at semicolons, the quotes keep a formula inside its text."""
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow(map(_csv_cell, columns))
        writer.writerows((_csv_cell(row.get(column)) for column in columns) for row in rows)


def _csv_cell(value: Any) -> str:
    text = (_text(value) or "").replace("\0", "\\x00")  # readers of CSV stop at a zero byte
    return f"'{text}" if FORMULA.match(text) and not SIGNED_NUMBER.fullmatch(text) else text


def _write_parquet(path: Path, kinds: dict[str, set[str]], row_groups: Iterable[list[Cells]]) -> None:
    import pyarrow
    import pyarrow.parquet

    def column_type(column: str) -> Any:
        """The first type that holds all the column's values exactly."""
        for allowed, arrow_type in (
            (set(), pyarrow.string()),
            ({"bool"}, pyarrow.bool_()),
            ({"small int", "int"}, pyarrow.int64()),
            ({"small int", "float"}, pyarrow.float64()),
            ({"vector"}, pyarrow.list_(pyarrow.float64())),
        ):
            if kinds[column] - {"null"} <= allowed:
                return arrow_type
        return pyarrow.string()

    schema = pyarrow.schema([(_text(column), column_type(column)) for column in kinds])
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for rows in row_groups:
            arrays = []
            for column, arrow_type in zip(kinds, schema.types, strict=True):
                values = [row.get(column) for row in rows]
                is_text = arrow_type == pyarrow.string()
                arrays.append(pyarrow.array(list(map(_text, values)) if is_text else values, arrow_type))
            writer.write_table(pyarrow.Table.from_arrays(arrays, schema=schema))


def _kind(value: Any) -> str:
    if value is None:
        return "null"
    if type(value) is int and -(2**63) <= value < 2**63:
        return "small int" if abs(value) <= 2**53 else "int"  # a float holds a small one exactly
    if isinstance(value, ExactNumber):
        return "float" if _equals_its_float(value) else "text"
    if type(value) is list and set(map(type, value)) == {float}:
        return "vector"
    return {bool: "bool", float: "float"}.get(type(value), "text")


def _equals_its_float(number: ExactNumber) -> bool:
    """True for 1.10, and for NaN. False for 1e999, and for a decimal with more digits than a float has."""
    try:
        return number != number or Decimal(number.text) == Decimal(repr(number))
    except ArithmeticError:  # the exponent is too large even for a Decimal
        return False


def _text(value: Any) -> str | None:
    if value is None:
        return None
    text = value if isinstance(value, str) else to_json(value)
    return text.encode(errors="backslashreplace").decode()  # half a surrogate pair has no UTF-8
