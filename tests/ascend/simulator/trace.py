"""What the host asks of the device: the kernels that it launches, and its waits.

CANN's stand-ins report each call by name. While a trace is recorded, device.py runs torch-npu's own kernel for every
op, so these are the calls that a real card would get.
"""

import contextlib
import ctypes
from dataclasses import dataclass, field

_Observer = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


@dataclass
class Trace:
    launches: list[str] = field(default_factory=list)
    waits: list[str] = field(default_factory=list)
    on_aicpu: list[str] = field(default_factory=list)
    """The ops that CANN would run on the card's few ARM cores."""

    def add_call(self, name):
        (self.launches if name.startswith(b"aclnn") else self.waits).append(name.decode())


current = None
"""The trace that is being recorded."""


@_Observer
def _observer(name):
    current.add_call(name)


def recording():
    return _recording_into(Trace())


def paused():
    """For work that the device does without the host, such as a graph's replay."""
    return _recording_into(None)


@contextlib.contextmanager
def _recording_into(trace):
    global current
    observe, outer, current = ctypes.CDLL("libascendcl.so").observe, current, trace
    observe(current and _observer)
    try:
        yield current
    finally:
        current = outer
        observe(current and _observer)
