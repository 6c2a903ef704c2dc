"""One pass over the input before the model loads, so that a file that is wrong as a whole is refused at once."""

from typing import NamedTuple

from crosswind.entrypoints.batch.prompting import Prompting
from crosswind.entrypoints.batch.rows import UNDECODABLE, Row
from crosswind.entrypoints.batch.source import ENCODING_REMEDY, Source
from crosswind.errors import InputError

STRAY_BYTES_SHARE = 0.01  # of the rows; with more, the file is in another encoding


class Survey(NamedTuple):
    rows: int
    columns: dict[str, None]
    """Every column that any row has, in order."""
    is_openai: bool


def survey(source: Source, prompting: Prompting) -> Survey:
    count = undecodable = 0
    columns: dict[str, None] = {}
    first_problem = first_undecodable = None
    usable = is_openai = False
    for row in source:
        count += 1
        columns.update(dict.fromkeys(row.cells))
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
    return Survey(count, columns, is_openai)


def _problem(row: Row, prompting: Prompting) -> str | None:
    try:
        return row.problem or (None if prompting.prompt(row.cells) else "Its prompt is empty.")
    except InputError as error:
        return str(error)
