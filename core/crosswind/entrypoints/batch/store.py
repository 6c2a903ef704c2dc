"""What a job keeps on disk. docs/batch.md describes the format, which every later release must read.

The output's complete lines are the only record of progress, so no second record can contradict them after a crash.
"""

import errno
import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

from crosswind.entrypoints.batch.rows import Cells
from crosswind.log import logger

FORMAT_VERSION = 1
NOT_JSON_LINES = (".csv", ".tsv", ".parquet", ".gz", ".xlsx")
OPTIONAL_SETTINGS = ("generation_config",)
"""If a stored job lacks one of these settings, it resumes with any value of it."""
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # from NFS and Lustre, when mounted without locks
START_OVER = "To start over, delete the output or name another."


class JobStore:
    """The output and its job file, which is locked until `close`. A job whose output is empty counts as new."""

    def __init__(self, output: Path, input_path: Path) -> None:
        self.output = output = output.resolve()
        self.retry = output.with_name(f"{output.name}.retry")
        """The next output, while failed rows are redone."""
        self._path = output.with_name(f"{output.name}.job")
        _check_paths(output, [self.retry, self._path], input_path)
        if _has_content(output) and not _has_content(self._path):
            raise ValueError(f"{output} exists, but no {self._path.name} says which job wrote it. {START_OVER}")
        self._file = self._path.open("a+b", buffering=0)
        try:
            self._lock()
            self.is_new = not _has_content(output)
            self._stored = {} if self.is_new else self._read()
            if self.is_new:
                self.retry.unlink(missing_ok=True)
        except BaseException:
            self._file.close()
            raise

    def check_settings(self, settings: dict[str, Any]) -> None:
        """Refuses to resume a job that was begun with other values."""
        if self.is_new:
            return
        for name, value in settings.items():
            if (was := self._stored.get(name, value if name in OPTIONAL_SETTINGS else None)) != value:
                shown = "" if name.endswith("_digest") else f" ({was!r:.200}, and now {value!r:.200})"
                what = name.removesuffix("_digest").replace("_", " ")
                raise ValueError(
                    f"{self.output} was begun with another {what}{shown}. To resume, go back to that. {START_OVER}"
                )

    def begin(self, settings: dict[str, Any]) -> None:
        """Call it before the first row is written."""
        self.check_settings(settings)
        if self.is_new:
            given = {name: value for name, value in settings.items() if value is not None}
            self._file.truncate(0)
            content = json.dumps({"format_version": FORMAT_VERSION, "settings": given}, indent=2)
            _write(self._file, content + "\n", sync=True)

    def close(self) -> None:
        if not _has_content(self._path):
            self._path.unlink(missing_ok=True)
        self._file.close()

    def _lock(self) -> None:
        """The system drops the lock when the process dies, however it dies."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())  # a closing job may remove it
        except (BlockingIOError, FileNotFoundError):
            locked = False
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
            logger.warning("This file system has no locks, so nothing stops a second job from writing %s.", self.output)
            return
        if not locked:
            raise ValueError(f"Another job is writing {self.output}. Wait for it, or name another output.")

    def _read(self) -> dict[str, Any]:
        try:
            self._file.seek(0)
            content = json.loads(self._file.read())
            version = content["format_version"]
            if version <= FORMAT_VERSION:
                return dict(content["settings"])
        except (ValueError, TypeError, KeyError, RecursionError):
            raise ValueError(f"{self._path} is damaged. {START_OVER}") from None
        raise ValueError(f"{self._path} has format version {version}, which needs a newer Crosswind.")


def read_records(path: Path) -> Iterator[tuple[Cells | None, int]]:
    """For each complete line, its JSON object or None, and the offset of its end. A partial last line is skipped."""
    if not path.exists():
        return
    with path.open("rb") as file:
        end = 0
        for line in file:
            if not line.endswith(b"\n") or b"\0" in line:  # after a power cut, unwritten blocks read as zeros
                return
            end += len(line)
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            yield record if isinstance(record, dict) else None, end


class RecordWriter:
    """Appends records without a buffer, so that a kill loses none. Anything after the offset `end` is dropped."""

    def __init__(self, path: Path, end: int) -> None:
        self._file = path.open("ab", buffering=0)
        self._file.truncate(end)

    def __enter__(self) -> "RecordWriter":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._file:
            _write(self._file, "", sync=error_type is None)  # NFS may report a full disk only now

    def write(self, record: Cells) -> None:
        _write(self._file, json.dumps(record, ensure_ascii=False) + "\n")

    @contextmanager
    def kept_on_crash(self, record: Cells) -> Iterator[None]:
        """The record stays in the file only if the block raises or the process dies in it. Ctrl-C removes it."""
        end = self._file.seek(0, os.SEEK_END)
        try:
            self.write(record)
            yield
        except KeyboardInterrupt:
            self._file.truncate(end)
            raise
        self._file.truncate(end)


def _write(file: FileIO, text: str, sync: bool = False) -> None:
    data = text.encode(errors="backslashreplace")  # half a surrogate pair has no UTF-8, so it gets JSON's escape
    try:
        while data:
            data = data[file.write(data) :]
        if sync:
            os.fsync(file.fileno())
    except OSError as error:
        raise OSError(f"Writing {file.name} failed: {error.strerror}. Fix that, and run the job again.") from None


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _check_paths(output: Path, side_files: list[Path], input_path: Path) -> None:
    if any(path.exists() and path.samefile(input_path) for path in (output, *side_files)):
        raise ValueError(f"The job would overwrite its input, {input_path}. Name another output.")
    if output.suffix.lower() in NOT_JSON_LINES:
        raise ValueError(f"The output is always JSON Lines, so it should not be called {output.name}. Use .jsonl.")
    if not output.parent.is_dir():
        raise ValueError(f"The output's folder, {output.parent}, does not exist.")
    if output.exists() and not output.is_file():
        raise ValueError(f"The output must be a regular file, from which the job can resume, and {output} is not.")
