"""The two ways to start workers. Each gives one socket for each worker, so the code above need not tell them apart."""

import importlib.util
import sys
import tempfile
import threading

from crosswind.child_process import ChildProcess, shut_down, socket_pairs
from crosswind.distributed.messages import WorkerLocation

RELAY_EXIT_SECONDS = 30


def start_worker(location: WorkerLocation) -> ChildProcess:
    folder = tempfile.mkdtemp(prefix="crosswind-")  # mode 0700
    return ChildProcess("crosswind.distributed.worker", folder, location, num_sockets=1, folder=folder)


class LocalWorkers:
    def __init__(self, count: int) -> None:
        self._workers = [start_worker(WorkerLocation()) for _ in range(count)]
        self.sockets = [worker.sockets[0] for worker in self._workers]

    def exit_reason(self, rank: int) -> str:
        """Why the worker's socket has closed, in words that follow its name in a sentence."""
        return self._workers[rank].exit_reason(timeout=1) or "has closed its connection."

    def close(self) -> None:
        """Workers are killed, because they have nothing to save and may be stuck in a collective."""
        for worker in self._workers:  # all at once, or the others would log the loss of the first
            worker.kill()
        for worker in self._workers:
            worker.close()


class RayWorkers:
    """The relay uses the application's connection to Ray, if it has one. If not, it runs in a process of its own.

    Crosswind never connects this process to Ray: it can have only one connection, which installs signal handlers.
    """

    def __init__(self, count: int, resource: str) -> None:
        require_ray("distributed_executor_backend='ray'")
        self._relay: threading.Thread | ChildProcess
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            from crosswind.distributed.ray_relay import relay

            self.sockets, relay_sockets = socket_pairs(count)
            self._relay = threading.Thread(None, relay, "crosswind-ray", (relay_sockets, resource), daemon=True)
            self._relay.start()
        else:
            module = "crosswind.distributed.ray_relay"
            self._relay = ChildProcess(module, resource, num_sockets=count, grace_seconds=RELAY_EXIT_SECONDS)
            self.sockets = self._relay.sockets

    def exit_reason(self, rank: int) -> str:
        return "has died, or Ray has lost its node. Ray's logs may say why."

    def close(self) -> None:
        if isinstance(self._relay, ChildProcess):
            self._relay.close()
            return
        shut_down(self.sockets)
        self._relay.join(RELAY_EXIT_SECONDS)
        for end in self.sockets:
            end.close()


Launcher = LocalWorkers | RayWorkers


def require_ray(purpose: str) -> None:
    if not all(map(importlib.util.find_spec, ("ray", "psutil"))):
        raise ValueError(f"{purpose} needs Ray and psutil. Install Crosswind with its [ray] extra.")
