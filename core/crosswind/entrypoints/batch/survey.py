"""One pass over the input before the model loads, so that a file that is wrong as a whole is refused at once."""

from typing import NamedTuple

from crosswind.entrypoints.batch.prompting import Prompting
from crosswind.entrypoints.batch.rows import UNDECODABLE, Row, plain_name
from crosswind.entrypoints.batch.source import ENCODING_REMEDY, Source
from crosswind.errors import InputError
from crosswind.log import logger

STRAY_BYTES_SHARE = 0.01  # of the rows; with more, the file is in another encoding


class Survey(NamedTuple):
    rows: int
    columns: dict[str, None]
    """Every column that any row has, in order."""
    is_openai: bool


def survey(source: Source, prompting: Prompting) -> Survey:
    count = unreadable = undecodable = 0
    columns: dict[str, None] = {}
    first_problem = first_unreadable = first_undecodable = None
    usable = is_openai = False
    for row in source:
        count += 1
        columns.update(dict.fromkeys(row.cells))
        if row.problem:
            unreadable += 1
            first_unreadable = first_unreadable or f"{row.place}: {row.problem}"
        if row.problem == UNDECODABLE:
            undecodable += 1
            first_undecodable = first_undecodable or row.place
        if not usable:  # the first usable row tells the layout
            problem = _problem(row, prompting)
            is_openai = bool(problem) and "custom_id" in row.cells and isinstance(row.cells.get("body"), dict)
            usable = is_openai or not problem
            first_problem = first_problem or f"{row.place}: {problem}"
    if first_undecodable and undecodable >= STRAY_BYTES_SHARE * count:
        raise ValueError(f"{source.path} is not {source.encoding}, from {first_undecodable.lower()}. {ENCODING_REMEDY}")
    if not count:
        raise ValueError(f"{source.path} has no rows.")
    if not usable:
        raise ValueError(f"No row of {source.path} gives a prompt. {first_problem}")
    if unreadable:  # said now, since a job that has begun takes neither a mended file nor another encoding
        remedy = f" {ENCODING_REMEDY}" if undecodable else ""
        logger.warning("%d of %d rows cannot be read, and will fail. %s%s", unreadable, count, first_unreadable, remedy)
    return Survey(count, columns, is_openai)


def check_not_a_table(source: Source) -> None:
    """Excel saves a table with tabs as .txt, and each of its lines, the header too, would pass for a prompt."""
    first = next(iter(source), None) if source.format == "lines" else None
    names = [plain_name(name) for line in (first.cells.values() if first else ()) for name in line.split("\t")]
    if len(names) > 1 and any(plain_name(column) in names for columns in source.wanted for column in columns):
        raise ValueError(f"{source.path} begins like a table with tabs. Pass --format tsv, or else --format lines.")


def _problem(row: Row, prompting: Prompting) -> str | None:
    try:
        return row.problem or (None if prompting.prompt(row.cells) else "Its prompt is empty.")
    except InputError as error:
        return str(error)
