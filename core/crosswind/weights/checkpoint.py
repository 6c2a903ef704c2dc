"""A checkpoint's tensors by name, each read from disk when it is asked for."""

import pickle
import zipfile
from collections.abc import KeysView
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from crosswind.weights.hub import shards, weight_file_names


class Checkpoint:
    def __init__(self, folder: Path, load_format: str) -> None:
        entry = next(path for name in weight_file_names(load_format) if (path := folder / name).is_file())
        self._sources: dict[str, Path | torch.Tensor] = {}
        for shard in shards(entry):
            try:
                self._sources |= _index(shard)
            except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
                reason = str(error).partition("\n")[0]
                raise ValueError(f"{shard} is damaged or incomplete ({reason}). Download it again.") from None

    def names(self) -> KeysView[str]:
        return self._sources.keys()

    def read(self, name: str) -> torch.Tensor:
        """A view of the mapped file. Each has a mapping of its own, so that its pages go when it does."""
        source = self._sources[name]
        if isinstance(source, torch.Tensor):
            return source
        with safe_open(source, framework="pt") as file:
            return file.get_tensor(name)


def _index(shard: Path) -> dict[str, Path | torch.Tensor]:
    if shard.suffix != ".safetensors":
        return torch.load(shard, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(shard))
    with safe_open(shard, framework="pt") as file:
        return dict.fromkeys(file.keys(), shard)
