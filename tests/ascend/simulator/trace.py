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


@contextlib.contextmanager
def recording():
    global current
    observe, current = ctypes.CDLL("libascendcl.so").observe, Trace()
    observer = _Observer(current.add_call)
    observe(observer)
    try:
        yield current
    finally:
        observe(None)
        current = None
