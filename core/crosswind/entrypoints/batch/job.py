"""The job's loop: find what is done, process the rest, and write each row once."""

import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

import msgspec

from crosswind.entrypoints.batch.handler import ProcessRows, RowHandler, RowStats
from crosswind.entrypoints.batch.progress import JobStats, ProgressLine
from crosswind.entrypoints.batch.rows import Cells, InputRow
from crosswind.entrypoints.batch.store import START_OVER, JobStore, RecordWriter, read_records
from crosswind.errors import DeviceError, EngineError

CRASHED = "The job crashed, or was killed, while this row ran alone."


class Job:
    def __init__(
        self, rows: Iterable[InputRow], total: int, handler: RowHandler, store: JobStore, retry: bool, serial: bool
    ) -> None:
        """`rows` is iterated several times. `retry` redoes failed rows, and `serial` runs one row at a time."""
        self._rows = rows
        self._total = total
        self._handler = handler
        self._store = store
        self._serial = serial
        self.stats, self._end = self._verify(store.output)
        """Of the whole output, including the rows of earlier runs."""
        retrying = self.stats.failed and (retry or store.retry.exists())  # an interrupted retry is always finished
        self._retried = self._verify(store.retry) if retrying else None
        self.finished = self.stats.rows == total and not retrying

    def run(self, process: ProcessRows) -> None:
        try:
            if self._retried:
                self._retry_failed(process, *self._retried)
            if self.stats.rows < self._total:
                self._append_remaining(process)
        except KeyboardInterrupt:
            print("Interrupted. Run the same command to resume.", file=sys.stderr)
            raise
        except (DeviceError, EngineError) as error:
            remedy = "Run the same command to resume. If it stops at the same row again, add --one-at-a-time."
            raise EngineError(f"{error} {remedy}") from error
        if self.stats.rows != self._total:
            raise ValueError(f"The input changed under the job: it had {self._total} rows, and then {self.stats.rows}.")

    def _append_remaining(self, process: ProcessRows) -> None:
        output, done = self._store.output, self.stats.rows
        with RecordWriter(output, self._end) as writer, closing(ProgressLine("Rows", done, self._total)) as line:
            for record in self._process(process, islice(self._rows, done, None), writer):
                writer.write(record)
                line.advance(self.stats.add(self._handler.stats(record)).completion_tokens)

    def _retry_failed(self, process: ProcessRows, stats: JobStats, end: int) -> None:
        """Writes a new output beside the old one, which stays untouched until a rename replaces it."""
        store, row_stats, done = self._store, self._handler.stats, stats.rows

        def old_records() -> Iterator[Cells]:
            return (record or {} for record, _ in islice(read_records(store.output), done, None))

        pairs = zip(old_records(), islice(self._rows, done, None), strict=False)
        with RecordWriter(store.retry, end) as writer, closing(ProgressLine("Retrying", done, self.stats.rows)) as line:
            shutil.copymode(store.output, store.retry)
            redone = self._process(process, (row for record, row in pairs if row_stats(record).error), writer)
            for old in old_records():
                record = next(redone) if row_stats(old).error else old
                writer.write(record)
                tokens = stats.add(row_stats(record)).completion_tokens
                line.advance(0 if record is old else tokens)
        store.retry.replace(store.output)
        self.stats, self._end = stats, store.output.stat().st_size

    def _process(self, process: ProcessRows, rows: Iterable[InputRow], writer: RecordWriter) -> Iterator[Cells]:
        if not self._serial:
            yield from process(rows)
            return
        for row in rows:  # each row is recorded as failed while it runs, so that the run after a crash skips it
            (failed,) = process([row._replace(error=CRASHED)])
            with writer.kept_on_crash(failed):
                (record,) = process([row])
            yield record

    def _verify(self, path: Path) -> tuple[JobStats, int]:
        """The totals of the file's records, and the offset of their end. Line N must be the answer to row N."""
        stats, end, rows = JobStats(), 0, iter(self._rows)
        for record, end in read_records(path):  # noqa: B007
            row = next(rows, None)
            if record is None or row is None or not (row_stats := self._stats_if_valid(record, row)):
                number = stats.rows + 1
                raise ValueError(
                    f"Line {number} of {path} is not the answer to row {number} of the input, so the file was edited. "
                    f"To resume, remove that line and all after it. {START_OVER}"
                )
            stats.add(row_stats)
        return stats, end

    def _stats_if_valid(self, record: Cells, row: InputRow) -> RowStats | None:
        try:
            row_stats = msgspec.convert(list(self._handler.stats(record)), RowStats)
        except (LookupError, TypeError, AttributeError, msgspec.ValidationError):  # an edited record may hold anything
            return None
        return row_stats if self._handler.matches(record, row) else None
