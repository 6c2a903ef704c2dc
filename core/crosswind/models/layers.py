"""The decoder's weights, as `Ops.pack` leaves them."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from crosswind.models.adapters import Adapters


@dataclass(slots=True)
class Norm:
    weight: Tensor
    bias: Tensor | None = None


@dataclass(slots=True)
class Linear:
    weight: Any
    """[outputs, inputs], a tensor or a `Packed`, or whatever `Ops.pack` made of that."""
    bias: Tensor | None
    adapters: Adapters | None = None


@dataclass(slots=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    attention_out: Linear
    mlp_norm: Norm
    gate_up: Linear
    """The gate's rows, then up's. Experts follow one another: [experts * 2 * intermediate size, hidden size]."""
    down: Linear
    """With experts, [experts * hidden size, intermediate size]."""
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    router: Linear | None = None
    attention_out_norm: Norm | None = None
    mlp_out_norm: Norm | None = None
    ops_index: int = 0
    """Layers with equal `LayerSpec`s have the same one. See `Decoder.ops_of`."""
    group: int = 0
    """Its index in `Decoder.attentions`."""
