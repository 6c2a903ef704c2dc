"""Reads a model's JSON files, and builds the errors for files that are damaged or unreadable."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

LFS_POINTER = b"version https://git-lfs"


def read_json(path: Path, expected: type = dict) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"is not valid JSON ({error})") from None
    except OSError as error:
        raise unreadable(path, error) from None
    if not isinstance(content, expected):
        raise ValueError(f"{path} must hold a JSON {'object' if expected is dict else 'list'}.")
    return content


def damaged(path: Path, problem: str) -> ValueError:
    """The message is the file's path, then `problem`, then a remedy."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            return ValueError(f"{path} only points to its content. Fetch that with `git lfs pull` in its folder.")
    # In the hub's cache a file is a link to a blob. A new download reuses that blob unless it is deleted.
    remedy = f"Delete {path.resolve()}, and download it again" if path.is_symlink() else "Download it again"
    return ValueError(f"{path} {problem}. {remedy}.")


def unreadable(path: Path, error: OSError) -> ValueError:
    return ValueError(f"{path!s:.400} cannot be read: {error.strerror}.")
