"""Checks that the processes which share a model have the same version of it.

ModelScope's cache does not record a commit, and nor does a folder, so the files themselves are compared.
"""

import hashlib
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path

from crosswind.weights.finding.shards import shards, weight_entry

SAMPLE_BYTES = 4096  # stored batch jobs depend on it
SAMPLES_PER_SHARD = 8  # two sets of weights differ nearly everywhere


def file_digests(folder: Path, load_format: str) -> dict[str, str]:
    """Of `config.json` and the weight files that are in the folder, by name."""
    entry = None if load_format == "dummy" else weight_entry(folder, load_format)
    paths = [folder / "config.json", *([entry, *shards(entry)] if entry else ())]
    return {path.name: _digest(path) for path in paths if path.is_file()}


def check_file_digests(folder: Path, expected: Mapping[str, str]) -> None:
    """A file that is missing is skipped, because a node downloads only the shards that it needs."""
    for name, digest in expected.items():
        if (path := folder / name).is_file() and _digest(path) != digest:
            raise ValueError(
                f"{path} on {socket.gethostname()} differs from the file that the model was started with. Every node "
                "needs the same version: download the model again on each, or give a tag or a commit as revision."
            )


def read_samples(path: Path, count: int) -> Iterator[bytes]:
    """The file's size, and about `count` evenly spaced parts. Reading all of a model's weights would take minutes."""
    size = path.stat().st_size
    yield b"%d:" % size
    with path.open("rb") as file:
        for offset in range(0, size, max(size // count, SAMPLE_BYTES)):
            file.seek(offset)
            yield file.read(SAMPLE_BYTES)


def _digest(path: Path) -> str:
    data = path.read_bytes() if path.suffix == ".json" else b"".join(read_samples(path, SAMPLES_PER_SHARD))
    return hashlib.sha256(data).hexdigest()
