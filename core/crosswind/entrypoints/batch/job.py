"""The job's loop: find what is done, answer the rest, and write each row once."""

import itertools
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from crosswind.entrypoints.batch.layout import AnswerRows, Layout, Verdict
from crosswind.entrypoints.batch.rows import Cells, Row
from crosswind.entrypoints.batch.store import START_OVER, Store, Writer, appending, read_records
from crosswind.entrypoints.batch.tally import Progress, Tally

CRASHED = "The job crashed, or was killed, while this row ran alone."


class _Written(NamedTuple):
    tally: Tally
    end: int


class Job:
    def __init__(
        self, rows: Iterable[Row], total: int, layout: Layout, store: Store, retry_failed: bool, one_at_a_time: bool
    ) -> None:
        """`rows` must start afresh each time that it is iterated. A retry that was cut short is always finished."""
        self._rows = rows
        self._total = total
        self._layout = layout
        self._store = store
        self._one_at_a_time = one_at_a_time
        self.tally, self._end = self._audit(store.output)
        """Of the whole output, with the rows of earlier runs."""
        retrying = self.tally.failed and (retry_failed or store.retry.exists())
        self._retried = self._audit(store.retry) if retrying else None

    @property
    def finished(self) -> bool:
        return self.tally.rows == self._total and self._retried is None

    def run(self, answer: AnswerRows) -> None:
        if self._retried:
            self._retry(answer, self._retried)
        done = self.tally.rows
        if done < self._total:
            with appending(self._store.output, self._end) as writer, Progress("Rows", done, self._total) as progress:
                for record in self._answers(answer, itertools.islice(self._rows, done, None), writer):
                    writer.write(record)
                    progress.add(self.tally.add(self._layout.verdict(record)))
        if self.tally.rows != self._total:
            raise ValueError(f"The input changed under the job: it had {self._total} rows, and then {self.tally.rows}.")

    def _retry(self, answer: AnswerRows, written: _Written) -> None:
        """Writes the whole output anew beside the old one, which stands untouched until a rename replaces it."""
        store, verdict, (tally, end) = self._store, self._layout.verdict, written
        start = tally.rows

        def old_records() -> Iterator[Cells]:
            return (record or {} for record, _ in itertools.islice(read_records(store.output), start, None))

        pairs = zip(old_records(), itertools.islice(self._rows, start, None), strict=False)
        with appending(store.retry, end) as writer, Progress("Retrying", start, self.tally.rows) as progress:
            shutil.copymode(store.output, store.retry)
            answers = self._answers(answer, (row for record, row in pairs if verdict(record).error), writer)
            for old in old_records():
                record = next(answers) if verdict(old).error else old
                writer.write(record)
                progress.add(tally.add(verdict(record)), generated=record is not old)
        store.retry.replace(store.output)
        self.tally, self._end, self._retried = tally, store.output.stat().st_size, None

    def _answers(self, answer: AnswerRows, rows: Iterable[Row], writer: Writer) -> Iterator[Cells]:
        if not self._one_at_a_time:
            yield from answer(rows)
            return
        for row in rows:  # each is on file as failed while it runs, so the run after a crash begins past it
            (failed,) = answer([row._replace(problem=CRASHED)])
            with writer.in_case_of_a_crash(failed):
                (record,) = answer([row])
            yield record

    def _audit(self, path: Path) -> _Written:
        """Resuming counts lines, so one that was removed, added or moved would put every later row out of step."""
        tally, end, rows = Tally(), 0, iter(self._rows)
        for record, end in read_records(path):  # noqa: B007
            row = next(rows, None)
            if record is None or row is None or not (verdict := self._verdict_if_whole(record, row)):
                number = tally.rows + 1
                raise ValueError(
                    f"Line {number} of {path} is not the answer to row {number} of the input, so the file was edited. "
                    f"To resume, remove that line and all after it. {START_OVER}"
                )
            tally.add(verdict)
        return _Written(tally, end)

    def _verdict_if_whole(self, record: Cells, row: Row) -> Verdict | None:
        """An edited record may lack any field, or hold anything in it."""
        try:
            verdict = msgspec.convert(list(self._layout.verdict(record)), Verdict)
        except (LookupError, TypeError, AttributeError, msgspec.ValidationError):
            return None
        return verdict if self._layout.belongs(record, row) else None
