"""The loop and the store, with a stand-in for the model."""

import errno
import fcntl
import io
import itertools
import os
import sys
from contextlib import closing

import pytest

from crosswind.entrypoints.batch.columns import ColumnHandler
from crosswind.entrypoints.batch.handler import RowDefaults
from crosswind.entrypoints.batch.job import Job
from crosswind.entrypoints.batch.prompts import PromptBuilder
from crosswind.entrypoints.batch.rows import InputRow
from crosswind.entrypoints.batch.store import JobStore
from tests.support.batch_jobs import read_rows

ROWS = [InputRow(i, "", {"id": i, "text": "é\u2028\udc80", "score": float("nan")}) for i in range(6)]


class Folder:
    def __init__(self, path):
        self.source, self.output, self.retry = (path / name for name in ("in", "out", "out.retry"))
        self.source.touch()

    def run(self, failing=(), retry=False, crash_after=None, rows=ROWS, alone=False, crash=InterruptedError):
        """Returns the numbers of the rows that were answered."""
        answered = []

        def answer(rows):
            for row in rows:
                if row.error:
                    yield row.cells | {"error": row.error}
                    continue
                if len(answered) == crash_after:
                    raise crash
                answered.append(row.number)
                yield row.cells | ({"error": "no"} if row.number in failing else {"completion": "你好"})

        with closing(JobStore(self.output, self.source)) as store:
            store.begin({"seed": 0})
            Job(rows, len(ROWS), ColumnHandler(PromptBuilder(), [], RowDefaults({}, 0)), store, retry, alone).run(
                answer
            )
        return answered


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


@pytest.mark.parametrize("tail", [b"", b"\0\0\0\n{}\n"])
def test_an_output_cut_at_any_byte_resumes_with_each_row_once(folder, tail):
    folder.run()
    whole = folder.output.read_bytes()
    assert "你好".encode() in whole
    for size in range(len(whole) // 2):
        folder.output.write_bytes(whole[:size] + tail)
        assert folder.run() == list(range(whole[:size].count(b"\n"), len(ROWS)))
        assert folder.output.read_bytes() == whole


def test_a_retry_cut_at_any_byte_loses_nothing_and_is_finished_by_the_next_run(folder):
    failing = (0, 2, 3, 5)
    folder.run(failing)
    before = folder.output.read_bytes()
    assert folder.run() == [] and folder.run(retry=True) == list(failing)
    after = folder.output.read_bytes()
    for size, retry in zip([*range(0, len(after), 5), len(after)], itertools.cycle([True, False]), strict=False):
        folder.output.write_bytes(before)
        folder.retry.write_bytes(after[:size])
        assert folder.run(retry=retry) == [number for number in failing if number >= after[:size].count(b"\n")]
        assert folder.output.read_bytes() == after and not folder.retry.exists()


def test_a_retry_leaves_the_output_alone_until_it_is_whole_and_then_the_job_goes_on(folder):
    with pytest.raises(InterruptedError):
        folder.run(failing=(1, 2), crash_after=4)
    before = folder.output.read_bytes()
    folder.output.chmod(0o600)
    with pytest.raises(InterruptedError):
        folder.run(retry=True, crash_after=1)
    assert folder.output.read_bytes() == before
    assert folder.run(failing=(2,), retry=True) == [2, 4, 5]
    assert ["error" in row for row in read_rows(folder.output)] == [number == 2 for number in range(6)]
    assert folder.output.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("retry", [False, True])
@pytest.mark.parametrize(("end", "blamed"), [(InterruptedError, [2]), (KeyboardInterrupt, [])])
def test_a_row_that_runs_alone_is_blamed_for_a_crash_but_not_for_ctrl_c(folder, retry, end, blamed):
    if retry:
        folder.run(failing=range(6))
    with pytest.raises(end):
        folder.run(retry=retry, crash_after=2, alone=True, crash=end)
    assert folder.run() == list(range(2 + len(blamed), 6))
    assert [row["id"] for row in read_rows(folder.output) if "error" in row] == blamed


def test_deleting_the_output_starts_over_and_forgets_a_retry(folder):
    folder.run(failing=(1,))
    folder.output.rename(folder.retry)
    assert folder.run() == list(range(6)) and not folder.retry.exists()


@pytest.mark.parametrize(
    ("edit", "line"),
    [(lambda lines: lines[:2] + lines[3:], 3), (lambda lines: lines * 2, 7), (lambda lines: [b"oops\n", *lines], 1)],
)
def test_an_edited_output_is_refused_and_left_as_it_is(folder, edit, line):
    folder.run()
    edited = b"".join(edit(folder.output.read_bytes().splitlines(keepends=True)))
    folder.output.write_bytes(edited)
    with pytest.raises(ValueError, match=f"Line {line} of"):
        folder.run()
    assert folder.output.read_bytes() == edited


def test_a_damaged_line_of_the_retry_file_is_redone(folder):
    folder.run(failing=range(6))
    with pytest.raises(InterruptedError):
        folder.run(retry=True, crash_after=4)
    folder.retry.write_bytes(folder.retry.read_bytes().replace(b'"id": 2', b'"id": 9'))
    assert folder.run() == [2, 3, 4, 5]
    assert [row["id"] for row in read_rows(folder.output) if "error" not in row] == list(range(6))


def test_a_nan_that_an_older_job_stored_as_nan_still_matches_its_row(folder):
    folder.run()
    folder.output.write_bytes(folder.output.read_bytes().replace(b"null", b"NaN"))
    assert folder.run() == []


def test_a_job_goes_on_when_nobody_reads_its_log(folder, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with io.TextIOWrapper(io.FileIO(writer, "w"), write_through=True) as log, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", log)
        assert len(folder.run()) == 6


def test_a_job_runs_on_a_file_system_without_locks(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert len(folder.run()) == 6


def test_two_jobs_cannot_share_an_output_even_under_two_names(folder, tmp_path):
    (tmp_path / "link").symlink_to(folder.output)
    with closing(JobStore(tmp_path / "link", folder.source)), pytest.raises(ValueError, match="Another job"):
        folder.run()
    assert len(folder.run()) == 6


@pytest.mark.parametrize(
    ("content", "cause"), [('{"format_version": 2}', "newer Crosswind"), ("{", "damaged"), ("", "which job wrote it")]
)
def test_an_output_without_a_readable_job_file_is_refused(folder, tmp_path, content, cause):
    folder.run()
    (tmp_path / "out.job").write_text(content)
    with pytest.raises(ValueError, match=cause):
        folder.run()


@pytest.mark.parametrize("name", ["out", "out.job", "out.retry"])
def test_the_input_is_never_one_of_the_files_written(folder, tmp_path, name):
    folder.source.write_text("rows")
    (tmp_path / name).hardlink_to(folder.source)
    with pytest.raises(ValueError, match="overwrite its input"):
        folder.run()
    assert folder.source.read_text() == "rows"
