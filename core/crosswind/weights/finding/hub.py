"""Models from the Hugging Face hub, by way of its cache."""

import errno
from pathlib import Path

from crosswind.log import logger
from crosswind.weights.finding.source import Unreachable

CANNOT_WRITE = (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOSPC, errno.EDQUOT)


class Hub:
    """The first file found fixes the commit. All others come from it, and from the cache without asking the hub."""

    def __init__(self, model: str, revision: str | None, cache_dir: str | None) -> None:
        self._model = model
        self._revision = revision
        self._cache_dir = Path(cache_dir).expanduser() if cache_dir else None
        self._pinned = False
        self._obstacle: str | None = None  # why nothing can be downloaded, and what to do about it

    @property
    def offline(self) -> bool:
        return self._obstacle is not None

    def find(self, *names: str) -> Path | None:
        """The first of these files that is in the cache, or else the first that the hub has."""
        if not self._pinned:
            return next(filter(None, map(self._pin, names)), None)
        known = {name: self._in_cache(name) for name in names}
        if cached := [path for path in known.values() if isinstance(path, str)]:
            return Path(cached[0])
        return next(filter(None, (self._download(name) for name in names if known[name] is None)), None)

    def names(self) -> list[str]:
        from huggingface_hub import list_repo_files

        try:
            return [name for name in list_repo_files(self._model, revision=self._revision) if "/" not in name]
        except Exception as error:
            raise Unreachable(
                f"The hub did not list the files of {self._model} ({_one_line(error)}). Pass a folder instead."
            ) from None

    def location(self) -> str:
        return self._model

    def _pin(self, name: str) -> Path | None:
        """The file as of the hub's latest commit, or as the cache has it if that cannot be had."""
        is_cached = isinstance(self._in_cache(name), str)
        self._obstacle = self._obstacle or self._try_hub(name, is_cached)
        try:
            path = self._download(name)
        except _CannotWrite as error:
            if not is_cached:
                raise
            logger.warning("%s has changed on the hub, but the cached version is used. %s", self._model, error)
            self._obstacle = "the cache cannot be written. Give a download_dir that can be"
            path = self._download(name)
        if path:
            self._revision, self._pinned = path.parents[name.count("/")].name, True
        return path

    def _in_cache(self, name: str) -> object:
        """A path, a marker for a file that is known not to exist, or None."""
        from huggingface_hub import errors, try_to_load_from_cache  # slow to import, and a folder does not need it

        try:
            return try_to_load_from_cache(self._model, name, self._cache_dir, self._revision)
        except errors.HFValidationError:
            raise ValueError(
                f"{self._model!r} is neither a folder nor a model name such as 'Qwen/Qwen3-0.6B'."
            ) from None
        except OSError:  # `_download` explains it
            return None

    def _try_hub(self, name: str, is_cached: bool) -> str | None:
        """The obstacle, after one try. For each file that the cache lacks, huggingface_hub goes on for half a minute.

        That patience is left to it where the hub is only busy, and there is no other way to the model.
        """
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

        if constants.HF_HUB_OFFLINE:
            return "HF_HUB_OFFLINE is set. Start once without it"
        try:
            get_hf_file_metadata(hf_hub_url(self._model, name, revision=self._revision))
        except Exception as error:
            status = _status(error)
            if not status or (is_cached and (status == 429 or status >= 500)):
                return f"the hub does not answer ({_one_line(error)}). Check the network and HF_ENDPOINT"
        return None

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import constants, errors, hf_hub_download

        model = self._model
        try:
            path = hf_hub_download(
                model, name, revision=self._revision, cache_dir=self._cache_dir, local_files_only=self.offline
            )
            return Path(path)
        except errors.GatedRepoError:
            problem = f"{model} is gated. Accept its terms at {constants.ENDPOINT}/{model}, and set HF_TOKEN."
        except errors.RepositoryNotFoundError:
            problem = f"{model} is neither a folder nor on the hub. Check the name; if it is private, set HF_TOKEN."
        except errors.RevisionNotFoundError:
            problem = f"{model} has no revision {self._revision!r}. Give a branch, a tag or a commit."
        except errors.LocalEntryNotFoundError as error:
            if self._pinned and _status(error.__cause__) == 404:  # a mirror may not say what it is that it lacks
                return None
            obstacle = self._obstacle or (
                f"the hub did not give it ({_one_line(error.__cause__ or error)}). "
                "Check the name and the network, set HF_TOKEN if the model is gated or private"
            )
            raise Unreachable(f"{name} of {model} is not in the cache, and {obstacle}, or pass a folder.") from None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # the HTTP library under huggingface_hub differs between its versions
            problem = f"Downloading {name} of {model} failed ({_one_line(error)})."
            if getattr(error, "errno", None) in CANNOT_WRITE:
                remedy = "The cache cannot be written: give a download_dir or an HF_HOME that can be."
                raise _CannotWrite(f"{problem} {remedy}") from None
            problem += " Check the network, and start again."
        raise ValueError(problem)


class _CannotWrite(ValueError):
    pass


def _status(error: BaseException | None) -> int:
    """That of the HTTP response behind an error, or 0 if there was none."""
    return getattr(getattr(error, "response", None), "status_code", 0)


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__
