"""One model's files, wherever they come from: its settings at once, and its weights when they are asked for."""

import functools
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from crosswind.backend import WeightFormat
from crosswind.config import EngineConfig
from crosswind.log import logger
from crosswind.weights.finding.files import read_json
from crosswind.weights.finding.hub import Hub
from crosswind.weights.finding.modelscope import ModelScope, use_modelscope
from crosswind.weights.finding.overrides import apply_overrides
from crosswind.weights.finding.shards import only_file, shards, weight_entry, weight_file_names
from crosswind.weights.finding.source import Folder, Source, Unreachable
from crosswind.weights.formats.choice import OLDER_FILES, choose_format

_ONLY_FORMAT = "Crosswind reads checkpoints in transformers' format, and not GGUF."


def source_of(name: str, revision: str | None, cache_dir: str | None) -> Source:
    # Unlike pathlib, these two raise nothing for a name that could not be a path, and take "" for no folder.
    folder = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(folder):  # noqa: PTH112
        return Folder(Path(folder))
    return (ModelScope if use_modelscope() else Hub)(name, revision, cache_dir)


class ModelFiles:
    """Reads the small files at once, so that a model is refused before its weights are downloaded."""

    def __init__(self, engine_config: EngineConfig) -> None:
        self._engine_config = engine_config
        self._name = engine_config.model
        self._load_format = engine_config.load_format
        if self._name.endswith((".gguf", ".safetensors")) and os.path.isfile(self._name):  # noqa: PTH113
            raise ValueError(f"{self._name} is one file, and a model is a folder or a name on the hub. {_ONLY_FORMAT}")
        self._source = source_of(engine_config.model, engine_config.revision, engine_config.download_dir)
        path = self._source.find("config.json")
        if path is None:
            raise ValueError(f"{self._name} has no config.json. {_ONLY_FORMAT}")
        self.folder = path.parent
        self.config = apply_overrides(read_json(path), engine_config)
        stored = str(self.config.get("dtype") or self.config.get("torch_dtype")).removeprefix("torch.")
        self.dtype = stored if stored in ("float16", "bfloat16") else "float32"
        generation_config = self._read_generation_config()
        defaults = generation_config if engine_config.generation_config == "auto" else {}
        self.generation_config = defaults | {"eos_token_id": _eos_ids(generation_config, self.config)}
        _check_portable(self.generation_config)

    def find(self, name: str) -> Path | None:
        """One of the model's files, which may be in a subfolder."""
        return self._source.find(name)

    @property
    def quantised(self) -> bool:
        return bool(self._quantisation)

    def weight_format(self, formats: Mapping[str, type[WeightFormat]]) -> WeightFormat | None:
        """Raises `ValueError` if the checkpoint's cannot be read, or the `quantization` option contradicts it."""
        return choose_format(self._engine_config, self._quantisation, formats)

    def fetch_weights(self) -> Path:
        """Make sure that the weights are in `folder`, in one format only."""
        if self._load_format == "dummy":
            return self.folder
        names = weight_file_names(self._load_format)
        # Only quantised weights may have a name of their own. One that is here already saves asking for the usual ones.
        entry = weight_entry(self.folder, self._load_format) if self.quantised else None
        entry = entry or self._source.find(*names)
        if entry is None and self.quantised and (name := only_file(self._source.names(), self._load_format)):
            entry = self._source.find(name)
        if entry is None:
            raise ValueError(f"{self._name} has none of these: {', '.join(names)}.")
        for shard in shards(entry):
            if self._source.find(shard.name) is None:
                raise ValueError(f"{self._name} lacks {shard.name:.200}, which {entry.name} lists. Download it again.")
        return self.folder

    @functools.cached_property
    def _quantisation(self) -> Mapping[str, Any]:
        settings = self.config.get("quantization_config") or self.config.get("compression_config")
        if settings and not isinstance(settings, Mapping):
            raise ValueError(f"config.json must give quantization_config as an object, not {settings!r:.80}.")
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


def check_tokenizer_files(source: Source) -> None:
    """For when a tokenizer has not loaded: transformers does not say which of its files is damaged or out of reach."""
    if path := source.find("tokenizer.json"):
        read_json(path)
    for name in ("vocab.json", "special_tokens_map.json", "added_tokens.json"):
        with suppress(Unreachable):  # most tokenizers have no such file
            if path := source.find(name):
                read_json(path)


def _check_portable(generation_config: dict[str, Any]) -> None:
    """An engine's process sends these on as MessagePack, which holds less than JSON does."""
    for key, value in generation_config.items():
        try:
            msgspec.msgpack.encode((key, value))
        except (OverflowError, UnicodeError, RecursionError):
            raise ValueError(
                f"The model's {key!a:.80}, in generation_config.json or config.json, is out of range or is not Unicode."
            ) from None


def _eos_ids(*configs: dict[str, Any]) -> list[int]:
    """Each file gives an id, a list of them, or none."""
    given = [config.get("eos_token_id") for config in configs]
    ids = [token for entry in given for token in (entry if isinstance(entry, list) else [entry]) if token is not None]
    if any(type(token) is not int for token in ids):
        raise ValueError(f"eos_token_id in generation_config.json and config.json must be token ids, not {ids!r:.80}.")
    return list(dict.fromkeys(ids))
