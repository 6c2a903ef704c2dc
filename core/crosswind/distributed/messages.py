"""The messages between the engine's process and a worker. They are pickled, and travel over a private socket pair."""

from dataclasses import dataclass
from typing import Any, NamedTuple

LOOPBACK = "127.0.0.1"


class RpcRequest(NamedTuple):
    """A method of `Worker`. Calls run in order, and each gets one `RpcResult` or `RpcFailure`."""

    method: str
    arguments: tuple[Any, ...] = ()
    has_collectives: bool = True
    """If so, a failure on any rank ends every worker, since the others would wait for it for ever."""


class RpcResult(NamedTuple):
    value: Any


class RpcFailure(NamedTuple):
    error: Exception
    trace: str = ""


class LogitsToProcess(NamedTuple):
    """A worker sends it during a call, because logits processors exist only in the engine's process."""

    processor: int
    logits: Any


class ProcessedLogits(NamedTuple):
    logits: Any


@dataclass(frozen=True)
class WorkerLocation:
    node: str = ""
    address: str = LOOPBACK
    """The node's address, at which other nodes reach it."""
    interface: str = ""
    """The network interface that has this address."""
    device: str | None = None
    """The node's id for the accelerator that Ray has assigned to the worker."""
