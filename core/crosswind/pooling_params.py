"""How one prompt is embedded."""

from dataclasses import dataclass

from crosswind.checks import rejecting_unknown_keywords, truncation, whole_number


@rejecting_unknown_keywords(task=("embed",), normalize=(), use_activation=(), additional_data=())
@dataclass(kw_only=True)
class PoolingParams:
    """Pooling and normalisation are the model's own."""

    dimensions: int | None = None
    """Keep only this many leading values, normalised again if the model normalises. For Matryoshka models."""
    truncate_prompt_tokens: int | None = None
    """Keep only this many of the prompt's first tokens. -1 keeps what fits."""

    def __post_init__(self) -> None:
        if self.dimensions is not None:
            self.dimensions = whole_number("dimensions", self.dimensions, 1)
        self.truncate_prompt_tokens = truncation(self.truncate_prompt_tokens)

    def clone(self) -> "PoolingParams":
        return type(self)(**vars(self))
