"""Tells glibc when to return the process's freed memory to the system. Without glibc it does nothing."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager

MIB = 1 << 20
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3

_users: set[object] = set()  # of `returning_freed_blocks`
_users_lock = threading.Lock()


def trim_heap(keep_bytes: int = 0) -> None:
    """Return the free pages between live allocations, and all but `keep_bytes` of those at the heap's end."""
    if libc := _glibc():
        libc.malloc_trim(keep_bytes)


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
    if libc := _glibc():
        libc.mallopt(M_MMAP_THRESHOLD, largest)
        libc.mallopt(M_TRIM_THRESHOLD, 2 * largest)
        trim_heap(2 * largest)  # what was freed earlier, such as the buffers in which a body was parsed


def _glibc() -> ctypes.CDLL | None:
    return libc if hasattr(libc := ctypes.CDLL(None), "malloc_trim") else None
