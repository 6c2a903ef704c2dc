"""Reads a model's JSON files, and says what to do about any file that turns out to be damaged."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

LFS_POINTER = b"version https://git-lfs"


def read_json(path: Path) -> dict[str, Any]:
    content = read_any_json(path)
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return content


def read_any_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"is not valid JSON ({error})") from None
    except OSError as error:
        raise unreadable(path, error) from None


def damaged(path: Path, problem: str) -> ValueError:
    """`problem` goes on from the file's name."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            return ValueError(f"{path} only points to its content. Fetch that with `git lfs pull` in its folder.")
    # In the hub's cache a file is a link, and another download would only link the same bytes again.
    remedy = f"Delete {path.resolve()}, and download it again" if path.is_symlink() else "Download it again"
    return ValueError(f"{path} {problem}. {remedy}.")


def unreadable(path: Path, error: OSError) -> ValueError:
    return ValueError(f"{path!s:.400} cannot be read: {error.strerror}.")
