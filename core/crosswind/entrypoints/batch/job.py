"""The job's loop: find what is done, answer the rest, and write each row once."""

import itertools
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from crosswind.entrypoints.batch.layout import Answer, Layout
from crosswind.entrypoints.batch.rows import Cells, Row
from crosswind.entrypoints.batch.store import START_OVER, Store, appending, read_records
from crosswind.entrypoints.batch.tally import Progress, Tally


class _Written(NamedTuple):
    tally: Tally
    end: int


class Job:
    def __init__(self, rows: Iterable[Row], total: int, layout: Layout, store: Store, retry_failed: bool) -> None:
        """`rows` must start afresh each time that it is iterated. A retry that was cut short is always finished."""
        self._rows = rows
        self._total = total
        self._layout = layout
        self._store = store
        self.tally, self._end = self._audit(store.output)
        """Of the whole output, with the rows of earlier runs."""
        retrying = self.tally.failed and (retry_failed or store.retry.exists())
        self._retried = self._audit(store.retry) if retrying else None

    @property
    def finished(self) -> bool:
        return self.tally.rows == self._total and self._retried is None

    def run(self, answer: Answer) -> None:
        if self._retried:
            self._retry(answer, self._retried)
        done = self.tally.rows
        if done < self._total:
            with appending(self._store.output, self._end) as write, Progress("Rows", done, self._total) as progress:
                for record in answer(itertools.islice(self._rows, done, None)):
                    write(record)
                    progress.add(self.tally.add(self._layout.verdict(record)))
        if self.tally.rows != self._total:
            raise ValueError(f"The input changed under the job: it had {self._total} rows, and then {self.tally.rows}.")

    def _retry(self, answer: Answer, written: _Written) -> None:
        """Writes the whole output anew beside the old one, which stands untouched until a rename replaces it."""
        store, verdict, (tally, end) = self._store, self._layout.verdict, written
        start = tally.rows

        def old_records() -> Iterator[Cells]:
            return (record or {} for record, _ in itertools.islice(read_records(store.output), start, None))

        pairs = zip(old_records(), itertools.islice(self._rows, start, None), strict=False)
        answers = answer(row for record, row in pairs if verdict(record).error)
        with appending(store.retry, end) as write, Progress("Retrying", start, self.tally.rows) as progress:
            shutil.copymode(store.output, store.retry)
            for old in old_records():
                record = next(answers) if verdict(old).error else old
                write(record)
                progress.add(tally.add(verdict(record)), generated=record is not old)
        store.retry.replace(store.output)
        self.tally, self._end, self._retried = tally, store.output.stat().st_size, None

    def _audit(self, path: Path) -> _Written:
        """Resuming counts lines, so one that was removed, added or moved would put every later row out of step."""
        tally, end, rows = Tally(), 0, iter(self._rows)
        for record, end in read_records(path):  # noqa: B007
            row = next(rows, None)
            if record is None or row is None or not self._layout.belongs(record, row):
                number = tally.rows + 1
                raise ValueError(
                    f"Line {number} of {path} is not the answer to row {number} of the input, so the file was edited. "
                    f"To resume, remove that line and all after it. {START_OVER}"
                )
            tally.add(self._layout.verdict(record))
        return _Written(tally, end)
