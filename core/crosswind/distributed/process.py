"""Starts one of Crosswind's modules as a child that dies with this process."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

EXIT_SECONDS = 10
PARENT_CHECK_SECONDS = 0.5


def spawn(module: str, sockets: Sequence[socket.socket], *arguments: str) -> subprocess.Popen[bytes]:
    """Its command line is this process's id, the arguments, and the descriptors of the sockets, which it takes over.

    It is a fresh interpreter, since `multiprocessing` would import the user's script again, and it has a session of
    its own, since Ctrl-C is for the application to handle.
    """
    descriptors = [end.fileno() for end in sockets]
    try:
        return subprocess.Popen(
            [sys.executable, "-m", module, str(os.getpid()), *arguments, *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,
            # It finds the modules that this process finds, and none that merely lie in the working directory.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path))), "PYTHONSAFEPATH": "1"},
        )
    finally:
        for end in sockets:
            end.close()


def outlive(parent: int) -> None:
    """Returns once the parent has died. Watching a socket would not do: a fork of the parent would hold it open."""
    while os.getppid() == parent:
        time.sleep(PARENT_CHECK_SECONDS)


class WorkerProcess:
    def __init__(self, place: str = "{}") -> None:
        """`place` holds the fields of a `Place`, in JSON."""
        self.socket, far_end = socket.socketpair()
        self.socket.setblocking(True)  # whatever default timeout the application has set
        self._folder = tempfile.mkdtemp(prefix="crosswind-")  # mode 0700
        self._process = spawn("crosswind.distributed.worker", [far_end], self._folder, place)

    def cause_of_death(self) -> str:
        try:
            status = self._process.wait(1)
        except subprocess.TimeoutExpired:
            return "has hung up."
        if status >= 0:
            return f"exited with status {status}."
        hint = " The system does that when host memory is short." if -status == signal.SIGKILL else ""
        return f"was ended by signal {-status} ({signal.strsignal(-status)}).{hint}"

    def kill(self) -> None:
        """A worker has nothing to save, and may be stuck in a collective."""
        self._process.kill()

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver cannot even be killed
            self._process.wait(EXIT_SECONDS)
        self.socket.close()
        shutil.rmtree(self._folder, ignore_errors=True)
