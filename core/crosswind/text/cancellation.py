"""Lets the server stop slow work on another thread, once the client that asked for it has left."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

POLL_SECONDS = 0.05

_event: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


class Cancelled(BaseException):
    """Not an `Exception`, so that nothing takes it for a template's or a grammar's own error, and caches that."""


@contextmanager
def cancel_on(event: threading.Event) -> Iterator[None]:
    """Inside this block, the functions below raise `Cancelled` once `event` is set."""
    token = _event.set(event)
    try:
        yield
    finally:
        _event.reset(token)


def raise_if_cancelled() -> None:
    if (event := _event.get()) and event.is_set():
        raise Cancelled


@contextmanager
def interruptible() -> Iterator[None]:
    """For Python code that never checks, such as a Jinja template. `Cancelled` may be raised at any of its lines.

    A trace function could do the same, but would make a template three times as slow.
    """
    event, thread_id, done = _event.get(), threading.get_ident(), threading.Event()

    def watch() -> None:
        while event and not done.wait(POLL_SECONDS):
            if event.is_set():
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), ctypes.py_object(Cancelled))
                return

    watcher = threading.Thread(target=watch, name="crosswind-cancel", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()  # so that nothing is raised after the block
