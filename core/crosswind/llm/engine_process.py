"""Starts an engine process, and holds the owner's end of the link to it."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import weakref

import msgspec
import zmq

from crosswind.config import EngineConfig
from crosswind.engine.messages import EngineInfo
from crosswind.errors import DeviceError, EngineError
from crosswind.llm import link
from crosswind.log import logger, show_log
from crosswind.text.interpreter import fresh_interpreter

ERRORS = {kind.__name__: kind for kind in (DeviceError, EngineError, OSError, ValueError)}
LONGEST_TEMP_FOLDER = 70  # a Unix socket's whole path has room for about 100 bytes
POLL_MS = 100
EXIT_SECONDS = 10


class EngineProcess:
    def __init__(self, config: EngineConfig, allow_fallback: bool) -> None:
        show_log()
        too_long = len(os.fsencode(tempfile.gettempdir())) > LONGEST_TEMP_FOLDER
        self._folder = tempfile.mkdtemp(prefix="crosswind-", dir="/tmp" if too_long else None)  # mode 0700
        context = zmq.Context()
        self._commands, self._events = link.open_socket(context, zmq.PUSH), link.open_socket(context, zmq.PULL)
        for socket, address in zip((self._commands, self._events), link.addresses(self._folder), strict=True):
            socket.bind(address)
        self._decode = msgspec.msgpack.Decoder(link.Event).decode
        self.descriptor: int = self._events.fileno()
        """Becomes readable when events arrive, but only once `receive` has returned None."""

        orders = link.Orders(vars(config), allow_fallback, self._folder, os.getpid(), logger.getEffectiveLevel())
        self._process = fresh_interpreter("crosswind.llm.engine_main")
        sockets = (self._commands, self._events)
        self.close = weakref.finalize(self, _end, self._process, context, sockets, self._folder, os.getpid())
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(msgspec.msgpack.encode(orders, enc_hook=str))

    def wait_until_ready(self) -> EngineInfo:
        """Raises what `LLM` would have raised."""
        while not self._events.poll(POLL_MS):
            if (reason := self.cause_of_death()) and not self._events.poll(POLL_MS):
                raise EngineError(reason)
        event = self.receive()
        if isinstance(event, link.Stopped):
            raise ERRORS[event.kind](event.reason)
        assert isinstance(event, link.Ready)
        while not (self._commands.poll(POLL_MS, zmq.POLLOUT) or self.cause_of_death()):
            pass
        shutil.rmtree(self._folder, ignore_errors=True)  # the connections outlast it, and nobody else can make one
        return event.info

    def send(self, command: link.Command) -> None:
        with contextlib.suppress(zmq.Again):  # the process is gone, which `cause_of_death` will tell
            self._commands.send(msgspec.msgpack.encode(command), zmq.NOBLOCK)

    def receive(self) -> link.Event | None:
        message = link.receive(self._events)
        return None if message is None else self._decode(message)

    def cause_of_death(self) -> str | None:
        status = self._process.poll()
        if status is None:
            return None
        if status >= 0:
            return f"The engine process exited with status {status}."
        hint = " The host may be out of memory." if -status == signal.SIGKILL else ""
        return f"The engine process was ended by signal {-status} ({signal.strsignal(-status)}).{hint}"


def _end(
    process: subprocess.Popen[bytes],
    context: zmq.Context[zmq.Socket[bytes]],
    sockets: tuple[zmq.Socket[bytes], ...],
    folder: str,
    owner: int,
) -> None:
    """An engine has nothing to save, and may be stuck in a step, so it is simply killed."""
    if os.getpid() != owner:  # a fork of the owner is exiting
        return
    process.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver cannot even be killed
        process.wait(EXIT_SECONDS)
    for socket in sockets:
        socket.close(linger=0)
    context.term()
    shutil.rmtree(folder, ignore_errors=True)
