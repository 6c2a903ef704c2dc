"""Reads a file any number of times, and gives the same bytes each time or an error.

Sizes and modification times are not trusted, since a file can be rewritten with both unchanged.
"""

import hashlib
import io
import os
import weakref
from pathlib import Path
from typing import Any

BLOCK_SIZE = 1 << 20


class FileChangedError(OSError):
    """Another program changed one of a running job's files."""

    def __init__(self, path: Path, message: str) -> None:
        super().__init__(message)
        self.path = path


class FileSnapshot:
    """Keeps the file open, and a digest of each block. Every block is checked before any of its bytes is used.

    So the snapshot stays readable if the file is deleted, replaced by a rename, or appended to.
    """

    def __init__(self, path: Path, changed_message: str, size: int | None = None) -> None:
        """With `size`, the snapshot holds only that many bytes from the start of the file."""
        self._path, self._changed_message = path, changed_message
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size if size is None else size
        self._block_digests = []
        digest = hashlib.sha256()
        for offset in range(0, self.size, BLOCK_SIZE):
            digest.update(block := self._read(offset))
            self._block_digests.append(hashlib.sha256(block).digest())
        self.digest = digest.hexdigest()

    def open(self) -> io.BufferedReader:
        """Each reader has its own position, and holds one block in memory."""
        return io.BufferedReader(_SnapshotReader(self))

    def block(self, index: int) -> bytes:
        block = self._read(index * BLOCK_SIZE)
        if hashlib.sha256(block).digest() != self._block_digests[index]:
            raise FileChangedError(self._path, self._changed_message)
        return block

    def _read(self, offset: int) -> bytes:
        block, size = b"", min(BLOCK_SIZE, self.size - offset)
        while len(block) < size:
            if not (data := os.pread(self._descriptor, size - len(block), offset + len(block))):
                raise FileChangedError(self._path, self._changed_message)
            block += data
        return block


class _SnapshotReader(io.RawIOBase):
    def __init__(self, snapshot: FileSnapshot) -> None:
        self._snapshot = snapshot
        self._position = 0
        self._index, self._block = -1, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (
            offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._snapshot.size}[whence]
        )
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._snapshot.size:
            return 0
        index, start = divmod(self._position, BLOCK_SIZE)
        if index != self._index:
            self._index, self._block = index, self._snapshot.block(index)
        data = self._block[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
