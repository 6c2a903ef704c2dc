"""A file of output records. It tracks what the file must hold, so that a change by another program is an error."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

from crosswind.entrypoints.batch.digests import file_digest
from crosswind.entrypoints.batch.json_text import to_json
from crosswind.entrypoints.batch.rows import Cells
from crosswind.entrypoints.batch.snapshot import FileChangedError, FileSnapshot

CHANGED = "{} was changed, replaced or deleted while the job ran. Run the same command to complete the job."


class RecordFile:
    """Call `load` to its end, or to the first record that is to be dropped, before `appending`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: FileIO | None = None
        self._was_changed = False
        self._digest, self._size = hashlib.sha256(), 0
        """Of the records that were loaded or written."""
        self._size_on_disk = file_size(path)
        """Larger than `_size` while the file ends in a partial line, or in the record of `kept_on_crash`."""

    @property
    def is_open(self) -> bool:
        return self._file is not None

    def load(self) -> Iterator[Cells | None]:
        """Each complete line's JSON object, or None. A line is kept once the caller asks for the next one."""
        if not self._size_on_disk:
            return
        with self.path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n") or b"\0" in line:  # after a power cut, unwritten blocks read as zeros
                    return
                yield parse_record(line)
                self._keep(line)

    def snapshot(self) -> FileSnapshot:
        """Of exactly the records that were loaded or written."""
        self.check_path()
        snapshot = FileSnapshot(self.path, CHANGED.format(self.path), self._size)
        if snapshot.digest != self._digest.hexdigest():
            raise self._changed()
        return snapshot

    @contextmanager
    def appending(self) -> Iterator[None]:
        """There is no buffer, so a kill loses no record that was written."""
        # Without O_APPEND, a write that races with a truncation leaves zeros before it, which the next run cuts off.
        self._file = file = FileIO(self.path, "r+", opener=lambda path, mode: os.open(path, mode | os.O_CREAT, 0o666))
        try:
            self._seek_end()
            self._drop_tail()
            yield
            write_all(file, b"", sync=True)  # NFS may report a full disk only now
            self.check_path()
        finally:
            self._file = None
            file.close()

    def write(self, record: Cells) -> None:
        self.write_line(_encode(record))

    def write_line(self, line: bytes) -> None:
        self._append(line)
        self._keep(line)

    @contextmanager
    def kept_on_crash(self, record: Cells) -> Iterator[None]:
        """The record stays in the file only if the block raises or the process dies in it. Ctrl-C removes it."""
        try:
            self._append(_encode(record))
            yield
        except KeyboardInterrupt:
            self._drop_tail()
            raise
        self._seek_end()
        self._drop_tail()

    def check_path(self) -> None:
        """A quick check: the path still leads to the open file, or else to a file of the right size."""
        is_same = is_at(self._file, self.path) if self._file else file_size(self.path) == self._size_on_disk
        if self._was_changed or not is_same:
            raise self._changed()

    def check_content(self) -> None:
        """Reads the file at the path, which must hold the records and nothing else."""
        self.check_path()
        if file_digest(self.path) != self._digest.hexdigest():
            raise self._changed()

    def _append(self, line: bytes) -> None:
        write_all(self._seek_end(), line)
        self._size_on_disk += len(line)

    def _keep(self, line: bytes) -> None:
        self._digest.update(line)
        self._size += len(line)

    def _seek_end(self) -> FileIO:
        assert self._file
        if self._file.seek(0, os.SEEK_END) != self._size_on_disk:
            raise self._changed()
        return self._file

    def _drop_tail(self) -> None:
        assert self._file
        self._size_on_disk = self._file.truncate(self._size)

    def _changed(self) -> FileChangedError:
        self._was_changed = True
        return FileChangedError(self.path, CHANGED.format(self.path))


def parse_record(line: bytes) -> Cells | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def write_all(file: FileIO, data: bytes, sync: bool = False) -> None:
    try:
        while data:
            data = data[file.write(data) :]
        if sync:
            os.fsync(file.fileno())
    except OSError as error:
        raise OSError(f"Writing {file.name} failed: {error.strerror}. Fix that, and run the job again.") from None


def file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def is_at(file: FileIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _encode(record: Cells) -> bytes:
    """Half a surrogate pair has no UTF-8, so it gets JSON's escape."""
    return (to_json(record) + "\n").encode(errors="backslashreplace")
