"""Downloads models from the Hugging Face hub into its cache."""

import errno
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors

from crosswind.errors import one_line
from crosswind.log import logger
from crosswind.weights.finding.source import Unreachable

CANNOT_WRITE = (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOSPC, errno.EDQUOT)
MAX_PARALLEL_DOWNLOADS = 8  # as in huggingface_hub's snapshot_download


class HuggingFaceHub:
    """The first file found pins the commit. Later files come from that commit, with no request if they are cached."""

    def __init__(self, model: str, revision: str | None, cache_dir: str | None) -> None:
        self._model = model
        self._revision = revision
        self._cache_dir = cache_dir
        self._pinned = False
        self.offline = False
        self._offline_reason = ""  # why nothing can be downloaded, and the remedy

    def find(self, *names: str) -> Path | None:
        if not self._pinned:
            return next(filter(None, map(self._pin, names)), None)
        known = {name: self._in_cache(name) for name in names}
        if cached := [path for path in known.values() if isinstance(path, str)]:
            return Path(cached[0])
        return next(filter(None, (self._download(name) for name in names if known[name] is None)), None)

    def download(self, names: Sequence[str]) -> None:
        pool = ThreadPoolExecutor(MAX_PARALLEL_DOWNLOADS)
        try:
            list(pool.map(self.find, names))
        finally:  # after an error or Ctrl-C, do not wait for the other downloads
            pool.shutdown(wait=False, cancel_futures=True)

    def names(self) -> list[str]:
        try:
            return [name for name in hub.list_repo_files(self._model, revision=self._revision) if "/" not in name]
        except Exception as error:
            raise Unreachable(
                f"The hub did not list the files of {self._model} ({one_line(error)}). Pass a folder instead."
            ) from None

    def location(self) -> str:
        return self._model

    def _pin(self, name: str) -> Path | None:
        """Gets a file from the hub's latest commit, or from the cache if that fails, and pins its commit."""
        is_cached = isinstance(self._in_cache(name), str)
        if not self.offline and (reason := self._why_unreachable(name, is_cached)):
            self.offline, self._offline_reason = True, reason
        try:
            path = self._download(name)
        except _CannotWrite as error:
            if not is_cached:
                raise
            logger.warning("%s has changed on the hub, but the cached version is used. %s", self._model, error)
            self.offline, self._offline_reason = True, "the cache cannot be written. Give a writable download_dir"
            path = self._download(name)
        if path:
            self._revision, self._pinned = path.parents[name.count("/")].name, True
        return path

    def _in_cache(self, name: str) -> object:
        """A path, a marker for a file that is known not to exist, or None."""
        try:
            return hub.try_to_load_from_cache(self._model, name, self._cache_dir, self._revision)
        except errors.HFValidationError:
            raise ValueError(
                f"{self._model!r} is neither a folder nor a model name such as 'Qwen/Qwen3-0.6B'."
            ) from None
        except OSError:  # `_download` meets the same error, and reports it
            return None

    def _why_unreachable(self, name: str, is_cached: bool) -> str | None:
        """Sends one request, because huggingface_hub would retry for half a minute on each file that is not cached.

        A busy hub counts as unreachable only if the file is cached. Otherwise those retries are the only way to get it.
        """
        if constants.HF_HUB_OFFLINE:
            return "HF_HUB_OFFLINE is set. Start once without it"
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(self._model, name, revision=self._revision))
        except Exception as error:
            status = _status(error)
            if not status or (is_cached and (status == 429 or status >= 500)):
                return f"the hub does not answer ({one_line(error)}). Check the network and HF_ENDPOINT"
        return None

    def _download(self, name: str) -> Path | None:
        model = self._model
        try:
            path = hub.hf_hub_download(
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
            if self._pinned and _status(error.__cause__) == 404:  # a mirror's 404 has no error code
                return None
            reason = self._offline_reason or (
                f"the hub did not give it ({one_line(error.__cause__ or error)}). "
                "Check the name and the network, set HF_TOKEN if the model is gated or private"
            )
            raise Unreachable(f"{name} of {model} is not in the cache, and {reason}, or pass a folder.") from None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # the HTTP library under huggingface_hub differs between its versions
            problem = f"Downloading {name} of {model} failed ({one_line(error)})."
            if getattr(error, "errno", None) in CANNOT_WRITE:
                remedy = "The cache cannot be written: give a download_dir or an HF_HOME that is writable."
                raise _CannotWrite(f"{problem} {remedy}") from None
            problem += " Check the network, and start again."
        raise ValueError(problem)


class _CannotWrite(ValueError):
    pass


def _status(error: BaseException | None) -> int:
    """The HTTP status behind an error, or 0 if there was no response."""
    return getattr(getattr(error, "response", None), "status_code", 0)
