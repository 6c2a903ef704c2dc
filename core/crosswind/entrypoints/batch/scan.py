"""One pass over the input before the model loads, so that an unusable file is refused at once."""

from crosswind.entrypoints.batch.input_file import ENCODING_REMEDY, InputFile
from crosswind.entrypoints.batch.prompts import PromptBuilder
from crosswind.entrypoints.batch.rows import UNDECODABLE, InputRow, normalize_name, printable
from crosswind.errors import InputError
from crosswind.log import logger

MAX_UNDECODABLE_SHARE = 0.01  # of the rows; with more, the file is in another encoding


def scan_input(file: InputFile, prompts: PromptBuilder) -> tuple[int, list[str], bool]:
    """The number of rows, every column that any row has, and whether this is an OpenAI batch file."""
    count = unreadable = undecodable = 0
    columns: dict[str, None] = {}
    first_error = first_unreadable = first_undecodable = None
    usable = is_openai = False
    for row in file:
        count += 1
        columns.update(dict.fromkeys(row.cells))
        if row.error:
            unreadable += 1
            first_unreadable = first_unreadable or printable(f"{row.location}: {row.error}")
        if row.error and row.error.startswith(UNDECODABLE):
            undecodable += 1
            first_undecodable = first_undecodable or row.location
        if not usable:  # the first usable row decides the kind of file
            error = _prompt_error(row, prompts)
            is_openai = bool(error) and "custom_id" in row.cells and isinstance(row.cells.get("body"), dict)
            usable = is_openai or not error
            first_error = first_error or printable(f"{row.location}: {error}")
    if first_undecodable and undecodable >= MAX_UNDECODABLE_SHARE * count:
        raise ValueError(f"{file.path} is not {file.encoding}, from {first_undecodable.lower()}. {ENCODING_REMEDY}")
    if not count:
        raise ValueError(f"{file.path} has no rows.")
    if not usable:
        raise ValueError(f"No row of {file.path} gives a prompt. {first_error}")
    if unreadable:  # warn now: once the job has begun, it refuses a corrected file and another encoding
        remedy = f"{ENCODING_REMEDY} " if undecodable else ""
        logger.warning("%d of %d rows cannot be read, and will fail. %s%s", unreadable, count, remedy, first_unreadable)
    return count, list(columns), is_openai


def check_not_a_table(file: InputFile) -> None:
    """Excel saves a tab-separated table as .txt. Each of its lines, even the header, would be taken for a prompt."""
    first = next(iter(file), None) if file.format == "lines" else None
    names = [normalize_name(name) for line in (first.cells.values() if first else ()) for name in line.split("\t")]
    if len(names) > 1 and any(normalize_name(name) in names for group in file.required_columns for name in group):
        raise ValueError(f"{file.path} begins like a table with tabs. Pass --format tsv, or else --format lines.")


def _prompt_error(row: InputRow, prompts: PromptBuilder) -> str | None:
    try:
        return row.error or (None if prompts.build(row.cells) else "Its prompt is empty.")
    except InputError as error:
        return str(error)
