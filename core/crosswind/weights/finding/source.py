"""What every source of a model's files can do, and the plainest source: a folder."""

from pathlib import Path
from typing import Protocol


class Unreachable(ValueError):
    """The cache lacks a file, and the hub cannot be asked whether it exists."""


class Source(Protocol):
    offline: bool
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
        return next((path for name in names if (path := self._path / name).is_file()), None)

    def names(self) -> list[str]:
        return [path.name for path in self._path.iterdir() if path.is_file()]

    def location(self) -> Path:
        return self._path
