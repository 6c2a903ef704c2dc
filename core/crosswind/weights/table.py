"""An entry in a model's table of modules. Loading, sharding, quantisation and LoRA all follow from that table."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Rows(NamedTuple):
    """Rows of a module that a checkpoint may store as a tensor of their own, such as the queries of `qkv`."""

    size: int
    max_shards: int | None = None
    """Into how many pieces they can be cut. With more ranks than that, neighbouring ranks hold the same piece."""
    order: tuple[int, ...] | None = None
    """`Rope.stored_order`, for queries and keys."""


@dataclass(frozen=True)
class ModuleSpec:
    """A weight, and perhaps a bias. Its sizes are those of the spec that it was made from."""

    name: str
    kind: Literal["norm", "embedding", "head", "projection", "router"]
    """Only projections and the head may stay quantised. Only projections take LoRA, or are quantised while loading."""
    parts: tuple[Rows, ...]
    """They are stacked along the outputs."""
    inputs: int | None = None
    """None for a vector."""
    sharded: Literal["outputs", "inputs"] | None = None
    """The axis that tensor parallelism divides. Where it is the inputs, the ranks' results are summed."""
    bias: bool = False
    gated: bool = False
    """Its two parts are the gate and the up projection of an MLP."""
    experts: int = 0
    """If not 0, the parts are repeated for this many experts, one after another."""
    layer: int | None = None

    @property
    def takes_lora(self) -> bool:
        return self.kind == "projection" and not self.experts


def norm_module(name: str, size: int, bias: bool, order: tuple[int, ...] | None = None) -> ModuleSpec:
    return ModuleSpec(name, "norm", (Rows(size, order=order),), bias=bias)
