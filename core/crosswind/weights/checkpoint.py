"""A checkpoint's tensors by name, each read from disk when it is asked for."""

import os
import pickle
import zipfile
from collections.abc import KeysView
from pathlib import Path

import torch
from safetensors import safe_open

from crosswind.weights.hub import shards, weight_file_names


class Checkpoint:
    def __init__(self, folder: Path, load_format: str) -> None:
        entry = next(path for name in weight_file_names(load_format) if (path := folder / name).is_file())
        self._sources: dict[str, Path | torch.Tensor] = {}
        for shard in shards(entry):
            if _is_lfs_pointer(shard):
                raise ValueError(f"{shard} only points to the weights. Fetch them with `git lfs pull` in that folder.")
            try:
                self._sources |= _index(shard)
            except pickle.UnpicklingError:
                raise ValueError(
                    f"{shard} is damaged, or holds code as well as tensors, which Crosswind never runs. "
                    "Download it again, or use the model's safetensors."
                ) from None
            except Exception as error:  # unpickling damaged bytes can raise anything
                reason = str(error).partition("\n")[0] or type(error).__name__
                raise ValueError(f"{shard} is damaged or incomplete ({reason}). Download it again.") from None

    def discard(self, name: str) -> None:
        self._sources.pop(name, None)

    def names(self) -> KeysView[str]:
        return self._sources.keys()

    def rename(self, old: str, new: str) -> None:
        self._sources[new] = self.read(old)
        del self._sources[old]

    def read(self, name: str) -> torch.Tensor:
        """A view of the mapped file. Each has a mapping of its own, so that its pages go when it does."""
        source = self._sources[name]
        if isinstance(source, torch.Tensor):
            return source
        with safe_open(source, framework="pt") as file:
            return file.get_tensor(name)


def _is_lfs_pointer(shard: Path) -> bool:
    return shard.stat().st_size < 1024 and os.access(shard, os.R_OK) and b"git-lfs" in shard.read_bytes()


def _index(shard: Path) -> dict[str, Path | torch.Tensor]:
    if shard.suffix == ".safetensors":
        with safe_open(shard, framework="pt") as file:
            return dict.fromkeys(file.keys(), shard)
    tensors = torch.load(shard, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(shard))
    if not isinstance(tensors, dict) or not all(isinstance(tensor, torch.Tensor) for tensor in tensors.values()):
        raise TypeError("it is not a table of tensors")
    return tensors
