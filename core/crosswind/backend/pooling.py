"""How a prompt's hidden states become one vector, as data."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Literal

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
"""By sentence-transformers' names."""


@dataclass(frozen=True)
class Dense:
    """A linear layer after the pooling."""

    folder: Path
    inputs: int
    outputs: int
    has_bias: bool
    activation: str
    """The name of a class in `torch.nn`."""


@dataclass(frozen=True)
class Pooling:
    """Pool in each mode and join the results, apply the dense layers, and perhaps scale to length 1."""

    width: int
    """Of the embedding."""
    modes: tuple[PoolingMode, ...] = ("lasttoken",)
    dense: tuple[Dense, ...] = ()
    normalise: bool = True
    whole_prompts: bool = False
    """The pooling reads every token's state, so a prompt must be computed in one step, without the prefix cache."""
    lower_case: bool = False
    """Text is put in lower case before the tokenizer sees it."""
    _: KW_ONLY
    token_types: bool = False
    """The model tells the two texts of a pair apart. See `ModelRunner.reads_token_types`."""
