"""A LoRA adapter as the engine and the executors know it."""

from typing import Literal, NamedTuple

NO_ADAPTER = -1
"""The slot of a token that runs on the base model."""


class Adapter(NamedTuple):
    """An adapter whose files have been checked against the model. It is small, since each request carries it."""

    name: str
    """Only for messages."""
    folder: str
    """An absolute path."""
    digest: bytes
    """Of its settings and weights. This alone identifies it, in a slot and in the prefix cache."""
    rank: int
    """The largest LoRA rank among its modules."""


class Target(NamedTuple):
    """A module of the checkpoint that an adapter may change."""

    module: str
    outputs: int
    inputs: int
    """For the embedding, the size of the vocabulary."""
    kind: Literal["projection", "embedding", "head"] = "projection"


class AdapterTargets(NamedTuple):
    """What an adapter's tensors are checked against."""

    modules: dict[str, Target]
    """By every name that an adapter may use."""
    skipped: str | None = None
    """`Storage.skipped`. An adapter's tensors for those unused parts of the model are ignored."""
