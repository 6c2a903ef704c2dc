"""`--parse-json` and `--export`, read back with csv, pyarrow and pandas."""

import csv
import re
import subprocess
from pathlib import Path

import pyarrow.parquet
import pytest

from crosswind.entrypoints.batch import export
from crosswind.entrypoints.batch.snapshot import FileSnapshot
from crosswind.entrypoints.cli import main
from tests.support.batch_jobs import ENGINE, batch, read_rows, write_rows

SCHEMA = '{"const": {"label": "=1+1", "score": 7}}'


def exported(tmp_path, name, rows):
    export.export_table(FileSnapshot(write_rows(tmp_path / "out.jsonl", rows), ""), dict, tmp_path / name)
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(["out.jsonl", name])
    return tmp_path / name


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_no_cell_of_a_csv_file_is_a_formula_and_other_cells_are_unchanged(tmp_path):
    formulas = ["=1+1", " =A1", "+cmd", "-2+3", "- item", "@SUM(A1)", "\t7", "\n=A1"]
    others = ["a=b", "-5", "+4.5e3", "007", 'a;=1,"b"\r\n你好', ""]
    rows = [{"=name": text} for text in (*formulas, *others, -7, "\0\ud800", None, [1])] + ['{"=name": 1.10}']
    cells = [row["'=name"] for row in read_csv(exported(tmp_path, "a.csv", rows))]
    assert cells == [*(f"'{text}" for text in formulas), *others, "-7", r"\x00\ud800", "", "[1]", "1.10"]


def test_a_parquet_column_gets_the_type_that_holds_all_its_values_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "ROW_GROUP_BYTES", 1)
    columns = {
        "bool": ("true", "null", [True, None]),
        "int": ("1", "9007199254740993", [1, 2**53 + 1]),
        "float": ("1", "1.10", [1.0, 1.1]),
        "vector": ("null", "[0.5, 1.0]", [None, [0.5, 1.0]]),
        "text": ('"007"', '"=1+1"', ["007", "=1+1"]),
        "mixed": ("7", '"a"', ["7", "a"]),
        "too wide": ("0.5", "9007199254740993", ["0.5", "9007199254740993"]),
        "too large": ("1", "18446744073709551616", ["1", "18446744073709551616"]),
        "too precise": ("1e999", "0.10000000000000000001", ["1e999", "0.10000000000000000001"]),
        "nested": ('{"a": [1.10]}', "null", ['{"a": [1.10]}', None]),
        "empty": ("null", "null", [None, None]),
    }
    rows = ["{" + ", ".join(f'"{name}": {texts[i]}' for name, texts in columns.items()) + "}" for i in (0, 1)]
    file = pyarrow.parquet.ParquetFile(exported(tmp_path, "a.parquet", rows))
    assert file.num_row_groups == 2
    assert repr(file.read().to_pydict()) == repr({name: values for name, (_, _, values) in columns.items()})


@pytest.mark.slow
def test_answers_become_objects_and_then_columns_and_a_cut_one_is_an_error(model, tmp_path, capsys):
    source, output, table = (tmp_path / name for name in ("in.csv", "out.jsonl", "out.csv"))
    source.write_text("id,prompt,max_tokens,parsed.label\n001,a,2,x\n002,a,,y\n")
    flags = "--guided-json", SCHEMA, "--parse-json", "--temperature", 0, "--max-model-len", 64
    assert batch(model, source, output, *flags) == 3
    cut, whole = read_rows(output)
    assert whole["parsed"] == {"label": "=1+1", "score": 7} and "error" not in whole
    assert "parsed" not in cut and cut["completion"] and re.match("Line 2: .* not JSON.* length limit", cut["error"])

    assert batch(model, source, output, *flags, "--export", source) == 1 and "overwrite" in capsys.readouterr().err
    assert batch(model, source, output, *flags, "--export", table) == 3
    first, second = read_csv(table)
    assert list(first)[:5] == ["id", "prompt", "max_tokens", "parsed.label", "completion"]
    columns = "id", "parsed.label", "output_parsed.label", "parsed.score", "error"
    assert [first[name] for name in columns] == ["001", "x", "", "", cut["error"]]
    assert [second[name] for name in columns] == ["002", "y", "'=1+1", "7", ""]


@pytest.mark.slow
def test_the_manuals_pandas_recipe_labels_a_table(model, tmp_path, monkeypatch):
    def run(command):
        assert command[:2] == ["crosswind", "batch"]
        flags = "--chat-template", "{{ messages[0].content }}", "--temperature", "0"
        assert main(["batch", model, *command[3:], *ENGINE, *flags]) == 0

    manual = (Path(__file__).parents[3] / "docs" / "batch.md").read_text("utf-8")
    (recipe,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(subprocess, "check_call", run)
    exec(recipe, names := {})
    reviews = names["reviews"]
    assert list(reviews["id"]) == ["007", "008"] and set(reviews["label"]) <= {"good", "bad"}
