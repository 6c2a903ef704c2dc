"""Which of a folder's files hold the weights."""

import re
from collections.abc import Iterable
from pathlib import Path

from crosswind.weights.finding.files import read_json
from crosswind.weights.finding.source import LocalFolder
from crosswind.weights.formats.modelslim_files import DESCRIPTION, WEIGHTS

WEIGHT_FILES = {"safetensors": "model.safetensors", "pt": "pytorch_model.bin"}
"""By `load_format`, in order of preference. A sharded checkpoint has `<name>.index.json` instead."""
_SUFFIXES = {"safetensors": (".safetensors",), "pt": (".pt", ".bin")}
_NOT_THE_MODEL = re.compile(r"\d-of-\d|^(adapter_model|consolidated|optimizer|scheduler|training_args)")


def weight_file_names(load_format: str) -> list[str]:
    return [WEIGHT_FILES[name] + suffix for name in _formats(load_format) for suffix in ("", ".index.json")]


def weight_entry(folder: Path, load_format: str) -> Path | None:
    """The file in a folder that holds the weights, or lists their shards."""
    present = LocalFolder(folder).names()
    usual = (name for name in weight_file_names(load_format) if name in present)
    # ModelSlim may have saved its files beside the dense original.
    described = _modelslim_file(present, load_format) if any(map(DESCRIPTION.fullmatch, present)) else None
    name = described or next(usual, None) or sole_weight_file(present, load_format)
    return folder / name if name else None


def weight_files(folder: Path, load_format: str) -> list[Path]:
    """Those that are in the folder. `ModelFiles.fetch_weights` has checked that they include all that are needed."""
    if (entry := weight_entry(folder, load_format)) is None:
        raise ValueError(f"{folder} has none of these: {', '.join(weight_file_names(load_format))}.")
    return [shard for shard in shards(entry) if shard.exists()]


def sole_weight_file(names: Iterable[str], load_format: str) -> str | None:
    """Finds a weight file with an unusual name, such as `gptq_model-4bit-128g.safetensors`, if there is only one."""
    candidates = [name for name in names if not _NOT_THE_MODEL.search(name)]
    if name := _modelslim_file(candidates, load_format):
        return name
    for kind in _formats(load_format):
        if found := [name for name in candidates if name.endswith(_SUFFIXES[kind])]:
            return found[0] if len(found) == 1 else None
    return None


def _modelslim_file(names: Iterable[str], load_format: str) -> str | None:
    found = [name for name in names if WEIGHTS.fullmatch(name)]
    return found[0] if len(found) == 1 and "safetensors" in _formats(load_format) else None


def _formats(load_format: str) -> list[str]:
    return list(WEIGHT_FILES) if load_format == "auto" else [load_format]


def shards(path: Path, skipped: str | None = None) -> list[Path]:
    """The files that hold the tensors: the file itself, or those that an index lists for tensors not `skipped`."""
    if path.suffix != ".json":
        return [path]
    weight_map = read_json(path).get("weight_map")
    weight_map = weight_map if isinstance(weight_map, dict) else {}
    if not weight_map or not all(isinstance(name, str) and Path(name).name == name for name in weight_map.values()):
        raise ValueError(f"{path} must have a weight_map from tensor names to files in the same folder.")
    names = {name for tensor, name in weight_map.items() if not (skipped and re.match(skipped, tensor))}
    return [path.parent / name for name in sorted(names)]
