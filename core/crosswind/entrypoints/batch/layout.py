"""What a job needs to know of its files: what an input row asks for, and what an output row says."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from crosswind.entrypoints.batch.rows import Cells, Row
from crosswind.llm.offline import LaunchedLLM


class Verdict(NamedTuple):
    """What the summary counts of an output row."""

    error: str | None = None
    cut: bool = False
    """It ended at the length limit."""
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Layout(Protocol):
    def answer(self, llm: LaunchedLLM, rows: Iterable[Row]) -> Iterator[Cells]:
        """An output row for each row, in order. It depends on that row alone, so any engine may take any share."""

    def belongs(self, record: Cells, row: Row) -> bool:
        """Whether this stored output row is the answer to that input row."""

    def verdict(self, record: Cells) -> Verdict: ...


def row_seed(job_seed: int, row_number: int) -> int:
    """Hashed, or the next job seed would repeat this one's draws a row later. Stored jobs depend on this formula."""
    return int.from_bytes(hashlib.sha256(b"%d:%d" % (job_seed, row_number)).digest()[:8], "big") >> 2
