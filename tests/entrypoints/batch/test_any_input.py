"""Whatever a job is given, it reads it rightly, or refuses it with a `ValueError`."""

import csv
import gzip
import io
import json
from contextlib import closing, suppress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from crosswind import SamplingParams
from crosswind.entrypoints.batch.columns import ColumnHandler
from crosswind.entrypoints.batch.handler import RowDefaults
from crosswind.entrypoints.batch.input_file import FORMATS, InputFile
from crosswind.entrypoints.batch.job import Job
from crosswind.entrypoints.batch.openai_requests import OpenAIHandler
from crosswind.entrypoints.batch.prompts import SAMPLING_COLUMNS, STRUCTURED_OUTPUT_COLUMNS, PromptBuilder
from crosswind.entrypoints.batch.rows import InputRow
from crosswind.entrypoints.batch.scan import check_not_a_table, scan_input
from crosswind.entrypoints.batch.store import JobStore
from crosswind.entrypoints.batch.tables import read_table
from crosswind.errors import InputError
from tests.support.any_input import fuzz, json_values, spliced

PIECES = rb'prompt messages a 7 , ; | " "" { } [ ] : \ \ud800 {"prompt":"a"} NaN PAR1'.split()
PIECES += [b"\n", b"\n", b"\r", b"\t", b" ", b"\0", b"\x1f", b"\xff", b"\xef\xbb\xbf", b"\xff\xfe", b"\x1f\x8b"]
CELLS = spliced(*"a7 ,;|\t\"'\n\\é\u2028\x85\x1f")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("any-input")


def read(folder, data, format, encoding=None):
    (folder / "in").write_bytes(data)
    source = InputFile(folder / "in", format, encoding, PromptBuilder().required_columns)
    check_not_a_table(source)
    (num_rows, _, _), rows = scan_input(source, PromptBuilder()), list(source)
    assert num_rows == len(rows)
    return rows


@fuzz
@given(
    start=st.sampled_from([b"", b"prompt\na\n", b"id,prompt\n1,a\n", b"prompt\tid\na\t1\n", b'{"prompt": "a"}\n']),
    data=spliced(*PIECES),
    format=st.sampled_from(list(FORMATS)),
    encoding=st.sampled_from([None, None, None, "gbk", "utf-16", "utf-7", "idna", "hex", "\0"]),
    gzipped=st.none() | st.integers(0, 200),
)
def test_any_bytes_give_rows_or_a_refusal(folder, start, data, format, encoding, gzipped):
    data = start + data if gzipped is None else gzip.compress(start + data)[:gzipped]
    with suppress(ValueError):
        for number, row in enumerate(read(folder, data, format, encoding)):
            assert row.number == number and not (row.cells and row.error)
            json.dumps(row.cells)


@fuzz
@given(
    columns=st.sampled_from([["prompt"], ["prompt", "b"], ["a", "prompt", "b, c"]]),
    cells=st.lists(st.tuples(CELLS, CELLS, CELLS), max_size=4),
    dialect=st.fixed_dictionaries(
        {
            "delimiter": st.sampled_from(",;\t|"),
            "lineterminator": st.sampled_from(["\n", "\r\n"]),
            "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        }
    ),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
@example(["a", "prompt", "b, c"], [(" 1", " 2", " 3")], {}, "utf-8")
@example(["prompt"], [("a\x1fb",)], {}, "utf-8")
def test_a_table_that_the_csv_module_wrote_comes_back(folder, columns, cells, dialect, encoding):
    rows = [dict(zip(columns, each, strict=False)) for each in [("x", "y", "z"), *cells]]
    writer = csv.DictWriter(text := io.StringIO(), columns, **dialect)
    writer.writeheader()
    writer.writerows(rows)
    filled = [row for row in rows if "".join(row.values()).strip()]
    assert [row.cells for row in read(folder, text.getvalue().encode(encoding), "csv")] == filled


@fuzz
@given(values=st.lists(json_values(), max_size=4), broken=spliced(*PIECES[:17]), escaped=st.booleans())
def test_json_lines_come_back_around_any_broken_line(folder, values, broken, escaped):
    rows = [{"prompt": "a", "value": value} for value in [0, *values]]
    first, *rest = (json.dumps(row, ensure_ascii=escaped).encode(errors="backslashreplace") for row in rows)
    one, bad, *others = read(folder, b"\n".join([first, b"?" + broken, *rest]), "jsonl")
    assert [row.cells for row in (one, *others)] == rows and (bad.location, bad.cells) == ("Line 2", {})


def test_rows_that_each_leave_a_quote_open_are_read_in_linear_time(monkeypatch):
    def note(line):
        seen.append(line)
        return line

    seen, lines, reader = [], ["id,prompt\n", *['5","a\n'] * 500], csv.reader
    monkeypatch.setattr(csv, "reader", lambda given, **dialect: reader(map(note, given), **dialect))
    assert [line for line, _ in read_table(enumerate(lines, 1), [["prompt"]])] == list(range(2, 502))
    assert len(seen) < 4 * len(lines)


@fuzz
@given(template=spliced("{", "}", "{a}", "{b c}", "{{", "}}", "a", "é", ":", "!", "[", "]", ".", " "))
@example("{a:}")
def test_a_template_is_filled_as_python_fills_it_or_is_refused(template):
    cells = {"a": "{b c}", "b c": "}"}
    try:
        prompt = PromptBuilder(template=template).build(cells)
    except ValueError:
        return
    with suppress(KeyError):  # a name that differs from its column only in spacing
        assert prompt == template.format(**cells)


@fuzz
@given(
    cells=st.dictionaries(
        st.sampled_from(["prompt", "messages", *sorted(SAMPLING_COLUMNS | STRUCTURED_OUTPUT_COLUMNS)]),
        st.one_of(json_values(), json_values().map(json.dumps), json_values().map(str), spliced(*"[]{}()'1,.e-:")),
        max_size=2,
    )
)
def test_any_cells_give_a_request_or_that_rows_error(cells):
    with suppress(InputError):
        assert isinstance(PromptBuilder().build(cells), str | list)
    with suppress(InputError):
        SamplingParams(**PromptBuilder().sampling_fields(cells))


FIELDS = "id error message response body choices usage completion finish_reason prompt_tokens completion_tokens"
RECORDS = st.dictionaries(st.sampled_from(FIELDS.split()), json_values(st.sampled_from(FIELDS.split())), max_size=4)
LINES = RECORDS.map(lambda record: json.dumps({"id": "batch_req_0"} | record).encode()) | spliced(*PIECES)


@fuzz
@given(
    lines=st.lists(LINES, max_size=2),
    job_file=st.none() | st.fixed_dictionaries({"format_version": json_values(), "settings": json_values()}),
    handler=st.sampled_from(
        [ColumnHandler(PromptBuilder(), [], RowDefaults({}, 0)), OpenAIHandler(RowDefaults({}, 0), {})]
    ),
)
@example([b'{"id": "batch_req_0", "prompt_tokens": "7"}'], None, ColumnHandler(PromptBuilder(), [], RowDefaults({}, 0)))
@example([b'{"id": "batch_req_0", "response": 0}'], None, OpenAIHandler(RowDefaults({}, 0), {}))
@example([b"[" * 100_000], None, OpenAIHandler(RowDefaults({}, 0), {}))
def test_any_stored_state_is_resumed_or_refused_and_opening_it_changes_nothing(folder, lines, job_file, handler):
    (folder / "in").touch()
    (folder / "out").write_bytes(content := b"".join(line + b"\n" for line in lines))
    (folder / "out.job").write_text(json.dumps(job_file or {"format_version": 1, "settings": {}}))
    rows = [InputRow(0, "Line 1", {"id": "batch_req_0"})]
    with suppress(ValueError), closing(JobStore(folder / "out", folder / "in")) as store:
        store.check_settings({"seed": None})
        assert Job(rows, 1, handler, store, retry=True, serial=False).stats.summary()
    assert (folder / "out").read_bytes() == content
