"""What the engine's process and a worker say to each other, pickled, over a socket pair that nobody else can reach."""

from dataclasses import dataclass
from typing import Any, NamedTuple

LOOPBACK = "127.0.0.1"


class Call(NamedTuple):
    """A method of `Worker`. Calls run in order, and each gets one `Done` or `Failed`."""

    method: str
    arguments: tuple[Any, ...] = ()
    in_lockstep: bool = True
    """Whether it may have collectives. If so, its failure on any rank is the end of them all."""


class Done(NamedTuple):
    value: Any


class Failed(NamedTuple):
    error: Exception
    trace: str = ""


class Question(NamedTuple):
    """In the middle of a call, a worker needs a function that exists only in the engine's process."""

    number: int
    argument: Any


class Answer(NamedTuple):
    value: Any


@dataclass(frozen=True)
class Place:
    """Where a worker has landed."""

    node: str = ""
    address: str = LOOPBACK
    """The node's address, at which other nodes reach it."""
    interface: str = ""
    """The network interface that has this address."""
    device: str | None = None
    """The accelerator that Ray has set aside for it, numbered as the node numbers them."""
