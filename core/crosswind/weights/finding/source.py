"""The interface for a place that a model's files come from, and its implementation for a local folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from crosswind.weights.finding.files import unreadable


class Unreachable(ValueError):
    """The cache lacks a file, and the hub cannot be asked whether it exists."""


class ModelSource(Protocol):
    offline: bool
    """True once it is known that nothing can be downloaded."""

    def find(self, *names: str) -> Path | None:
        """The first of these files that exists, downloaded if none is cached. Raises `ValueError` on a failure."""

    def download(self, names: Sequence[str]) -> None:
        """Downloads, in parallel, those of these files that exist and are not cached. Call `find` first."""

    def names(self) -> list[str]:
        """The names of the model's files, without those in subfolders."""

    def location(self) -> Path | str:
        """The folder or hub name to pass to transformers, so that it finds the model's tokenizer or code."""


class LocalFolder:
    offline = True

    def __init__(self, path: Path) -> None:
        self._path = path

    def find(self, *names: str) -> Path | None:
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

    def download(self, names: Sequence[str]) -> None:
        pass

    def names(self) -> list[str]:
        try:
            return [path.name for path in self._path.iterdir() if path.is_file()]
        except OSError as error:
            raise unreadable(self._path, error) from None

    def location(self) -> Path:
        return self._path
