"""How one prompt is embedded or classified."""

from dataclasses import dataclass
from typing import Literal

from crosswind.checks import is_among, rejecting_unknown_keywords, switch, truncation, whole_number, wrong


@rejecting_unknown_keywords(normalize=(), additional_data=())
@dataclass(kw_only=True)
class PoolingParams:
    """Pooling and normalisation are the model's own."""

    dimensions: int | None = None
    """Keep only this many leading values, normalised again if the model normalises. For Matryoshka models."""
    truncate_prompt_tokens: int | None = None
    """Keep only this many of the prompt's first tokens. -1 keeps what fits."""
    task: Literal["embed", "classify"] | None = None
    """`encode` embeds if it is unset."""
    use_activation: bool | None = None
    """False gives a classifier's logits, without its sigmoid or softmax."""

    def __post_init__(self) -> None:
        if self.dimensions is not None:
            self.dimensions = whole_number("dimensions", self.dimensions, 1)
        self.truncate_prompt_tokens = truncation(self.truncate_prompt_tokens)
        if not is_among(self.task, (None, "embed", "classify")):
            raise wrong("task", "'embed' or 'classify' (Crosswind gives no result for each token)", self.task)
        if self.use_activation is not None:
            self.use_activation = switch("use_activation", self.use_activation)

    def clone(self) -> "PoolingParams":
        return type(self)(**vars(self))
