"""Turns a caller's `LoRARequest` into an `Adapter` that the engine can trust."""

import contextlib
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from crosswind.backend.adapter import Adapter, Target
from crosswind.config import EngineConfig
from crosswind.errors import InputError
from crosswind.lora.request import LoRARequest
from crosswind.weights.adapters.files import CONFIG_FILE, WEIGHT_FILES, AdapterFiles
from crosswind.weights.finding import source_of

CLOCK_TICK_NS = 2 * 10**9  # of the coarsest file systems: a file may change twice in so long and keep its times


class _Stamp(NamedTuple):
    inode: int
    size: int
    modified: int
    changed: int


class AdapterCatalogue:
    """A request gets the files as they are when it arrives. They are read again only if they may have changed.

    Several threads may call it at once.
    """

    def __init__(self, targets: Mapping[str, Target], config: EngineConfig) -> None:
        self._targets = targets
        self._config = config
        self._folders: dict[str, Path] = {}  # by what the caller gave
        self._known: dict[Path, tuple[Adapter, list[_Stamp] | None]] = {}

    def find(self, request: LoRARequest, may_be_deleted: bool = True) -> Adapter:
        """An adapter that was found before and has since been deleted can run for as long as it stays in memory."""
        if not isinstance(request, LoRARequest):
            raise InputError(f"lora_request must be a LoRARequest, not {request!r:.80}.", "lora_request")
        if not self._targets:
            raise InputError("Adapters need enable_lora=True (--enable-lora) at the start.", "lora_request")
        try:
            return self._adapter(self._folder(request.lora_path), may_be_deleted)._replace(name=request.lora_name)
        except ValueError as error:
            message = f"The adapter {request.lora_name!r:.200} in {request.lora_path:.400} {error}"
            raise InputError(message, "lora_request") from None

    def _folder(self, path: str) -> Path:
        """The hub is asked only once, and a folder that has since been deleted is remembered."""
        if path not in self._folders or os.path.isdir(os.path.expanduser(path)):  # noqa: PTH111, PTH112
            try:
                source = source_of(path, None, self._config.download_dir)
                config_file = source.find(CONFIG_FILE)
                if config_file:
                    source.find(*WEIGHT_FILES)  # downloads them to the same folder
            except (ValueError, OSError) as error:
                raise ValueError(f"was not found: {error}") from None
            if config_file is None:
                raise ValueError(f"has no {CONFIG_FILE}. Give the folder that PEFT's save_pretrained() wrote.")
            self._folders[path] = config_file.parent.resolve()
        return self._folders[path]

    def _adapter(self, folder: Path, may_be_deleted: bool) -> Adapter:
        now, stamps = time.time_ns(), _stamps(folder)
        adapter, trusted_stamps = self._known.get(folder, (None, None))
        if adapter and (stamps == trusted_stamps or (may_be_deleted and not stamps)):
            return adapter
        files = AdapterFiles(folder)
        if adapter is None or adapter.digest != files.digest:
            rank = max(len(factors.a) for factors in files.factors(self._targets).values())
            if 0 < self._config.max_lora_rank < rank:
                raise ValueError(
                    f"has rank {rank}, but max_lora_rank is {self._config.max_lora_rank}. "
                    "Raise that, or set it to 0 to take it from the adapters."
                )
            adapter = Adapter("", str(folder), files.digest, rank)
        settled = all(abs(now - stamp.changed) > CLOCK_TICK_NS for stamp in stamps)
        self._known[folder] = (adapter, stamps if settled else None)
        return adapter


def _stamps(folder: Path) -> list[_Stamp]:
    stamps = []
    for name in (CONFIG_FILE, *WEIGHT_FILES):
        with contextlib.suppress(OSError):
            status = (folder / name).stat()
            stamps.append(_Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return stamps
