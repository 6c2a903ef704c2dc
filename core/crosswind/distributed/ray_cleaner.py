"""A child process that kills what is left of a private Ray, once the process that started it is done or dead.

When that process is killed, Ray's agents would try for a minute to report it, and hold its output open meanwhile.
"""

import select
import socket
from contextlib import suppress

import psutil

from crosswind.child_process import PARENT_CHECK_SECONDS


def main(parent_pid: int, parent_socket: socket.socket) -> None:
    """Records the processes that the parent starts from now on, and kills them when the socket is shut down."""
    started: set[psutil.Process] = set()
    with suppress(psutil.NoSuchProcess, ConnectionError):
        parent = psutil.Process(parent_pid)
        earlier = set(parent.children(recursive=True))
        parent_socket.sendall(b"!")
        while not select.select([parent_socket], [], [], PARENT_CHECK_SECONDS)[0]:
            started = {process for process in started if process.is_running()}
            started |= set(parent.children(recursive=True)) - earlier
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()
