"""Calls on the workers, as the engine's process makes them."""

import contextlib
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

from crosswind.distributed.launchers import Launcher
from crosswind.distributed.messages import Answer, Call, Done, Failed, Question
from crosswind.errors import DeviceError
from crosswind.log import logger

BLAME_SECONDS = 0.3


class Pending:
    """A call that some ranks are making."""

    def __init__(self, count: int, in_lockstep: bool) -> None:
        self.count = count
        self.in_lockstep = in_lockstep
        self.replies: dict[int, Done | Failed] = {}


class Ranks:
    """Sending never waits, as a worker reads on a thread of its own. Any wait ends as soon as any worker dies.

    If a rank fails a call that has collectives, the others would wait in them for ever, so that ends every worker.
    """

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._connections = [Connection(os.dup(end.fileno())) for end in launcher.sockets]
        self._unanswered: list[list[Pending]] = [[] for _ in launcher.sockets]
        self._ended: str | None = None

    def send(self, calls: Sequence[Call]) -> Pending:
        """One call for each of the first ranks."""
        if self._ended:
            raise DeviceError(self._ended)
        pickled = {key: pickle.dumps(call) for key, call in {id(call): call for call in calls}.items()}
        pending = Pending(len(calls), calls[0].in_lockstep)
        for rank, call in enumerate(calls):
            self._unanswered[rank].append(pending)
            self._write(rank, pickled[id(call)])
        return pending

    def values(self, pending: Pending, functions: Sequence[Callable[[Any], Any]] = ()) -> list[Any]:
        """Wait for every rank's. `functions` are what a worker's `Question` may ask for meanwhile."""
        while len(pending.replies) < pending.count:
            self._listen(functions)
        replies = [reply for _, reply in sorted(pending.replies.items())]
        for reply in replies:
            if isinstance(reply, Failed):
                raise reply.error
        return [reply[0] for reply in replies]

    def as_they_come(self, pending: Pending) -> Iterator[Any]:
        for seen in range(pending.count):
            while len(pending.replies) == seen:
                self._listen()
            yield list(pending.replies.values())[seen][0]

    def close(self, reason: str = "The workers have been closed.") -> None:
        if not self._ended:
            self._ended = reason
            self._launcher.close()
            for connection in self._connections:
                connection.close()

    def _listen(self, functions: Sequence[Callable[[Any], Any]] = ()) -> None:
        if self._ended:
            raise DeviceError(self._ended)
        for connection in wait(self._connections):
            rank = self._connections.index(connection)  # type: ignore[arg-type]
            message = self._read(rank)
            if isinstance(message, Question):
                self._write(rank, pickle.dumps(Answer(functions[message.number](message.argument))))
                continue
            pending = self._unanswered[rank].pop(0)
            if isinstance(message, Failed) and pending.in_lockstep:
                self._fail(rank, message)
            pending.replies[rank] = message

    def _write(self, rank: int, message: bytes) -> None:
        with contextlib.suppress(OSError):  # the worker is gone, which reading will tell, after its last word
            self._connections[rank].send_bytes(message)

    def _read(self, rank: int) -> Done | Failed | Question:
        try:
            return self._connections[rank].recv()
        except (EOFError, OSError):
            pass
        reason = f"The worker of rank {rank} {self._launcher.cause_of_death(rank)}"
        self.close(reason)
        raise DeviceError(reason)

    def _fail(self, rank: int, failure: Failed) -> NoReturn:
        """A rank also fails when its peer dies, and may say so first. The death is then the thing to report."""
        error = failure.error
        expected = isinstance(error, ValueError | DeviceError | OSError)
        if not expected:
            while ready := wait(self._connections, BLAME_SECONDS):
                self._read(self._connections.index(ready[0]))  # type: ignore[arg-type]
        (logger.debug if expected else logger.error)("Rank %d failed here:\n%s", rank, failure.trace)
        reason = f"Rank {rank} failed: {error}"
        self.close(reason)
        raise error if expected else DeviceError(reason)
