"""Lets the server stop slow work on another thread, once the client that asked for it has left."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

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
def interruptible_jinja() -> Iterator[None]:
    """Jinja has no way to stop a template, so this checks whenever one calls the sandbox. That slows the template."""
    event, previous = _event.get(), sys.gettrace()

    def on_call(frame: FrameType, *_: object) -> None:
        if event and event.is_set() and frame.f_globals.get("__name__") == "jinja2.sandbox":
            raise Cancelled

    sys.settrace(on_call if event else previous)
    try:
        yield
    finally:
        sys.settrace(previous)
