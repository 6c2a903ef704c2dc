"""What a plugin gives in order to separate a model's reasoning from its answer."""

from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class ReasoningParser:
    """The tags around the reasoning at the start of a reply. A tag may consist of several tokens, special or not.

    Stop strings, structured output and `thinking_token_budget` use the same tags.
    """

    name: str
    """What users pass as `--reasoning-parser`."""
    opening: str
    closing: str
    _: KW_ONLY
    answer_openings: tuple[str, ...] = ()
    """For a model whose reply is a series of messages, each of which ends with `closing`: the tags that open a message
    to the user. Structured output follows the first."""

    def __post_init__(self) -> None:
        for tag in (self.opening, self.closing, *self.answer_openings):
            if not (isinstance(tag, str) and tag):
                raise ValueError(f"a reasoning tag must be a string that is not empty, not {tag!r}")
