"""The two ways to get workers. Either yields one socket for each, and nothing above knows which it was."""

import contextlib
import importlib.util
import socket
import subprocess
import sys
import threading
from typing import Protocol

from crosswind.distributed.process import WorkerProcess, spawn

RELAY_EXIT_SECONDS = 30


class Launcher(Protocol):
    sockets: list[socket.socket]

    def cause_of_death(self, rank: int) -> str:
        """The rest of a sentence about a worker whose socket has closed."""

    def close(self) -> None:
        """Returns when every worker has ended."""


class LocalWorkers:
    def __init__(self, count: int) -> None:
        self._workers: list[WorkerProcess] = []
        try:
            for _ in range(count):
                self._workers.append(WorkerProcess())
        except BaseException:
            self.close()
            raise
        self.sockets = [worker.socket for worker in self._workers]

    def cause_of_death(self, rank: int) -> str:
        return self._workers[rank].cause_of_death()

    def close(self) -> None:
        for worker in self._workers:  # all at once, or the others would log the loss of the first
            worker.kill()
        for worker in self._workers:
            worker.close()


class RayWorkers:
    """The relay uses the application's connection to Ray, if it has one. If not, it runs in a process of its own.

    A process can hold one connection, and making it installs signal handlers, so Crosswind makes none in this one.
    """

    def __init__(self, count: int, resource: str) -> None:
        require_ray("distributed_executor_backend='ray'")
        pairs = [socket.socketpair() for _ in range(count)]
        self.sockets, far_ends = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        for end in (*self.sockets, *far_ends):
            end.setblocking(True)
        self._relay: threading.Thread | subprocess.Popen[bytes]
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            from crosswind.distributed.relay import relay

            self._relay = threading.Thread(None, relay, "crosswind-ray", (far_ends, resource), daemon=True)
            self._relay.start()
        else:
            self._relay = spawn("crosswind.distributed.relay", far_ends, resource)

    def cause_of_death(self, rank: int) -> str:
        return "has died, or Ray has lost its node. Ray's logs may say why."

    def close(self) -> None:
        for end in self.sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)  # which the relay hears even if a fork holds the socket open
            end.close()
        if isinstance(self._relay, threading.Thread):
            self._relay.join(RELAY_EXIT_SECONDS)
            return
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._relay.wait(RELAY_EXIT_SECONDS)
        self._relay.kill()
        self._relay.wait()


def require_ray(purpose: str) -> None:
    if not all(map(importlib.util.find_spec, ("ray", "psutil"))):
        raise ValueError(f"{purpose} needs Ray and psutil. Install Crosswind with its [ray] extra.")
