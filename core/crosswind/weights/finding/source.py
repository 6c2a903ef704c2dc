"""What every source of a model's files can do, and the plainest source: a folder."""

from pathlib import Path
from typing import Protocol

from crosswind.weights.finding.files import unreadable


class Unreachable(ValueError):
    """The cache lacks a file, and the hub cannot be asked whether it exists."""


class Source(Protocol):
    @property
    def offline(self) -> bool:
        """Whether `find` has learnt that only what is on this machine can be had."""

    def find(self, *names: str) -> Path | None:
        """One of these files, downloaded if need be. Raises `ValueError` if the source fails."""

    def names(self) -> list[str]:
        """Of all the model's files, but for those in subfolders."""

    def location(self) -> Path | str:
        """What transformers should be given, to find the model's tokenizer."""


class Folder:
    offline = True

    def __init__(self, path: Path) -> None:
        self._path = path

    def find(self, *names: str) -> Path | None:
        """The first of these files that exists."""
        for path in (self._path / name for name in names):
            try:
                if path.is_file():
                    return path
                if path.is_symlink():  # as in a folder of the hub's cache that was copied without its blobs
                    raise ValueError(
                        f"{path} is a link to {path.readlink()}, which is missing. "
                        "Download the model again, or copy it with the files that its links lead to (cp -rL)."
                    )
            except OSError as error:
                raise unreadable(path, error) from None
        return None

    def names(self) -> list[str]:
        try:
            return [path.name for path in self._path.iterdir() if path.is_file()]
        except OSError as error:
            raise unreadable(self._path, error) from None

    def location(self) -> Path:
        return self._path
