"""The job's loop: find what is done, process the rest, and write each row once."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice

import msgspec

from crosswind.entrypoints.batch.handler import ProcessRows, RowHandler, RowStats
from crosswind.entrypoints.batch.progress import JobStats, ProgressLine
from crosswind.entrypoints.batch.records import RecordFile, parse_record
from crosswind.entrypoints.batch.rows import Cells, InputRow
from crosswind.entrypoints.batch.store import START_OVER, JobStore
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
        self.stats, is_valid = self._load(store.output)
        """Of the whole output, including the rows of earlier runs."""
        if not is_valid:
            number = self.stats.rows + 1
            raise ValueError(
                f"Line {number} of {store.output.path} is not the answer to row {number} of the input, so the file was "
                f"edited. To resume, remove that line and all after it. {START_OVER}"
            )
        retrying = self.stats.failed and (retry or store.retry.path.exists())  # an interrupted retry is always finished
        self._retry_stats = self._load(store.retry)[0] if retrying else None  # its invalid lines are just redone
        self.finished = self.stats.rows == total and not retrying

    def run(self, process: ProcessRows) -> None:
        try:
            if self._retry_stats:
                self._retry_failed(process, self._retry_stats)
            if self.stats.rows < self._total:
                self._append_remaining(process)
        except KeyboardInterrupt:
            print("Interrupted. Run the same command to resume.", file=sys.stderr)
            raise
        except (DeviceError, EngineError) as error:
            remedy = "Run the same command to resume. If it stops at the same row again, add --one-at-a-time."
            raise EngineError(f"{error} {remedy}") from error
        assert self.stats.rows == self._total
        self._store.finish()

    def _append_remaining(self, process: ProcessRows) -> None:
        output, done = self._store.output, self.stats.rows
        with output.appending(), closing(ProgressLine("Rows", done, self._total)) as progress:
            for record in self._process(process, islice(self._rows, done, None), output):
                output.write(record)
                self._store.check_if_due()
                progress.advance(self.stats.add(self._handler.stats(record)).completion_tokens)

    def _retry_failed(self, process: ProcessRows, stats: JobStats) -> None:
        """Writes a new output beside the old one, which stays untouched until a rename replaces it."""
        old_output, done = self._store.output.snapshot(), stats.rows

        def old_lines() -> Iterator[tuple[bytes, RowStats]]:
            with old_output.open() as file:
                for line in islice(file, done, None):
                    yield line, self._handler.stats(parse_record(line) or {})

        total = max(done, self.stats.rows)  # the output may have been truncated since the retry began
        pairs = zip(old_lines(), islice(self._rows, done, None), strict=False)
        with self._store.retrying() as retry, closing(ProgressLine("Retrying", done, total)) as progress:
            redone = self._process(process, (row for (_, old), row in pairs if old.error), retry)
            for line, old in old_lines():
                if old.error:
                    retry.write(record := next(redone))
                    progress.advance(stats.add(self._handler.stats(record)).completion_tokens)
                else:
                    retry.write_line(line)
                    stats.add(old)
                    progress.advance(0)
                self._store.check_if_due()
        self.stats = stats

    def _process(self, process: ProcessRows, rows: Iterable[InputRow], file: RecordFile) -> Iterator[Cells]:
        if not self._serial:
            yield from process(rows)
            return
        for row in rows:  # each row is recorded as failed while it runs, so that the run after a crash skips it
            (failed,) = process([row._replace(error=CRASHED)])
            with file.kept_on_crash(failed):
                (record,) = process([row])
            yield record

    def _load(self, file: RecordFile) -> tuple[JobStats, bool]:
        """Line N must be the answer to row N. Returns the totals up to the first that is not, and whether all are."""
        stats, rows = JobStats(), iter(self._rows)
        for record in file.load():
            row = next(rows, None)
            if record is None or row is None or not (row_stats := self._stats_if_valid(record, row)):
                return stats, False
            stats.add(row_stats)
        return stats, True

    def _stats_if_valid(self, record: Cells, row: InputRow) -> RowStats | None:
        try:
            row_stats = msgspec.convert(list(self._handler.stats(record)), RowStats)
        except (LookupError, TypeError, AttributeError, msgspec.ValidationError):  # an edited record may hold anything
            return None
        return row_stats if self._handler.matches(record, row) else None
