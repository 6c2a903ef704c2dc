"""Qwen4's several residual streams (hyper-connections), which take the place of the norm before each block.

With n streams, and `normed` all of them side by side, each after its own norm:

    input   = mean over the streams of sigmoid(up(silu(down(normed) / n))) * normed
    stream += 2 * sigmoid(weight(normed) / n) * block(input)
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from crosswind.backend import DecoderSpec, MoeSpec
from crosswind.weights.table import ModuleSpec, Rows, norm_module

if TYPE_CHECKING:
    from torch import Tensor

    from crosswind.models.layers import Layer, Linear, Norm
    from crosswind.models.ops import Ops


class StreamGates(NamedTuple):
    """The modules between the streams and one block, or the head."""

    norm: Norm
    down: Linear
    """Before a block, its last rows give each stream's weight for the block's output."""
    up: Linear

    @classmethod
    def of(cls, modules: Mapping[str, Any], reader: str) -> StreamGates:
        return cls(*(modules[f"{reader}_streams_{name}"] for name in cls._fields))


class BlockOutput(NamedTuple):
    """What a block has still to add to the streams. The next `mix_streams` adds it, which saves a pass over them."""

    output: Tensor
    down: Tensor
    """What `StreamGates.down` gave before the block."""


class ResidualStreams:
    """The streams during one forward pass, [tokens, count, hidden size]. Each block calls `mix`, and then `add`."""

    def __init__(self, ops: Ops, embedded: Tensor) -> None:
        assert ops.spec.streams
        ops.flush()
        self._streams = embedded[:, None].repeat(1, ops.spec.streams.count, 1)
        self._last: BlockOutput | None = None

    def mix(self, ops: Ops, modules: Mapping[str, Any], reader: str) -> Tensor:
        """The input of the next block, or of the head."""
        mixed, self._down = ops.mix_streams(self._streams, self._last, StreamGates.of(modules, reader))
        return mixed

    def add(self, output: Tensor) -> None:
        self._last = BlockOutput(output, self._down)

    def select(self, tokens: Tensor) -> None:
        """Between `mix` and `add`: keep only these tokens."""
        self._streams, self._down = self._streams[tokens], self._down[tokens]

    def current(self, ops: Ops) -> Tensor:
        """Between layers: the streams with every output added, to be changed in place."""
        _add_output(ops, self._streams, self._last)
        self._last = None
        return self._streams


def modules(model: DecoderSpec, reader: str) -> Iterator[ModuleSpec]:
    """`reader` is "attention", "mlp" or "final". Every rank holds them whole."""
    assert model.streams
    count, rank = model.streams.count, model.streams.rank
    width, weights = count * model.hidden_size, () if reader == "final" else (Rows(count),)
    yield norm_module(f"{reader}_streams_norm", width)
    yield ModuleSpec(f"{reader}_streams_down", "router", (Rows(rank), *weights), width)
    yield ModuleSpec(f"{reader}_streams_up", "router", (Rows(width),), rank)


def mix_streams(ops: Ops, streams: Tensor, last: BlockOutput | None, gates: StreamGates) -> tuple[Tensor, Tensor]:
    """The reference for `Ops.mix_streams`."""
    assert ops.spec.streams
    count, rank = ops.spec.streams.count, ops.spec.streams.rank
    _add_output(ops, streams, last)
    normed = norm_each(ops, streams, gates.norm)
    down = ops.linear(normed.flatten(1), gates.down)
    inner = down[:, :rank] / count
    shares = ops.linear(inner * inner.sigmoid(), gates.up).sigmoid()
    return (shares.view(normed.shape) * normed).mean(1), down


def _add_output(ops: Ops, streams: Tensor, last: BlockOutput | None) -> None:
    assert ops.spec.streams
    count, rank = ops.spec.streams.count, ops.spec.streams.rank
    ops.flush()
    if last:
        streams.addcmul_(2 * (last.down[:, rank : rank + count, None] / count).sigmoid(), last.output[:, None])


def norm_each(ops: Ops, streams: Tensor, norm: Norm) -> Tensor:
    wide = streams.float()
    normed = wide * (wide.square().mean(-1, keepdim=True) + ops.spec.norm_eps).rsqrt()
    return (normed * norm.weight.view(streams.shape[1:])).to(streams.dtype)


def mlp_output(ops: Ops, x: Tensor, layer: Layer, adapter_slots: Tensor | None) -> Tensor:
    """The MLP or the experts, without the residual."""
    if not isinstance(spec := ops.spec.layer.mlp, MoeSpec):
        return ops.project(ops.mlp_input(x, layer.mlp_norm, layer.gate_up, adapter_slots), layer.down, adapter_slots)
    return ops.all_experts(x, layer, adapter_slots) if spec.shared else ops.add_experts(ops.zeros_like(x), x, layer)
