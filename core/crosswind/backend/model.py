"""A model as data: what every backend is told about it, whichever library then runs it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Rope:
    """Rotary embedding. Dimension j of a head pairs with j + head_size / 2, and turns by position * frequency j."""

    frequencies: tuple[float, ...]
    """0 for a pair that does not turn."""
    magnitude: float = 1.0
    """A factor on the cosines and sines of the pairs that turn."""
    stored_order: tuple[int, ...] | None = None
    """For a checkpoint that pairs dimensions otherwise: dimension j of a query or key is stored at `stored_order[j]`.

    The loader undoes this, which changes no attention score, so kernels need know only the one kind of pair.
    """


@dataclass(frozen=True)
class Experts:
    """In place of the MLP, `count` of them. A token takes the `per_token` that the router's softmax weighs most."""

    count: int
    per_token: int
    normalise: bool
    """The chosen experts' weights are scaled to sum to 1."""


@dataclass(frozen=True)
class DecoderSpec:
    """A pre-norm decoder with rotary grouped-query attention. The defaults are Llama's."""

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
    """Each head's query and key pass through an RMS norm before they turn."""
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    layer_norm: bool = False
    """Norms subtract the mean and add a bias, which an RMS norm does not."""
    learned_positions: bool = False
    """A row of a table of `max_positions` is added to each token's embedding."""
    activation: Literal["gated_silu", "gelu"] = "gated_silu"
    """GELU is the tanh form, and has no gate: `gate_up` then holds only up."""
    window: int | None = None
    """In every layer, a token sees only this many of the last keys, its own included."""
    experts: Experts | None = None
