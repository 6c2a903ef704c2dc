"""A model as data: what every backend is told about it, whichever library then runs it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from crosswind.backend.features import Feature
from crosswind.backend.spec_fields import SHARDED, SHARDED_OR_REPEATED, features_of, needs

Activation = Literal["gated_silu", "gelu", "gated_gelu"]
"""GELU is the tanh form. Plain "gelu" has no gate, so `gate_up` then holds only the up projection."""


@dataclass(frozen=True)
class Rope:
    """Rotary embedding. Dimension j of a head pairs with j + head_size / 2, and rotates by position * frequency j."""

    frequencies: tuple[float, ...]
    """0 for a pair that is not rotated."""
    magnitude: float = 1.0
    """A factor on the cosines and sines of the rotated pairs."""
    stored_order: tuple[int, ...] | None = None
    """For a checkpoint with other pairs: dimension j of a query or key is stored at `stored_order[j]`.

    The loader reorders the weights. That changes no attention score, and kernels need only one kind of pair.
    """


@dataclass(frozen=True)
class Experts:
    """How tokens are routed: each goes to the `per_token` of `count` experts with the largest softmax weights."""

    count: int
    per_token: int
    normalise: bool
    """Whether the chosen experts' weights are scaled to sum to 1."""


@dataclass(frozen=True)
class AttentionSpec:
    """Causal grouped-query attention with RoPE."""

    num_heads: int = field(metadata=SHARDED)
    num_kv_heads: int = field(metadata=SHARDED_OR_REPEATED)
    head_size: int
    rope: Rope
    window: int | None = needs(Feature.SLIDING_WINDOW, None)
    """A token sees only this many of the last keys, its own included."""
    qk_norm: bool = False
    """Each head's query and key pass through a norm before RoPE."""
    qkv_bias: bool = False
    out_bias: bool = False
    scale: float | None = needs(Feature.ATTENTION_SCALE, None)
    """The factor on the scores, if it is not `head_size ** -0.5`."""
    soft_cap: float | None = needs(Feature.SOFT_CAP, None)
    """A scaled score s becomes `soft_cap * tanh(s / soft_cap)`."""


@dataclass(frozen=True)
class MlpSpec:
    size: int = field(metadata=SHARDED)
    """The intermediate size."""
    activation: Activation = needs({"gelu": Feature.GPT2_LAYERS, "gated_gelu": Feature.GATED_GELU}, "gated_silu")
    bias: bool = False


@dataclass(frozen=True)
class MoeSpec:
    """A mixture of experts, each of which is an MLP."""

    expert: MlpSpec
    routing: Experts = needs(Feature.EXPERTS)


@dataclass(frozen=True)
class LayerSpec:
    """Two blocks, each of which reads the normed residual stream and adds its output to the stream."""

    mixer: AttentionSpec
    """The block that mixes information between tokens."""
    mlp: MlpSpec | MoeSpec
    sandwich_norms: bool = needs(Feature.SANDWICH_NORMS, False)
    """Each block's output passes through a norm before it is added."""

    def __post_init__(self) -> None:
        if self.sandwich_norms and isinstance(self.mlp, MoeSpec):
            raise ValueError("A layer with experts cannot have sandwich_norms.")


@dataclass(frozen=True)
class DecoderSpec:
    """A pre-norm decoder. The defaults are Llama's.

    The fields that `LayerSpec` also has describe the first layer. The other layers are the same, unless the spec was
    made by `with_layers`.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    """Of one expert, if there are experts."""
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    max_positions: int
    norm_eps: float
    rope: Rope
    tied_head: bool = False
    """The head shares the embedding's weight."""
    qk_norm: bool = False
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    layer_norm: bool = needs(Feature.GPT2_LAYERS, False)
    """Norms subtract the mean and add a bias, which an RMS norm does not."""
    learned_positions: bool = needs(Feature.GPT2_LAYERS, False)
    """A row of a table of `max_positions` is added to each token's embedding."""
    activation: Activation = "gated_silu"
    window: int | None = None
    experts: Experts | None = None
    embedding_scale: float = needs(Feature.EMBEDDING_SCALE, 1.0)
    norm_offset: float = needs(Feature.NORM_OFFSET, 0.0)
    """The loader adds it to the norms' weights, and keeps those in float32, since 16 bits would round the sum."""
    logit_soft_cap: float | None = needs(Feature.SOFT_CAP, None)
    given_layers: tuple[LayerSpec, ...] = ()
    """Set by `with_layers` if the fields above cannot express the layers. Read `layers` instead."""

    def __post_init__(self) -> None:
        if self.layer_norm and self.norm_offset:
            raise ValueError("norm_offset is for RMS norms, and cannot be combined with layer_norm.")
        if not self.given_layers:
            return
        expected = _flat_fields(self.given_layers[0]) | {"num_layers": len(self.given_layers)}
        if stale := [name for name, value in expected.items() if getattr(self, name) != value]:
            raise ValueError(f"This spec describes its layers one by one. To change {stale[0]}, use with_layers.")

    @cached_property
    def layer(self) -> LayerSpec:
        """The first layer. An `Ops` or an `Attention` finds here the layer that it was made for."""
        if self.given_layers:
            return self.given_layers[0]
        sizes = self.num_heads, self.num_kv_heads, self.head_size
        attention = AttentionSpec(*sizes, self.rope, self.window, self.qk_norm, self.qkv_bias, self.attention_out_bias)
        mlp = MlpSpec(self.intermediate_size, self.activation, self.mlp_bias)
        return LayerSpec(attention, MoeSpec(mlp, self.experts) if self.experts else mlp)

    @property
    def layers(self) -> tuple[LayerSpec, ...]:
        return self.given_layers or (self.layer,) * self.num_layers

    @cached_property
    def features(self) -> frozenset[Feature]:
        """What a backend must claim in order to run this model."""
        distinct = set(self.layers)
        found = {feature for spec in (self, *distinct) for feature in features_of(spec)}
        return frozenset(found | {Feature.MIXED_LAYERS} if len(distinct) > 1 else found)

    def with_layers(self, layers: Iterable[LayerSpec]) -> "DecoderSpec":
        """The same model with these layers."""
        layers = tuple(layers)
        flat = replace(self, given_layers=(), num_layers=len(layers), **_flat_fields(layers[0]) if layers else {})
        return flat if flat.layers == layers else replace(flat, given_layers=layers)


def _flat_fields(layer: LayerSpec) -> dict[str, Any]:
    attention = layer.mixer
    mlp, experts = (layer.mlp.expert, layer.mlp.routing) if isinstance(layer.mlp, MoeSpec) else (layer.mlp, None)
    shared = ("num_heads", "num_kv_heads", "head_size", "rope", "window", "qk_norm", "qkv_bias")
    return {name: getattr(attention, name) for name in shared} | {
        "attention_out_bias": attention.out_bias,
        "intermediate_size": mlp.size,
        "activation": mlp.activation,
        "mlp_bias": mlp.bias,
        "experts": experts,
    }
