"""Counts a job's rows, and shows how far it is."""

import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

from tqdm import tqdm

from crosswind.entrypoints.batch.layout import Verdict

TERMINAL_SECONDS, LOG_SECONDS = 0.5, 30.0


@dataclass
class Tally:
    rows: int = 0
    failed: int = 0
    cut: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    first_error: str | None = None

    def add(self, verdict: Verdict) -> Verdict:
        self.rows += 1
        self.failed += bool(verdict.error)
        self.cut += verdict.cut
        self.prompt_tokens += verdict.prompt_tokens
        self.completion_tokens += verdict.completion_tokens
        self.first_error = self.first_error or verdict.error
        return verdict

    def summary(self) -> str:
        counts = (
            f"{self.rows:,} rows: {self.failed:,} failed, {self.cut:,} cut at the length limit. "
            f"{self.prompt_tokens:,} prompt tokens, {self.completion_tokens:,} completion tokens."
        )
        return (
            f"{counts}\n--retry-failed redoes the failed rows. The first: {self.first_error}" if self.failed else counts
        )


class Progress:
    """One line that is redrawn on a terminal, and repeated now and then in a log. Its rates are those of this run."""

    def __init__(self, title: str, done: int, total: int) -> None:
        self._title = title
        self._initial = self._done = done
        self._total = total
        self._tokens = 0
        self._began = self._shown = time.monotonic()
        self._on_terminal = sys.stderr.isatty()

    def add(self, verdict: Verdict, generated: bool = True) -> None:
        self._done += 1
        self._tokens += verdict.completion_tokens if generated else 0
        if time.monotonic() - self._shown >= (TERMINAL_SECONDS if self._on_terminal else LOG_SECONDS):
            self._show()

    def __enter__(self) -> "Progress":
        self._show()
        return self

    def __exit__(self, *_: object) -> None:
        self._show(last=True)

    def _show(self, last: bool = False) -> None:
        self._shown = time.monotonic()
        seconds = self._shown - self._began
        line = tqdm.format_meter(
            self._done,
            self._total,
            seconds,
            prefix=self._title,
            initial=self._initial,
            postfix=f"{self._tokens / max(seconds, 1e-9):,.0f} tok/s",
            bar_format="{desc}: {n:,} of {total:,} ({percentage:.0f}%){postfix}, {remaining} left, {elapsed} so far",
        )
        with suppress(OSError):  # a job outlives its terminal, and the reader of its log
            if self._on_terminal:
                width = os.get_terminal_size(sys.stderr.fileno()).columns or 80  # a line that wraps cannot be redrawn
                print(f"\r{line[: width - 1]}\x1b[K", end="\n" * last, file=sys.stderr, flush=True)
            else:
                print(line, file=sys.stderr, flush=True)
