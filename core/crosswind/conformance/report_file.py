"""The file of `crosswind check --report`: all that someone without the machine needs in order to judge a run."""

import json
import logging
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from crosswind.log import configure_logging, logger

PACKAGES = re.compile(r"crosswind|torch|triton|jax|mindie|transformers$|numpy$|numba$|llvmlite$|ray$")
"""The starts of the names of the packages whose versions bear on a backend."""


class ReportFile:
    """It is written again after each change, since a new device may hang or end the process."""

    def __init__(self, path: Path | None, options: dict[str, Any]) -> None:
        self._path = path
        self._entries: dict[str, Any] = {"finished": False, "options": options}
        if path:
            self.update(machine=_machine(), packages=_packages())

    def update(self, **entries: Any) -> None:
        self._entries |= entries
        if self._path:
            text = json.dumps(self._entries, indent=1, ensure_ascii=False, default=str)
            self._path.write_text(text + "\n", encoding="utf-8")

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Adds each distinct warning, such as that of a kernel which failed its test call, and any error."""
        warnings: dict[str, None] = {}
        handler = logging.Handler(logging.WARNING)

        def add(record: logging.LogRecord) -> None:
            warnings[record.getMessage()] = None
            self.update(warnings=list(warnings))

        handler.emit = add  # type: ignore[method-assign]
        configure_logging()  # it would do nothing once this handler is there
        logger.addHandler(handler)
        try:
            yield
        except Exception as error:
            self.update(error=f"{type(error).__name__}: {error}")
            raise
        else:
            self.update(finished=True)
        finally:
            logger.removeHandler(handler)


def _machine() -> dict[str, str]:
    processor = platform.processor()
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            processor = match[1]
    return {"system": platform.platform(), "processor": processor, "python": platform.python_version()}


def _packages() -> dict[str, str]:
    names = {(package.name or "").lower() for package in metadata.distributions()}
    return {name: metadata.version(name) for name in sorted(names) if PACKAGES.match(name)}
