"""Where Triton keeps the kernels that it compiles. It cannot compile without such a folder."""

import atexit
import shutil
import tempfile
from pathlib import Path

import triton

from crosswind.backend import logger


def ensure_writable_cache() -> None:
    """In a read-only container, use a temporary folder until the process ends."""
    folder = Path(triton.knobs.cache.dir)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        triton.knobs.cache.dir = temporary = tempfile.mkdtemp(prefix="crosswind-triton-")
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)
        logger.warning(
            "The GPU kernels cannot be cached in %s (%s), so every start compiles them. Set TRITON_CACHE_DIR to a "
            "folder that can be written.",
            folder,
            error.strerror,
        )
