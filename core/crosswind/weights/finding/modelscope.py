"""Downloads models from ModelScope into its cache, with the modelscope package."""

import functools
import os
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import constants

from crosswind.errors import one_line

VARIABLES = ("CROSSWIND_USE_MODELSCOPE", "VLLM_USE_MODELSCOPE")
_SMALL = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]
"""The configs and the tokenizer. They are downloaded together, before any weights."""
_INDEX = "*.index.json"


def use_modelscope() -> bool:
    setting = next((value for name in VARIABLES if (value := os.environ.get(name))), "")
    return setting.strip().lower() in ("1", "true", "yes", "on")


class ModelScope:
    """A model whose weights are in the cache has all its small files there too, so it starts without a request."""

    offline = False

    def __init__(self, model: str, revision: str | None, cache_dir: str | None) -> None:
        try:
            from modelscope.hub.snapshot_download import snapshot_download
        except ImportError as error:
            raise ValueError(
                f"{' or '.join(VARIABLES)} is set, but the modelscope package did not import ({error}). "
                "Install Crosswind's modelscope extra, or unset the variable."
            ) from None
        self._snapshot_download = functools.partial(snapshot_download, model, cache_dir=cache_dir)
        self._model = model
        self._revision = revision

    def find(self, *names: str) -> Path | None:
        if cached := [self._folder / name for name in names if (self._folder / name).is_file()]:
            return cached[0]
        for name in names:
            is_small = any(fnmatch(name, pattern) for pattern in _SMALL) and not fnmatch(name, _INDEX)
            if not is_small and (path := self._download([name]) / name).is_file():
                return path
        return None

    def download(self, names: Sequence[str]) -> None:
        if missing := [name for name in names if not (self._folder / name).is_file()]:
            self._download(missing)

    def names(self) -> list[str]:
        from modelscope.hub.api import HubApi

        try:
            listed = HubApi().get_model_files(self._model, self._revision or "master")
        except Exception as error:
            raise self._failure(error) from None
        return [entry["Path"] for entry in listed if "/" not in entry["Path"]]

    def location(self) -> Path:
        return self._folder

    @functools.cached_property
    def _folder(self) -> Path:
        """The model's folder in the cache, with its small files downloaded."""
        cached = self._cached()
        if cached and any(path.suffix in (".safetensors", ".bin", ".pt") for path in cached.iterdir()):
            return cached
        try:
            return self._download(_SMALL, ignored=[_INDEX])
        except ValueError:
            if cached is None:
                raise
            return cached  # a tokenizer needs no weights, and nor does `load_format="dummy"`

    def _cached(self) -> Path | None:
        revision = self._revision or "master"  # with None, it would accept any cached revision
        try:
            return Path(self._snapshot_download(revision, local_files_only=True))
        except Exception:  # the exception for "not cached" differs between versions
            return None

    def _download(self, patterns: list[str], ignored: list[str] | None = None) -> Path:
        if constants.HF_HUB_OFFLINE:
            raise ValueError(
                f"{self._model} is not wholly in ModelScope's cache, and HF_HUB_OFFLINE is set. "
                "Start once without it, or pass a folder."
            )
        try:
            return Path(self._snapshot_download(self._revision, allow_patterns=patterns, ignore_patterns=ignored))
        except Exception as error:
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> ValueError:
        return ValueError(
            f"{self._model} is not a folder, and ModelScope did not give it ({one_line(error)}). "
            "Check the name, the revision and the network, and set MODELSCOPE_API_TOKEN if it is private."
        )
