"""A model's files, from any source. The configs are read at once, and the weights are downloaded on request."""

import functools
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from crosswind.backend import WeightFormat
from crosswind.config import EngineConfig
from crosswind.log import logger
from crosswind.weights.finding.files import read_json
from crosswind.weights.finding.overrides import apply_overrides
from crosswind.weights.finding.shards import shards, sole_weight_file, weight_entry, weight_file_names
from crosswind.weights.finding.source import LocalFolder, ModelSource, Unreachable
from crosswind.weights.formats.choice import SETTINGS_FILES, choose_format
from crosswind.weights.formats.modelslim_files import DESCRIPTION, DESCRIPTION_FILE, METHOD, OLDER_DESCRIPTION_FILES

_ONLY_FORMAT = "Crosswind reads checkpoints in transformers' format, and not GGUF."
_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".pt", ".json")
_BFLOAT16_TYPES = ("gpt_oss", "minimax_m2")
"""These are published in bfloat16, with no dtype in `config.json`. An accelerator would otherwise get float16."""


def source_of(name: str, revision: str | None, cache_dir: str | None) -> ModelSource:
    # pathlib would raise for a name that cannot be a path, and would take "" for the current folder.
    folder = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(folder):  # noqa: PTH112
        return LocalFolder(Path(folder))
    from crosswind.weights.finding.hub import HuggingFaceHub  # slow to import, and a folder does not need it
    from crosswind.weights.finding.modelscope import ModelScope, use_modelscope

    cache_dir = str(Path(cache_dir).expanduser()) if cache_dir else None
    return (ModelScope if use_modelscope() else HuggingFaceHub)(name, revision, cache_dir)


def pin_revision(config: EngineConfig, folder: Path) -> EngineConfig:
    """The config with the commit that was downloaded to `folder`. A branch may move before another node asks for it."""
    is_snapshot = folder.parts[-3:-1] == ("models--" + config.model.replace("/", "--"), "snapshots")
    return replace(config, revision=folder.name) if is_snapshot else config


class ModelFiles:
    """Reads the configs first, so that an unsupported model is refused before its weights are downloaded."""

    def __init__(self, engine_config: EngineConfig) -> None:
        self._engine_config = engine_config
        self._name = engine_config.model
        if self._name.endswith(_FILE_SUFFIXES) and os.path.isfile(self._name):  # noqa: PTH113
            raise ValueError(f"{self._name} is one file, and a model is a folder or a name on the hub. {_ONLY_FORMAT}")
        self._source = source_of(engine_config.model, engine_config.revision, engine_config.download_dir)
        self.find = self._source.find
        path = self.find("config.json")
        if path is None:
            raise ValueError(f"{self._name} has no config.json. {_ONLY_FORMAT}")
        self.folder = path.parent
        self.config = apply_overrides(read_json(path), engine_config)
        nested = self.config.get("text_config")
        self._levels = [self.config, nested] if isinstance(nested, dict) else [self.config]
        """A model that also sees may give its dtype, EOS ids and quantisation only in `text_config`."""
        self.dtype = _stored_dtype(self._levels)
        generation_config = self._read_generation_config()
        defaults = generation_config if engine_config.generation_config == "auto" else {}
        self.generation_config = defaults | {"eos_token_id": _eos_ids(generation_config, *self._levels)}
        _check_serialisable(self.generation_config)

    @property
    def quantised(self) -> bool:
        return bool(self.quantisation)

    def weight_format(self, formats: Mapping[str, type[WeightFormat]]) -> WeightFormat | None:
        """Raises `ValueError` if the format is unsupported, or if the `quantization` option contradicts it."""
        return choose_format(self._engine_config, self.quantisation, formats)

    def fetch_weights(self, skipped: str | None = None) -> Path:
        """Downloads the weights into `folder` if they are not there yet, in one file format only.

        A shard is left out if the names of all its tensors match `skipped`, which is `Storage.skipped`.
        """
        if (load_format := self._engine_config.load_format) == "dummy":
            return self.folder
        names = weight_file_names(load_format)
        # Only quantised weights may have an unusual name. If such a file is cached, the hub need not be asked.
        entry = weight_entry(self.folder, load_format) if self.quantised else None
        entry = entry or self.find(*names)
        if entry is None and self.quantised and (name := sole_weight_file(self._source.names(), load_format)):
            entry = self.find(name)
        if entry is None and not self.quantised and any(self.folder.glob("quant_model_weight*")):
            raise ValueError(f"{self._name} has ModelSlim's weights, but no {DESCRIPTION_FILE}. Download that too.")
        if entry is None:
            raise ValueError(f"{self._name} has none of these: {', '.join(names)}.")
        shard_names = [shard.name for shard in shards(entry, skipped)]
        self._source.download(shard_names)
        for name in shard_names:
            if self.find(name) is None:
                raise ValueError(f"{self._name} lacks {name:.200}, which {entry.name} lists. Download it again.")
        return self.folder

    @functools.cached_property
    def quantisation(self) -> Mapping[str, Any]:
        settings = self.config.get("quantization_config") or self.config.get("compression_config")
        settings = settings or self._levels[-1].get("quantization_config")
        if settings and not isinstance(settings, Mapping):
            raise ValueError(f"config.json must give quantization_config as an object, not {settings!r:.80}.")
        if description := self._find_modelslim_description(settings or {}):
            return read_json(description) | {"quant_method": METHOD}
        return settings or (read_json(path) if (path := self._find_settings(SETTINGS_FILES)) else {})

    def _find_modelslim_description(self, settings: Mapping[str, Any]) -> Path | None:
        """It overrides `config.json`, where ModelSlim may have left settings for MindIE, or those of the original."""
        present = sorted(filter(DESCRIPTION.fullmatch, LocalFolder(self.folder).names()))
        if len(present) > 1 and DESCRIPTION_FILE not in present:
            raise ValueError(f"{self._name} has both {present[0]} and {present[1]}. Keep one checkpoint in a folder.")
        if present:
            return self._find_settings(present)
        if settings.get("quant_method", METHOD) != METHOD:
            return None
        # Each name costs a request to the hub, so the older ones are tried only if there is a sign of them.
        is_likely = "quantize" in self.config or self._engine_config.quantization == METHOD
        return self._find_settings((DESCRIPTION_FILE, *OLDER_DESCRIPTION_FILES * is_likely))

    def _find_settings(self, names: Sequence[str]) -> Path | None:
        try:
            return self.find(*names)
        except Unreachable:  # if the weights turn out to be quantised, the loader reports it
            return None

    def _read_generation_config(self) -> dict[str, Any]:
        try:
            path = self.find("generation_config.json")
        except Unreachable:
            logger.warning("generation_config.json of %s is out of reach, so none is used.", self._name)
            return {}
        return read_json(path) if path else {}


def check_tokenizer_files(source: ModelSource) -> None:
    """Called when a tokenizer fails to load, because transformers does not say which file is damaged or missing."""
    if path := source.find("tokenizer.json"):
        read_json(path)
    for name in ("vocab.json", "special_tokens_map.json", "added_tokens.json"):
        with suppress(Unreachable):  # most tokenizers have no such file
            if path := source.find(name):
                read_json(path)


def _stored_dtype(levels: list[dict[str, Any]]) -> str:
    default = "bfloat16" if levels[0].get("model_type") in _BFLOAT16_TYPES else "float32"
    given = (level.get(key) for level in levels for key in ("dtype", "torch_dtype"))
    stored = str(next(filter(None, given), default)).removeprefix("torch.")
    return stored if stored in ("float16", "bfloat16") else "float32"


def _check_serialisable(generation_config: dict[str, Any]) -> None:
    """The engine process sends this config as MessagePack, which cannot hold every JSON value."""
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
