"""Models from ModelScope, through its own package and in its own cache."""

import os
from fnmatch import fnmatch
from pathlib import Path

SWITCHES = ("CROSSWIND_USE_MODELSCOPE", "VLLM_USE_MODELSCOPE")
_SMALL = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]
"""Settings and the tokenizer. They come together, and before any weights."""
_INDEX = "*.index.json"


def use_modelscope() -> bool:
    setting = next((value for name in SWITCHES if (value := os.environ.get(name))), "")
    return setting.strip().lower() in ("1", "true", "yes", "on")


class ModelScope:
    """A model whose weights are in the cache has all its small files there too, so it starts without a request."""

    offline = False

    def __init__(self, model: str, revision: str | None, cache_dir: str | None) -> None:
        self._model = model
        self._revision = revision
        self._cache_dir = str(Path(cache_dir).expanduser()) if cache_dir else None
        self._folder: Path | None = None

    def find(self, *names: str) -> Path | None:
        """The first of these files that is in the cache, or else the first that ModelScope has."""
        folder = self.location()
        if cached := [folder / name for name in names if (folder / name).is_file()]:
            return cached[0]
        for name in names:
            came_already = any(fnmatch(name, pattern) for pattern in _SMALL) and not fnmatch(name, _INDEX)
            if not came_already and (path := self._download([name]) / name).is_file():
                return path
        return None

    def names(self) -> list[str]:
        from modelscope.hub.api import HubApi

        try:
            listed = HubApi().get_model_files(self._model, self._revision or "master")
        except Exception as error:
            raise self._failure(error) from None
        return [entry["Path"] for entry in listed if "/" not in entry["Path"]]

    def location(self) -> Path:
        if self._folder is None:
            self._folder = self._with_small_files()
        return self._folder

    def _with_small_files(self) -> Path:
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
        try:
            from modelscope.hub.snapshot_download import snapshot_download
        except ImportError as error:
            raise ValueError(
                f"{' or '.join(SWITCHES)} is set, but the modelscope package did not import ({error}). "
                "Install Crosswind's modelscope extra, or unset the variable."
            ) from None
        revision = self._revision or "master"  # or else any cached revision would do
        try:
            return Path(snapshot_download(self._model, revision, self._cache_dir, local_files_only=True))
        except Exception:  # which kind means "not cached" differs between versions
            return None

    def _download(self, patterns: list[str], ignored: list[str] | None = None) -> Path:
        from modelscope.hub.snapshot_download import snapshot_download

        if _offline():
            raise ValueError(
                f"{self._model} is not wholly in ModelScope's cache, and HF_HUB_OFFLINE is set. "
                "Start once without it, or pass a folder."
            )
        try:
            return Path(
                snapshot_download(
                    self._model, self._revision, self._cache_dir, allow_patterns=patterns, ignore_patterns=ignored
                )
            )
        except Exception as error:
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> ValueError:
        return ValueError(
            f"{self._model} is not a folder, and ModelScope did not give it ({' '.join(str(error).split())}). "
            "Check the name, the revision and the network, and set MODELSCOPE_API_TOKEN if it is private."
        )


def _offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE
