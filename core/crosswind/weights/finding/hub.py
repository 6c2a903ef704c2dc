"""Models from the Hugging Face hub, by way of its cache."""

from pathlib import Path

from crosswind.weights.finding.source import Unreachable


class Hub:
    """The first file found fixes the commit. All others come from it, and from the cache without asking the hub."""

    def __init__(self, model: str, revision: str | None, cache_dir: str | None) -> None:
        self._model = model
        self._revision = revision
        self._cache_dir = Path(cache_dir).expanduser() if cache_dir else None
        self._pinned = False
        self.offline = False

    def find(self, *names: str) -> Path | None:
        """The first of these files that is in the cache, or else the first that the hub has."""
        unknown = []
        for name in names:
            known = self._in_cache(name)
            if isinstance(known, str):
                if self._pinned:
                    return Path(known)
                self.offline = not self._answers(name)
            if not self._pinned or known is None:
                unknown.append(name)
        for name in unknown:
            if path := self._download(name):
                self._revision, self._pinned = path.parents[name.count("/")].name, True
                return path
        return None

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

    def _in_cache(self, name: str) -> object:
        """A path, a marker for a file that is known not to exist, or None."""
        from huggingface_hub import errors, try_to_load_from_cache  # slow to import, and a folder does not need it

        try:
            return try_to_load_from_cache(self._model, name, self._cache_dir, self._revision)
        except errors.HFValidationError:  # `_download` explains it
            return None

    def _answers(self, name: str) -> bool:
        """One try. For each file that the cache knows nothing of, huggingface_hub would go on for half a minute."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        try:
            get_hf_file_metadata(hf_hub_url(self._model, name, revision=self._revision))
        except Exception as error:
            return 0 < _status(error) < 500
        return True

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import constants, errors, hf_hub_download

        model = self._model
        try:
            path = hf_hub_download(
                model, name, revision=self._revision, cache_dir=self._cache_dir, local_files_only=self.offline
            )
            return Path(path)
        except errors.HFValidationError:
            problem = f"{model!r} is neither a folder nor a model name such as 'Qwen/Qwen3-0.6B'."
        except errors.GatedRepoError:
            problem = f"{model} is gated. Accept its terms at {constants.ENDPOINT}/{model}, and set HF_TOKEN."
        except errors.RepositoryNotFoundError:
            problem = f"{model} is neither a folder nor on the hub. Check the name; if it is private, set HF_TOKEN."
        except errors.RevisionNotFoundError:
            problem = f"{model} has no revision {self._revision!r}. Give a branch, a tag or a commit."
        except errors.LocalEntryNotFoundError as error:
            if self._pinned and _status(error.__cause__) == 404:  # a mirror may not say what it is that it lacks
                return None
            if constants.HF_HUB_OFFLINE:
                cause = "HF_HUB_OFFLINE is set. Start once without it"
            elif self.offline:
                cause = "the hub does not answer. Check the network"
            else:
                cause = (
                    f"the hub did not give it ({_one_line(error.__cause__ or error)}). "
                    "Check the name and the network, set HF_TOKEN if the model is gated or private"
                )
            raise Unreachable(f"{name} of {model} is not in the cache, and {cause}, or pass a folder.") from None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # the HTTP library under huggingface_hub differs between its versions
            problem = (
                f"Downloading {name} of {model} failed ({_one_line(error)}). "
                "Check the network and HF_TOKEN, and that download_dir or the Hugging Face cache can be written."
            )
        raise ValueError(problem)


def _status(error: BaseException | None) -> int:
    """That of the HTTP response behind an error, or 0 if there was none."""
    return getattr(getattr(error, "response", None), "status_code", 0)


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())
