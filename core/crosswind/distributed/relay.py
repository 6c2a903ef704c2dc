"""Workers on Ray. Each actor holds a device and runs the usual worker process, and Ray carries its socket's bytes."""

import json
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from multiprocessing.connection import Connection
from typing import Any

from crosswind.distributed.cluster import connect, reserve
from crosswind.distributed.messages import Failed, Place
from crosswind.distributed.process import EXIT_SECONDS, WorkerProcess, outlive
from crosswind.errors import DeviceError

CHUNK_BYTES = 1 << 20


class Host:
    """The actor. One thread writes, one reads, and a third may close."""

    def __init__(self, resource: str) -> None:
        import psutil
        import ray

        context, address = ray.get_runtime_context(), ray.util.get_node_ip_address()
        interfaces = psutil.net_if_addrs().items()
        interface = next((name for name, own in interfaces if any(entry.address == address for entry in own)), "")
        devices = context.get_accelerator_ids().get(resource)
        place = Place(context.get_node_id(), address, interface, devices[0] if devices else None)
        self._worker = WorkerProcess(json.dumps(asdict(place)))

    def write(self, data: bytes) -> None:
        self._worker.socket.sendall(data)

    def read(self) -> bytes:
        return self._worker.socket.recv(CHUNK_BYTES)

    def close(self) -> None:
        self._worker.close()


def relay(sockets: Sequence[socket.socket], resource: str) -> None:
    """Runs until the engine's process hangs up, or a worker does."""
    with ExitStack() as stack:
        for end in sockets:
            stack.enter_context(end)
        try:
            import ray

            bundles = stack.enter_context(reserve(len(sockets), resource))
            hosts = [ray.remote(Host).options(max_concurrency=3, **options).remote(resource) for _, options in bundles]
            stack.callback(_dismiss, hosts)
            ray.get([host.__ray_ready__.remote() for host in hosts])
        except Exception as error:
            _refuse(sockets, error)
            return
        for writer in [_tunnel(end, host) for end, host in zip(sockets, hosts, strict=True)]:
            writer.join()


def _tunnel(end: socket.socket, host: Any) -> threading.Thread:
    import ray

    _pump(end, lambda: ray.get(host.read.remote()), end.sendall)
    return _pump(end, lambda: end.recv(CHUNK_BYTES), lambda data: ray.get(host.write.remote(data)))


def _pump(end: socket.socket, read: Callable[[], bytes], write: Callable[[bytes], Any]) -> threading.Thread:
    """When either side is gone, the socket is shut, which ends the pump in the other direction too."""

    def run() -> None:
        with suppress(Exception):
            while data := read():
                write(data)
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)

    thread = threading.Thread(target=run, name="crosswind-ray", daemon=True)
    thread.start()
    return thread


def _dismiss(hosts: Sequence[Any]) -> None:
    import ray

    if ray.is_initialized():
        ray.wait([host.close.remote() for host in hosts], num_returns=len(hosts), timeout=EXIT_SECONDS)
        for host in hosts:
            ray.kill(host)


def _refuse(sockets: Sequence[socket.socket], error: Exception) -> None:
    """In place of the workers' replies to the first call."""
    reason = str(error) if isinstance(error, DeviceError) else f"Ray could not start the workers: {error}"
    for end in sockets:
        with suppress(OSError), Connection(os.dup(end.fileno())) as connection:
            connection.send(Failed(DeviceError(reason), traceback.format_exc()))


def main() -> None:
    parent, resource, *descriptors = sys.argv[1:]
    sockets = [socket.socket(fileno=int(descriptor)) for descriptor in descriptors]
    threading.Thread(target=_die_with, args=(int(parent), sockets), daemon=True).start()
    with ExitStack() as stack:
        try:
            stack.enter_context(connect(cpus=len(sockets)))
        except Exception as error:
            _refuse(sockets, error)
        else:
            relay(sockets, resource)


def _die_with(parent: int, sockets: Sequence[socket.socket]) -> None:
    outlive(parent)
    for end in sockets:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
    time.sleep(EXIT_SECONDS)  # for an orderly end. Failing that, what this process started shares its fate.
    os._exit(1)


if __name__ == "__main__":
    # Ray sends a class of `__main__` by value, and one of a module by its name.
    from crosswind.distributed import relay as module

    module.main()
