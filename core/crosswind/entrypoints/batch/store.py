"""What a job keeps on disk. Every later release must open it; docs/batch.md describes it.

The output's whole lines are the only record of progress, so there is no second one to disagree with after a crash.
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
OPTIONAL = ("generation_config",)
"""Settings that a job of this version may lack, and then takes any value of."""
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # as NFS and Lustre answer, if they are mounted so
START_OVER = "To start over, delete the output or name another."


class Store:
    """The output and its job file, which is locked until `close`. While the output is empty, the job is a new one."""

    def __init__(self, output: Path, source: Path) -> None:
        self.output = output = output.resolve()
        self.retry = output.with_name(f"{output.name}.retry")
        """The next output, while failed rows are redone."""
        self._path = output.with_name(f"{output.name}.job")
        _check_paths(output, [self.retry, self._path], source)
        if _has_content(output) and not _has_content(self._path):
            raise ValueError(f"{output} exists, but no {self._path.name} says which job wrote it. {START_OVER}")
        self._file = self._path.open("a+b", buffering=0)
        try:
            self._lock()
            self._stored = self._read() if _has_content(output) else None
            if self._stored is None:
                self.retry.unlink(missing_ok=True)
        except BaseException:
            self._file.close()
            raise

    @property
    def is_new(self) -> bool:
        return self._stored is None

    def check(self, settings: dict[str, Any]) -> None:
        """Refuse to resume a job in which one of these was otherwise."""
        if self._stored is None:
            return
        for name, value in settings.items():
            if (was := self._stored.get(name, value if name in OPTIONAL else None)) != value:
                shown = "" if name.endswith("_digest") else f" ({was!r:.200}, and now {value!r:.200})"
                what = name.removesuffix("_digest").replace("_", " ")
                raise ValueError(
                    f"{self.output} was begun with another {what}{shown}. To resume, go back to that. {START_OVER}"
                )

    def begin(self, settings: dict[str, Any]) -> None:
        """Call it before the first row is written."""
        self.check(settings)
        if self._stored is None:
            given = {name: value for name, value in settings.items() if value is not None}
            self._file.truncate(0)
            _write(self._file, json.dumps({"format_version": FORMAT_VERSION, "settings": given}, indent=2) + "\n")
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if not _has_content(self._path):
            self._path.unlink(missing_ok=True)
        self._file.close()

    def _lock(self) -> None:
        """The system drops the lock when the process dies, however it dies."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ours = os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())  # a closing job may remove it
        except (BlockingIOError, FileNotFoundError):
            ours = False
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
            logger.warning("This file system has no locks, so nothing stops a second job from writing %s.", self.output)
            return
        if not ours:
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
    """Each whole line's object, or None if it holds none, and the offset of its end. A torn tail is left out."""
    if not path.exists():
        return
    with path.open("rb") as file:
        end = 0
        for line in file:
            if not line.endswith(b"\n") or b"\0" in line:  # zeros are what a power cut leaves of unwritten blocks
                return
            end += len(line)
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            yield record if isinstance(record, dict) else None, end


class Writer:
    """Nothing waits in a buffer for a kill to lose."""

    def __init__(self, file: FileIO) -> None:
        self._file = file

    def write(self, record: Cells) -> None:
        _write(self._file, json.dumps(record, ensure_ascii=False) + "\n")

    @contextmanager
    def in_case_of_a_crash(self, record: Cells) -> Iterator[None]:
        """The record stays in the file only if the block fails, or the process dies in it. Ctrl-C is neither."""
        end = self._file.seek(0, os.SEEK_END)
        try:
            self.write(record)
            yield
        except KeyboardInterrupt:
            self._file.truncate(end)
            raise
        self._file.truncate(end)


@contextmanager
def appending(path: Path, end: int) -> Iterator[Writer]:
    """Whatever lies past the offset `end` is dropped."""
    with path.open("ab", buffering=0) as file:
        file.truncate(end)
        yield Writer(file)
        with _naming(file):  # NFS may tell of a full disk only now
            os.fsync(file.fileno())


def _write(file: Any, text: str) -> None:
    data = text.encode(errors="backslashreplace")  # half a surrogate pair has no UTF-8, and gets JSON's escape
    with _naming(file):
        while data:
            data = data[file.write(data) :]


@contextmanager
def _naming(file: Any) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"Writing {file.name} failed: {error.strerror}. Mend that, and run the job again.") from None


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _check_paths(output: Path, beside: list[Path], source: Path) -> None:
    if any(path.exists() and path.samefile(source) for path in (output, *beside)):
        raise ValueError(f"The job would overwrite its input, {source}. Name another output.")
    if output.suffix.lower() in NOT_JSON_LINES:
        raise ValueError(f"The output is always JSON Lines, so it should not be called {output.name}. Use .jsonl.")
    if not output.parent.is_dir():
        raise ValueError(f"The output's folder, {output.parent}, does not exist.")
    if output.exists() and not output.is_file():
        raise ValueError(f"The output must be a regular file, from which the job can resume, and {output} is not.")
