import bz2
import csv
import datetime
import decimal
import gzip
import io
import json
import lzma
import random
import re

import pyarrow
import pyarrow.parquet
import pytest

from crosswind.entrypoints.batch.input_file import InputFile
from crosswind.entrypoints.batch.prompts import PromptBuilder
from crosswind.entrypoints.batch.scan import check_not_a_table, scan_input
from crosswind.log import logger

CLEAN = [{"id": "007", "prompt": "你好, café"}, {"id": "1e3", "prompt": 'two\nlines\u2028"x"'}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in CLEAN)
CSV = 'id,prompt\n007,"你好, café"\n1e3,"two\nlines\u2028""x"""\n'

SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no last newline": lambda text: text[:-1].encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, encoding=None, **prompt_options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        source = InputFile(tmp_path / name, None, encoding, PromptBuilder(**prompt_options).required_columns)
        check_not_a_table(source)
        scan_input(source, PromptBuilder(**prompt_options))
        return [f"{row.location}: {row.error}" if row.error else row.cells for row in source]

    return read


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize(("name", "text"), [("a.jsonl", JSONL), ("a.CSV.gz", CSV)])
def test_how_a_file_was_saved_does_not_matter(read, name, text, way):
    assert read(name, SAVED[way](text)) == CLEAN


@pytest.mark.parametrize(
    "text",
    [
        'id;prompt\n007;你好, café\n1e3;"two\nlines\u2028""x"""\n',
        'sep=|\nid|prompt\n007|你好, café\n1e3|"two\nlines\u2028""x"""\n',
        'id, prompt\n007, "你好, café"\n1e3, "two\nlines\u2028""x"""\n',
        f'"Prompts, March",\n,\n{CSV},\n',
        'id,prompt,,\n007,"你好, café",,\n,,,\n1e3,"two\nlines\u2028""x"""\n',
    ],
)
def test_a_table_is_read_whatever_its_delimiter_title_and_padding(read, text):
    assert read("a.csv", text) == CLEAN


@pytest.mark.parametrize("delimiter", ",;\t")
def test_what_the_csv_module_writes_comes_back(read, delimiter):
    rng, text = random.Random(0), io.StringIO()
    rows = [
        {name: "".join(rng.choices('a ,;\t"\n|é', k=rng.randrange(6))) + "x" for name in ("a", "prompt", "z")}
        for _ in range(300)
    ]
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    assert read("a.csv", text.getvalue()) == rows


def test_columns_keep_their_spelling_and_no_cell_is_lost(read):
    rows = read("a.csv", " Review Text ,note,note,\nfine,1,2,3\nshort\n", column="review_text")
    assert rows == [
        {"Review Text": "fine", "note": "1", "note_3": "2", "column_4": "3"},
        {"Review Text": "short", "note": "", "note_3": ""},
    ]


def test_text_without_quoting_is_taken_as_it_stands(read):
    assert read("a.tsv", 'id\tprompt\n1\t"Hi" he said\n2\t"open\n3\tc\n') == [
        {"id": str(i), "prompt": prompt} for i, prompt in enumerate(['"Hi" he said', '"open', "c"], 1)
    ]
    assert read("a.csv", 'prompt\nHello, you\n"a, b"\n') == [{"prompt": "Hello, you"}, {"prompt": "a, b"}]
    assert read("a.txt", ' "a", b \n\nc\u2028d') == [{"prompt": ' "a", b '}, {"prompt": "c\u2028d"}]


def test_a_long_cell_is_read(read):
    assert read("a.csv", f"id,prompt\n1,{'a' * 200_000}\n")[0]["prompt"] == "a" * 200_000


def test_a_bad_row_costs_only_itself_and_tells_its_line(read):
    good = {"prompt": "a"}
    rows = read("a.jsonl", '[note]\n{"prompt": "a"}\n\n{"prompt": \n7\n' + "[" * 100_000 + '\n\ufeff{"prompt": "a"}')
    assert [row if row == good else row[:20] for row in rows] == [
        "Line 1: It is not JS",
        good,
        "Line 4: It is not JS",
        "Line 5: It is not a ",
        "Line 6: It is nested",
        good,
    ]
    _, unclosed, second, extra, third = read("a.csv", 'id,prompt\n1,"a\nb"\n2,"open\n3,c\n4,d,e\n5,"f"\n')
    assert unclosed.startswith("Line 4: Its quotes") and extra.startswith("Line 6: It has 3 cells")
    assert [second, third] == [{"id": "3", "prompt": "c"}, {"id": "5", "prompt": "f"}]


@pytest.mark.parametrize(
    ("name", "good", "bad", "shown"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n', b'{"id": 7, "prompt": broken', None),
        ("a.jsonl", b'{"prompt": "a"}\n', b"[7]", None),
        ("a.jsonl", b'{"prompt": "a"}\n', b"x" * 5000, "x" * 2000 + "..."),
        ("a.csv", b"id,prompt\n", b'7,"open', None),
        ("a.csv", b"id,prompt\n", b'7,"two\nlines",extra', None),
        ("a.txt", b"a\n", b"caf\xe9", r"caf\xe9"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_error_of_an_unreadable_row_ends_with_its_text(read, name, good, bad, shown):
    (error,) = (row for row in read(name, good * 2 + bad + b"\n" + good * 200) if isinstance(row, str))
    assert error.startswith("Line 3: ") and error.endswith(f" Its text: {shown or bad.decode()}")


def test_the_quirks_of_json_lines_may_all_meet_in_one_file(read):
    first, broken, last = read("a.jsonl", '\ufeff{"prompt": "a\u2028b"}\r\n\r\n{"prompt": \r\n{"prompt": "c"}')
    assert [first, last] == [{"prompt": "a\u2028b"}, {"prompt": "c"}] and broken.startswith("Line 3: It is not JSON")


def test_a_stray_byte_in_a_large_file_costs_only_its_row_and_is_told_of_at_once(read, monkeypatch):
    monkeypatch.setattr(logger, "warning", lambda text, *values: warned.append(text % values))
    warned = []
    rows = read("a.txt", b"a\n" * 200 + b"\xff\n" + b"a\n")
    assert rows[200].startswith("Line 201: It has bytes") and rows[201] == {"prompt": "a"}
    assert re.match("1 of 202 rows cannot be read.*--encoding.* Line 201: ", *warned)


def test_a_row_too_deep_to_write_back_is_a_bad_row(read):
    wide, deep = {"prompt": "a", "x": [[]] * 400}, '{"prompt": "a", "x": ' + "[" * 400 + "]" * 400 + "}"
    first, second = read("a.jsonl", f"{json.dumps(wide)}\n{deep}")
    assert first == wide and second.startswith("Line 2: It is nested more than 300 deep.")


@pytest.mark.parametrize("encoding", ["gbk", "utf-16-le"])
@pytest.mark.parametrize(("name", "text"), [("a.jsonl", '{"prompt": "你好"}\n'), ("a.csv", "prompt\n你好\n")])
def test_another_encoding_must_be_named(read, name, text, encoding):
    with pytest.raises(ValueError, match="--encoding"):
        read(name, text.encode(encoding))
    assert read(name, text.encode(encoding), encoding) == [{"prompt": "你好"}]


def test_parquet_values_become_what_json_can_hold(read):
    row = {"id": "007", "prompt": "a", "day": datetime.date(2020, 1, 2), "sum": decimal.Decimal("1.10"), "raw": b"\xff"}
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row] * 150), file, row_group_size=100)
    assert read("a.parquet", file.getvalue()) == [row | {"day": "2020-01-02", "sum": "1.10", "raw": "/w=="}] * 150


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", json.dumps(CLEAN), "one JSON document"),
        ("a.json", json.dumps(CLEAN, indent=1), "one JSON document"),
        ("a.jsonl", '{"text": "a"}\n', "only 'text'. See --prompt-column"),
        ("a.jsonl", "\n", "no rows"),
        ("a.csv", "id,prompt\n", "no rows"),
        ("a.csv", "id,text\n1,a\n", "'id,text'.*--prompt-column"),
        ("a.csv", "prompt,prompt\na,b\n", "two columns named"),
        ("a.xlsx", b"PK\x03\x04....", "workbook"),
        ("a.csv.bz2", bz2.compress(CSV.encode()), "not with gzip"),
        ("a.csv.xz", lzma.compress(CSV.encode()), "not with gzip"),
        ("a.txt", "id\tPrompt\r\n1\ta\r\n".encode("utf-16"), "--format tsv"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "incomplete"),
        ("a.parquet", CSV, "as Parquet"),
        ("a.dat", CSV, "--format"),
    ],
)
def test_a_file_that_is_wrong_as_a_whole_is_refused_with_the_cause(read, name, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(name, content)
