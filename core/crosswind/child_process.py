"""Starts, watches and ends every child process of Crosswind."""

import importlib
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

KILL_SECONDS = 10
PARENT_CHECK_SECONDS = 0.5
# Python 3.10 ignores PYTHONSAFEPATH, so the child removes the working directory from its path before any import.
BOOTSTRAP = "import sys; sys.path[:] = filter(None, sys.path); from crosswind.child_process import _run; _run()"


class ChildProcess:
    """Calls `main(*arguments, *sockets)` of `module` in a new interpreter, which ends when this process does.

    `multiprocessing` is not used, because it would import the user's script again. The child finds the modules that
    this process finds, but does not search the working directory.

    Each of `self.sockets` is connected to one of the child's. When the child is closed or its parent dies, the sockets
    are shut down, the child gets `grace_seconds` to exit by itself, and `folder` is removed.
    """

    def __init__(
        self, module: str, *arguments: object, num_sockets: int = 0, folder: str | None = None, grace_seconds: float = 0
    ) -> None:
        refuse_windows()
        self._parent_pid, self._folder, self._grace_seconds = os.getpid(), folder, grace_seconds
        self.sockets, child_sockets = socket_pairs(num_sockets)
        descriptors = [end.fileno() for end in child_sockets]
        start_message = pickle.dumps((self._parent_pid, descriptors, folder, grace_seconds, arguments))
        path = os.pathsep.join(filter(None, map(str, sys.path)))
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", BOOTSTRAP, module],
                stdin=subprocess.PIPE,
                pass_fds=descriptors,
                start_new_session=True,  # so that Ctrl-C reaches only the application
                env=os.environ | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"},
            )
        finally:
            for end in child_sockets:
                end.close()
        assert self._process.stdin
        with suppress(BrokenPipeError), self._process.stdin as pipe:  # `exit_status` will report a child that died
            pipe.write(start_message)

    def exit_status(self, timeout: float = 0) -> int | None:
        """None if the child still runs after `timeout` seconds. A negative status is the signal that ended it."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(timeout)
        return None

    def exit_reason(self, timeout: float = 0) -> str | None:
        """`exit_status` in words that follow the child's name in a sentence."""
        status = self.exit_status(timeout)
        if status is None:
            return None
        if status >= 0:
            return f"exited with status {status}."
        hint = " The system does that when host memory is short." if -status == signal.SIGKILL else ""
        return f"was ended by signal {-status} ({signal.strsignal(-status)}).{hint}"

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        """Returns when the child is gone. In a fork of the parent it does nothing."""
        if os.getpid() != self._parent_pid:
            return
        if self._grace_seconds:
            shut_down(self.sockets)
            self.exit_status(self._grace_seconds)
        self.kill()
        self.exit_status(KILL_SECONDS)  # a process that is stuck in a driver cannot even be killed
        for end in self.sockets:
            end.close()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


def refuse_windows() -> None:
    """Child processes, the server and batch jobs need Unix sockets, signals and file locks."""
    if sys.platform == "win32":
        raise OSError(
            "On Windows, Crosswind cannot serve, run batch jobs, use AsyncLLM, structured output or several devices. "
            "Install it within WSL 2, the Windows Subsystem for Linux (`wsl --install`)."
        )


def socket_pairs(count: int) -> tuple[list[socket.socket], list[socket.socket]]:
    """The first ends and the second ends of `count` connected pairs."""
    pairs = [socket.socketpair() for _ in range(count)]
    for first, second in pairs:
        first.setblocking(True)  # the application may have set a default timeout
        second.setblocking(True)
    return [first for first, _ in pairs], [second for _, second in pairs]


def shut_down(sockets: Sequence[socket.socket]) -> None:
    """Unlike closing, this wakes both ends even if a fork holds a copy of the socket."""
    for end in sockets:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def exit_child(folder: str | None) -> NoReturn:
    """End this process from any thread, even if the main thread is stuck on a device."""
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _run() -> None:
    """The child's entry point."""
    # A service manager signals all processes at once, but the parent may need its children to finish its requests.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    parent_pid, descriptors, folder, grace_seconds, arguments = pickle.load(sys.stdin.buffer)
    sockets = [socket.socket(fileno=descriptor) for descriptor in descriptors]
    for end in sockets:
        end.set_inheritable(False)

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:  # a socket would not show its death, since a fork could hold it open
            time.sleep(PARENT_CHECK_SECONDS)
        shut_down(sockets)
        time.sleep(grace_seconds)
        exit_child(folder)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    try:
        importlib.import_module(sys.argv[1]).main(*arguments, *sockets)
    finally:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
