"""A sequence classifier as data. Cross-encoders and reward models are classifiers with one label.

The backend only pools the prompt, as it does for an embedding. The head is small, and runs on the host.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

ScoreActivation = Literal["identity", "sigmoid", "softmax", "tanh"]


class HeadLayer(NamedTuple):
    """One of the head's linear layers."""

    name: str
    """In the checkpoint."""
    outputs: int
    has_bias: bool = True
    activation: str = "Identity"
    """The name of a class in `torch.nn`."""


class TokenHead(NamedTuple):
    """A head that is made of some rows of a language model's own head."""

    names: tuple[str, ...]
    """The names that the matrix may have in the checkpoint, in order of preference."""
    token_ids: tuple[int, ...]
    difference: bool
    """There is one label, whose logit is the second token's minus the first's. Otherwise each token is a label."""


class PairFormat(NamedTuple):
    """How a query and a document become one prompt, unless the user gives a template."""

    kind: Literal["separators", "concatenation", "template"]
    """As the tokenizer joins two texts, as one text, or through the tokenizer's chat template."""
    variables: dict[str, Any]
    """Those of that template, such as the model's default instruction."""


@dataclass(frozen=True)
class Classifier:
    head: tuple[HeadLayer, ...] | TokenHead
    labels: tuple[str, ...]
    activation: ScoreActivation
    pair_format: PairFormat
    padding_id: int | None = None
    """A decoder is classified at its last token that is not this one, as in transformers."""
    embeds: bool = False
    """The engine also gives embeddings. Each of its vectors then has the embedding after the logits."""

    def activate(self, logits: NDArray[Any]) -> NDArray[Any]:
        if self.activation == "sigmoid":
            return np.exp(-np.logaddexp(0, -logits))
        if self.activation == "softmax":
            return np.exp(logits - np.logaddexp.reduce(logits))
        return np.tanh(logits) if self.activation == "tanh" else logits
