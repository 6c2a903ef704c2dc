"""Identifies inputs and models by content, so that a job notices a change but not a move.

Stored jobs hold these digests: a change to any of them needs a new format version.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from crosswind.weights.adapters.files import CONFIG_FILE, WEIGHT_FILES
from crosswind.weights.finding import weight_files
from crosswind.weights.finding.digests import read_samples

SAMPLES_PER_FILE = 256


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def value_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def adapter_digest(folder: Path) -> str:
    return value_digest(
        [file_digest(path) for name in (CONFIG_FILE, *WEIGHT_FILES) if (path := folder / name).is_file()]
    )


def model_digest(folder: Path, load_format: str) -> str:
    """Covers the two configs, and evenly spaced samples of each weight file."""
    paths = [path for name in ("config.json", "generation_config.json") if (path := folder / name).is_file()]
    if load_format != "dummy":
        paths += weight_files(folder, load_format)
    digest = hashlib.sha256()
    for path in paths:
        digest.update(b"".join(read_samples(path, SAMPLES_PER_FILE)))
    return digest.hexdigest()
