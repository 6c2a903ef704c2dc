"""Finds a model's files, in a folder or on the Hugging Face hub."""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from crosswind.backend import WeightFormat
from crosswind.config import EngineConfig
from crosswind.log import logger
from crosswind.weights.overrides import apply_overrides
from crosswind.weights.quantisation import OLDER_FILES, choose_format
from crosswind.weights.sources import Folder, Unreachable, source_of

WEIGHT_FILES = {"safetensors": "model.safetensors", "pt": "pytorch_model.bin"}
"""By `load_format`, in order of preference. A sharded checkpoint has `<name>.index.json` instead."""
_SUFFIXES = {"safetensors": (".safetensors",), "pt": (".pt", ".bin")}
_NOT_THE_MODEL = re.compile(r"\d-of-\d|^(adapter_model|consolidated|optimizer|scheduler|training_args)")


class ModelFiles:
    """Reads the small files at once, so that a model is refused before its weights are downloaded."""

    def __init__(self, engine_config: EngineConfig) -> None:
        self._options = engine_config
        self._name = engine_config.model
        self._load_format = engine_config.load_format
        self._source = source_of(engine_config.model, engine_config.revision, engine_config.download_dir)
        path = self._source.find("config.json")
        if path is None:
            raise ValueError(f"{self._name} has no config.json. Crosswind reads checkpoints in transformers' format.")
        self.folder = path.parent
        self.config = apply_overrides(read_json(path), engine_config)
        stored = str(self.config.get("dtype") or self.config.get("torch_dtype")).removeprefix("torch.")
        self.dtype = stored if stored in ("float16", "bfloat16") else "float32"
        generation_config = self._read_generation_config()
        defaults = generation_config if engine_config.generation_config == "auto" else {}
        self.generation_config = defaults | {"eos_token_id": _eos_ids(generation_config, self.config)}

    def find(self, name: str) -> Path | None:
        """One of the model's files, which may be in a subfolder."""
        return self._source.find(name)

    @property
    def quantised(self) -> bool:
        return bool(self._quantisation)

    def weight_format(self, formats: Mapping[str, type[WeightFormat]]) -> WeightFormat | None:
        """Raises `ValueError` if the checkpoint's cannot be read, or the `quantization` option contradicts it."""
        return choose_format(self._options, self._quantisation, formats)

    def fetch_weights(self) -> Path:
        """Make sure that the weights are in `folder`, in one format only."""
        if self._load_format == "dummy":
            return self.folder
        names = weight_file_names(self._load_format)
        entry = weight_entry(self.folder, self._load_format) if self.quantised else None
        entry = entry or self._source.find(*names)
        if entry is None and self.quantised and (name := _only_file(self._source.names(), self._load_format)):
            entry = self._source.find(name)
        if entry is None:
            raise ValueError(f"{self._name} has none of these: {', '.join(names)}.")
        for shard in shards(entry):
            if self._source.find(shard.name) is None:
                raise ValueError(f"{self._name} lacks {shard.name}, which {entry.name} lists. Download it again.")
        return self.folder

    @functools.cached_property
    def _quantisation(self) -> Mapping[str, Any]:
        settings = self.config.get("quantization_config") or self.config.get("compression_config")
        if settings and not isinstance(settings, Mapping):
            raise ValueError(f"config.json must give quantization_config as an object, not {settings!r}.")
        try:
            return settings or (read_json(path) if (path := self._source.find(*OLDER_FILES)) else {})
        except Unreachable:  # should the weights be quantised after all, the loader says so
            return {}

    def _read_generation_config(self) -> dict[str, Any]:
        try:
            path = self._source.find("generation_config.json")
        except Unreachable:
            logger.warning("generation_config.json of %s is out of reach, if it has one. Going without.", self._name)
            return {}
        return read_json(path) if path else {}


def _eos_ids(*configs: dict[str, Any]) -> list[int]:
    """Each file gives an id, a list of them, or none."""
    given = [config.get("eos_token_id") for config in configs]
    ids = [token for entry in given for token in (entry if isinstance(entry, list) else [entry]) if token is not None]
    if any(type(token) is not int for token in ids):
        raise ValueError(f"eos_token_id in generation_config.json and config.json must be token ids, not {ids!r}.")
    return list(dict.fromkeys(ids))


def weight_file_names(load_format: str) -> list[str]:
    return [WEIGHT_FILES[name] + suffix for name in _formats(load_format) for suffix in ("", ".index.json")]


def weight_entry(folder: Path, load_format: str) -> Path | None:
    """The file in a folder that holds the weights, or lists their shards."""
    present = Folder(folder).names()
    usual = (name for name in weight_file_names(load_format) if name in present)
    return folder / name if (name := next(usual, None) or _only_file(present, load_format)) else None


def weight_files(folder: Path, load_format: str) -> list[Path]:
    if (entry := weight_entry(folder, load_format)) is None:
        raise ValueError(f"{folder} has none of these: {', '.join(weight_file_names(load_format))}.")
    return shards(entry)


def _only_file(names: Iterable[str], load_format: str) -> str | None:
    """Early quantisers named the weights as they liked: `gptq_model-4bit-128g.safetensors`, `sq-llama-7b-w4-s0.pt`."""
    whole = [name for name in names if not _NOT_THE_MODEL.search(name)]
    for kind in _formats(load_format):
        if found := [name for name in whole if name.endswith(_SUFFIXES[kind])]:
            return found[0] if len(found) == 1 else None
    return None


def _formats(load_format: str) -> list[str]:
    return list(WEIGHT_FILES) if load_format == "auto" else [load_format]


def shards(path: Path) -> list[Path]:
    """The files that hold the tensors: those that an index lists, or the file itself."""
    if path.suffix != ".json":
        return [path]
    weight_map = read_json(path).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise ValueError(f"{path} must have a weight_map from tensor names to files in the same folder.")
    return [path.parent / name for name in sorted(set(names))]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Mend it, or download it again.") from None
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return content
