"""What a job keeps on disk. docs/batch.md describes the format, which every later release must read.

The output's complete lines are the only record of progress, so no second record can contradict them after a crash.
"""

import errno
import fcntl
import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any

from crosswind.entrypoints.batch.records import RecordFile, file_size, is_at, write_all
from crosswind.entrypoints.batch.snapshot import FileChangedError
from crosswind.log import logger

FORMAT_VERSION = 1
NOT_JSON_LINES = (".csv", ".tsv", ".parquet", ".gz", ".xlsx")
OPTIONAL_SETTINGS = ("generation_config",)
"""If a stored job lacks one of these settings, it resumes with any value of it."""
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # from NFS and Lustre, when mounted without locks
CHECK_INTERVAL = 1.0  # seconds; on NFS, looking at a path forces pending writes out to the server
START_OVER = "To start over, delete the output or name another."


class JobStore:
    """The output and its job file, which is locked until `close`. A job whose output is empty counts as new."""

    def __init__(self, output: Path, input_path: Path) -> None:
        output = output.resolve()
        retry, self._path = (output.with_name(f"{output.name}.{suffix}") for suffix in ("retry", "job"))
        _check_paths(output, [retry, self._path], input_path)
        if file_size(output) and not file_size(self._path):
            raise ValueError(f"{output} exists, but no {self._path.name} says which job wrote it. {START_OVER}")
        self._file = self._open_locked(output)
        try:
            self.output = RecordFile(output)
            self.is_new = not file_size(output)
            self._content = b"" if self.is_new else self._read()
            """What the job file must hold."""
            self._stored = {} if self.is_new else self._parse_settings()
            if self.is_new:
                retry.unlink(missing_ok=True)
            self.retry = RecordFile(retry)
            """The next output, while failed rows are redone."""
        except BaseException:
            self._file.close()
            raise
        self._next_check = 0.0

    def check_settings(self, settings: dict[str, Any]) -> None:
        """Refuses to resume a job that was begun with other values."""
        if self.is_new:
            return
        for name, value in settings.items():
            if (was := self._stored.get(name, value if name in OPTIONAL_SETTINGS else None)) != value:
                shown = "" if name.endswith("_digest") else f" ({was!r:.200}, and now {value!r:.200})"
                what = name.removesuffix("_digest").replace("_", " ")
                raise ValueError(
                    f"{self.output.path} was begun with another {what}{shown}. To resume, go back to that. {START_OVER}"
                )

    def begin(self, settings: dict[str, Any]) -> None:
        """Call it before the first row is written."""
        self.check_settings(settings)
        self.output.check_path()
        if self.is_new:
            given = {name: value for name, value in settings.items() if value is not None}
            self._content = json.dumps({"format_version": FORMAT_VERSION, "settings": given}, indent=2).encode() + b"\n"
            self._save()

    def check_if_due(self) -> None:
        """Call it for each row, so that a job does not go on for long writing to a file that has been deleted."""
        if time.monotonic() >= self._next_check:
            self._check_files()
            self._next_check = time.monotonic() + CHECK_INTERVAL

    @contextmanager
    def retrying(self) -> Iterator[RecordFile]:
        """Opens the retry file. When the block ends, that file replaces the output."""
        retry = self.retry
        try:
            with retry.appending():
                shutil.copymode(self.output.path, retry.path)
                yield retry
            retry.check_content()
        except FileChangedError as error:
            if error.path == retry.path:  # nothing in it can be trusted; an empty one makes the next run retry again
                retry.path.unlink(missing_ok=True)
                retry.path.touch()
            raise
        self.output.snapshot()  # raises if the output was edited, because the rename would discard that edit
        retry_path, retry.path = retry.path, retry.path.replace(self.output.path)
        self.output, self.retry = retry, RecordFile(retry_path)

    def finish(self) -> None:
        """Raises unless the file at the output's path holds every record."""
        self.output.check_content()
        self._check_files()

    def close(self) -> None:
        with suppress(OSError, ValueError):  # the error that stopped the job is the one to report
            if self._content:
                self._check_files()
            elif is_at(self._file, self._path) and not file_size(self._path):
                self._path.unlink()
        self._file.close()

    def _check_files(self) -> None:
        self.output.check_path()  # first, because the job file must never come to describe another job's output
        if self.retry.is_open:
            self.retry.check_path()
        if not is_at(self._file, self._path) or self._read() != self._content:
            self._save()
            logger.warning("%s was changed or deleted while the job ran. It has been restored.", self._path)

    def _save(self) -> None:
        if not is_at(self._file, self._path):
            with self._file:
                self._file = self._open_locked(self.output.path)
        self._file.truncate(0)
        write_all(self._file, self._content, sync=True)

    def _open_locked(self, output: Path) -> FileIO:
        """The system drops the lock when the process dies, however it dies."""
        file = self._path.open("a+b", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if is_at(file, self._path):  # a job that was closing may have removed it
                return file
        except OSError as error:
            if error.errno in NO_LOCKS:
                logger.warning("This file system has no locks, so nothing stops a second job from writing %s.", output)
                return file
            if not isinstance(error, BlockingIOError):
                file.close()
                raise
        file.close()
        raise ValueError(f"Another job is writing {output}. Wait for it, or name another output.")

    def _read(self) -> bytes:
        self._file.seek(0)
        return self._file.readall()

    def _parse_settings(self) -> dict[str, Any]:
        try:
            content = json.loads(self._content)
            version = content["format_version"]
            if version <= FORMAT_VERSION:
                return dict(content["settings"])
        except (ValueError, TypeError, KeyError, RecursionError):
            raise ValueError(f"{self._path} is damaged. {START_OVER}") from None
        raise ValueError(f"{self._path} has format version {version}, which needs a newer Crosswind.")


def _check_paths(output: Path, side_files: list[Path], input_path: Path) -> None:
    if any(path.exists() and path.samefile(input_path) for path in (output, *side_files)):
        raise ValueError(f"The job would overwrite its input, {input_path}. Name another output.")
    if output.suffix.lower() in NOT_JSON_LINES:
        raise ValueError(
            f"The output is always JSON Lines, so call it .jsonl. For a table, add --export {output.name}."
        )
    if not output.parent.is_dir():
        raise ValueError(f"The output's folder, {output.parent}, does not exist.")
    if output.exists() and not output.is_file():
        raise ValueError(f"The output must be a regular file, from which the job can resume, and {output} is not.")
