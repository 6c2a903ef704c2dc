"""Reads an encoder's tensors, or makes random ones."""

import torch
from torch import Tensor

from crosswind.backend import Setup
from crosswind.models.encoder.kinds import Kind
from crosswind.models.layers import Linear, Norm
from crosswind.weights.reading import Checkpoint

TRUNK = ("embeddings.", "encoder.", "transformer.")
"""How the names of the encoder's own tensors start. The rest are heads, such as the pooler, which embeddings skip."""
OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class EncoderWeights:
    def __init__(self, setup: Setup, kind: Kind, device: torch.device) -> None:
        self.nbytes = 0
        self._device, self._dtype = device, getattr(torch, setup.dtype)
        self._generator = torch.Generator().manual_seed(0)
        self._checkpoint = None if setup.config.load_format == "dummy" else _open(setup, kind)

    def tensor(self, name: str, *shape: int, mean: float = 0.0) -> Tensor:
        if self._checkpoint is None:
            stored = torch.empty(shape).normal_(mean, 0.02, generator=self._generator)
        else:
            stored = self._checkpoint.take(name, "float", shape)
        tensor = stored.to(self._device, self._dtype, copy=True)
        self.nbytes += tensor.nbytes
        return tensor

    def linear(self, names: list[str], outputs: int, inputs: int) -> Linear:
        """The modules, stacked along their outputs."""
        weights = [self.tensor(f"{name}.weight", outputs, inputs) for name in names]
        return Linear(torch.cat(weights), torch.cat([self.tensor(f"{name}.bias", outputs) for name in names]))

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.tensor(f"{name}.weight", size, mean=1.0), self.tensor(f"{name}.bias", size))

    def check_all_taken(self) -> None:
        if self._checkpoint is not None:
            self._checkpoint.check_all_taken(ignored=(".position_ids", ".token_type_ids"))


def _open(setup: Setup, kind: Kind) -> Checkpoint:
    checkpoint = Checkpoint(setup.folder, setup.config.load_format)
    for stored in list(checkpoint.names()):
        name = stored.removeprefix(kind.prefix)
        for old, new in OLD_NAMES.items():
            name = name.replace(old, new)
        if name.startswith(TRUNK):
            checkpoint.rename(stored, name)
        else:
            checkpoint.discard(stored)
    return checkpoint
