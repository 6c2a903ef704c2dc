"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from crosswind.config import EngineConfig

WEIGHT_FILES = {"safetensors": "model.safetensors", "pt": "pytorch_model.bin"}
"""By `load_format`, in order of preference. A sharded checkpoint has `<name>.index.json` instead."""


class ModelFiles:
    """Reads the small files at once, so that a model is refused before its weights are downloaded."""

    def __init__(self, engine_config: EngineConfig) -> None:
        self._engine_config = engine_config
        self._name = engine_config.model
        self._revision = engine_config.revision
        self._local = Path(self._name).expanduser().is_dir()
        path = self._find("config.json")
        if path is None:
            raise ValueError(f"{self._name} has no config.json. Crosswind reads checkpoints in transformers' format.")
        self.folder = path.parent
        if not self._local:
            self._revision = self.folder.name  # the commit: every file comes from the same one, and cached ones at once
        self.config = read_json(path)
        if self.config.get("quantization_config"):
            raise ValueError(f"{self._name} is quantised, which Crosswind does not support. Use its 16-bit original.")
        self.dtype = str(self.config.get("dtype") or self.config.get("torch_dtype") or "float32")

        path = self._find("generation_config.json")
        self.generation_config = read_json(path) if path else {}
        eos = [source.get("eos_token_id") for source in (self.generation_config, self.config)]
        eos_ids = [token for ids in eos for token in (ids if isinstance(ids, list) else [ids]) if token is not None]
        self.generation_config["eos_token_id"] = list(dict.fromkeys(eos_ids))

    def fetch_weights(self) -> Path:
        """Make sure that the weights are in `folder`, in one format only."""
        load_format = self._engine_config.load_format
        if load_format == "dummy":
            return self.folder
        for name in weight_file_names(load_format):
            if (path := self._find(name)) is None:
                continue
            for shard in shards(path):
                if self._find(shard.name) is None:
                    raise ValueError(f"{self._name} lacks {shard.name}, which {name} lists. Download it again.")
            return self.folder
        raise ValueError(f"{self._name} has none of these: {', '.join(weight_file_names(load_format))}.")

    def _find(self, name: str) -> Path | None:
        if not self._local:
            return self._download(name)
        path = Path(self._name).expanduser() / name
        return path if path.is_file() else None

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download  # slow to import, and a local folder does not need it

        model = self._name
        try:
            return Path(
                hf_hub_download(model, name, revision=self._revision, cache_dir=self._engine_config.download_dir)
            )
        except errors.HFValidationError:
            raise ValueError(f"{model!r} is neither a folder nor a model name such as 'Qwen/Qwen3-0.6B'.") from None
        except errors.GatedRepoError:
            raise ValueError(
                f"{model} is gated. Accept its terms at https://huggingface.co/{model}, and set HF_TOKEN to your token."
            ) from None
        except errors.RepositoryNotFoundError:
            raise ValueError(
                f"{model} is neither a folder nor a model on the hub. Check the name; if it is private, set HF_TOKEN."
            ) from None
        except errors.RevisionNotFoundError:
            raise ValueError(f"{model} has no revision {self._revision!r}.") from None
        except errors.LocalEntryNotFoundError as error:
            from huggingface_hub.constants import HF_HUB_OFFLINE

            if HF_HUB_OFFLINE and name != "config.json":
                return None  # offline, a file that was never downloaded looks like one that does not exist
            cause = "HF_HUB_OFFLINE is set" if HF_HUB_OFFLINE else f"the hub did not give it ({error.__cause__})"
            raise ValueError(
                f"{name} of {model} is not in the cache, and {cause}. Check the name and the network, "
                "set HF_TOKEN if the model is gated or private, or pass a local folder."
            ) from None
        except errors.EntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, OSError) as error:
            raise ValueError(
                f"Downloading {name} of {model} failed: {error} "
                "Check HF_TOKEN, and that download_dir or the Hugging Face cache can be written."
            ) from None


def weight_file_names(load_format: str) -> list[str]:
    formats = WEIGHT_FILES if load_format == "auto" else [load_format]
    return [WEIGHT_FILES[name] + suffix for name in formats for suffix in ("", ".index.json")]


def shards(path: Path) -> list[Path]:
    """The files that hold the tensors: those that an index lists, or the file itself."""
    if path.suffix != ".json":
        return [path]
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or any(
        not isinstance(n, str) or Path(n).name != n for n in weight_map.values()
    ):
        raise ValueError(f"{path} must have a weight_map from tensor names to files in the same folder.")
    return [path.parent / name for name in sorted(set(weight_map.values()))]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Mend it, or download it again.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return content
