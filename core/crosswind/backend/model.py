"""A model as data: what every backend is told about it, whichever library then runs it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Rope:
    """Rotary embedding. Dimension j of a head pairs with j + head_size / 2, and turns by position * frequency j."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0
    """A factor on the cosines and sines."""


@dataclass(frozen=True)
class DecoderSpec:
    """A pre-norm decoder with RMS norms, rotary grouped-query attention and a SiLU-gated MLP."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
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


@dataclass(frozen=True)
class Family:
    """How to read one kind of checkpoint."""

    model_type: str
    """As `config.json` spells it."""
    describe: Callable[[Mapping[str, Any]], DecoderSpec]
    """From `config.json`. Raises `ValueError` for a setting that the decoder would not reproduce."""
    modules: Mapping[str, tuple[str, ...]]
    """For each of the decoder's modules, the checkpoint's modules that stack into it. `{}` is the layer's number."""
