"""`--image-column`: a cell names a row's images, which go into its conversation."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from crosswind.entrypoints.batch.rows import format_names, normalize_name
from crosswind.errors import InputError

URL = re.compile(r"data:|(https?|file)://", re.IGNORECASE)


class ImageColumn(NamedTuple):
    name: str
    folder: Path
    """The input file's. Whoever names the column trusts its paths, so they need no --allowed-local-media-path."""

    def check_is_among(self, columns: Collection[str]) -> None:
        if normalize_name(self.name) not in map(normalize_name, columns):
            raise ValueError(f"--image-column: no row has {self.name!r}. The columns are {format_names(columns)}.")

    def add_to(self, messages: list[Any], cell: Any) -> list[Any]:
        """A copy, whose first user message begins with the cell's image, or with each of a list."""
        sources = map(self._read_cell, cell if isinstance(cell, list) else [cell])
        images = [{"type": "image", "image": source} for source in sources]
        for index, message in enumerate(messages):
            if isinstance(message, dict) and message.get("role") == "user":
                content = message.get("content") or []
                parts = images + (content if isinstance(content, list) else [content])
                return [*messages[:index], message | {"content": parts}, *messages[index + 1 :]]
        raise InputError(f"It has no user message, which is where its {self.name!r} goes.")

    def _read_cell(self, value: Any) -> str | Path:
        if isinstance(value, dict):  # as Hugging Face's datasets store an image; the reader has made its bytes base64
            value = f"data:;base64,{value['bytes']}" if value.get("bytes") else value.get("path")
        if not isinstance(value, str):
            raise InputError(f"{self.name!r} must be a path, a URL, or a list of them, not {value!r:.80}.")
        return value if URL.match(value) else self.folder / value.strip()
