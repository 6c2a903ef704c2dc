"""Reads an encoder's tensors, or makes random ones."""

from typing import NamedTuple

import torch
from torch import Tensor

from crosswind.backend import Setup
from crosswind.models.encoder.kinds import EncoderSpec, Kind
from crosswind.models.layers import Linear, Norm
from crosswind.weights.reading import Checkpoint

TRUNK = ("embeddings.", "encoder.", "transformer.")
"""How the names of the encoder's own tensors start. The rest are heads, such as the pooler, which embeddings skip."""
OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class EncoderLayer(NamedTuple):
    qkv: Linear
    attention_out: Linear
    attention_norm: Norm
    up: Linear
    down: Linear
    mlp_norm: Norm


class EncoderWeights(NamedTuple):
    words: Tensor
    positions: Tensor
    """With the first token type's embedding added: a text on its own is all of that type."""
    embedding_norm: Norm
    layers: list[EncoderLayer]
    relative_bias: Tensor | None


def load_encoder(setup: Setup, spec: EncoderSpec, device: torch.device) -> tuple[EncoderWeights, int]:
    """The weights, and how many bytes they take."""
    kind, sizes, hidden = spec.kind, spec.sizes, spec.sizes.hidden_size
    read = _Reader(setup, kind, device)

    def layer(index: int) -> EncoderLayer:
        *qkv, out, attention_norm, up, down, mlp_norm = (f"{kind.layer.format(index)}.{name}" for name in kind.modules)
        return EncoderLayer(
            qkv=read.linear(qkv, hidden, hidden),
            attention_out=read.linear([out], hidden, hidden),
            attention_norm=read.norm(attention_norm, hidden),
            up=read.linear([up], sizes.intermediate_size, hidden),
            down=read.linear([down], hidden, sizes.intermediate_size),
            mlp_norm=read.norm(mlp_norm, hidden),
        )

    words = read.tensor("embeddings.word_embeddings.weight", sizes.vocab_size, hidden)
    places = sizes.max_positions + (0 if spec.padding_id is None else spec.padding_id + 1)
    positions = read.tensor("embeddings.position_embeddings.weight", places, hidden)
    if spec.token_types:
        positions += read.tensor("embeddings.token_type_embeddings.weight", spec.token_types, hidden)[0]
    norm, layers = read.norm("embeddings.LayerNorm", hidden), [layer(index) for index in range(spec.num_layers)]
    bias = read.tensor(f"{kind.relative_bias}.weight", 32, sizes.num_heads) if kind.relative_bias else None
    read.check_all_taken()
    return EncoderWeights(words, positions, norm, layers, bias), read.nbytes


class _Reader:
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
