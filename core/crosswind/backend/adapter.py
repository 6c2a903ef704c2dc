"""A LoRA adapter as the engine and the executors know it."""

from typing import NamedTuple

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
