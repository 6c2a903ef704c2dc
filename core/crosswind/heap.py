"""Tells glibc when to return the process's freed memory to the system. Without glibc it does nothing."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager

MIB = 1 << 20
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3

_users: set[object] = set()  # of `returning_freed_blocks`
_users_lock = threading.Lock()


@contextmanager
def returning_freed_blocks() -> Iterator[None]:
    """While any thread uses this, large blocks are returned at once. That lowers a peak, but reuse is faster."""
    with _users_lock:
        _users.add(user := object())
        _keep_freed_blocks(2 * MIB)
    try:
        yield
    finally:
        with _users_lock:
            _users.remove(user)
            if not _users:
                _keep_freed_blocks(32 * MIB)  # glibc's own maximum


def _keep_freed_blocks(largest: int) -> None:
    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.mallopt(M_MMAP_THRESHOLD, largest)
        libc.mallopt(M_TRIM_THRESHOLD, 2 * largest)
        libc.malloc_trim(2 * largest)  # what was freed earlier, such as the buffers in which a body was parsed
