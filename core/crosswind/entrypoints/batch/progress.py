"""A job's totals, and its progress line."""

import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tqdm import tqdm

from crosswind.entrypoints.batch.handler import RowStats
from crosswind.entrypoints.batch.rows import printable

TERMINAL_INTERVAL, LOG_INTERVAL = 0.5, 30.0  # seconds
LINE_FORMAT = "{desc}: {n:,} of {total:,} ({percentage:.0f}%){postfix}, {remaining} left, {elapsed} so far"


@dataclass
class JobStats:
    rows: int = 0
    failed: int = 0
    hit_length_limit: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    first_error: str | None = None

    def add(self, row: RowStats) -> RowStats:
        self.rows += 1
        self.failed += bool(row.error)
        self.hit_length_limit += row.hit_length_limit
        self.prompt_tokens += row.prompt_tokens
        self.completion_tokens += row.completion_tokens
        self.first_error = self.first_error or row.error
        return row

    def summary(self) -> str:
        first = self.first_error and printable(self.first_error)
        advice = f"\n--retry-failed redoes the failed rows. The first: {first}" if first else ""
        return (
            f"{self.rows:,} rows: {self.failed:,} failed, {self.hit_length_limit:,} cut at the length limit. "
            f"{self.prompt_tokens:,} prompt tokens, {self.completion_tokens:,} completion tokens.{advice}"
        )


class ProgressLine:
    """Is redrawn on a terminal, and repeated now and then in a log. Its rates count only this run's work."""

    def __init__(self, title: str, done: int, total: int) -> None:
        self._format = partial(tqdm.format_meter, total=total, prefix=title, initial=done, bar_format=LINE_FORMAT)
        self._done = done
        self._tokens = 0
        self._start = time.monotonic()
        self._on_terminal = sys.stderr.isatty()
        self._show()

    def advance(self, generated_tokens: int) -> None:
        self._done += 1
        self._tokens += generated_tokens
        if time.monotonic() - self._last_shown >= (TERMINAL_INTERVAL if self._on_terminal else LOG_INTERVAL):
            self._show()

    def close(self) -> None:
        self._show(end="\n")

    def _show(self, end: str = "") -> None:
        self._last_shown = time.monotonic()
        seconds = self._last_shown - self._start
        line = self._format(self._done, elapsed=seconds, postfix=f"{self._tokens / max(seconds, 1e-9):,.0f} tok/s")
        with suppress(OSError):  # the job must go on if its terminal or its log's pipe is closed
            if self._on_terminal:
                width = os.get_terminal_size(sys.stderr.fileno()).columns or 80  # a line that wraps cannot be redrawn
                print(f"\r{line[: width - 1]}\x1b[K", end=end, file=sys.stderr, flush=True)
            else:
                print(line, file=sys.stderr, flush=True)
