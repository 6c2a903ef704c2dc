"""What a job needs to know of its files: what an input row asks for, and what an output row says."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from crosswind.entrypoints.batch.rows import Cells, Row
from crosswind.llm.offline import LaunchedLLM
from crosswind.lora.request import LoRARequest

EVERY_ROW = ""


class Defaults(NamedTuple):
    """What the job's flags say of every row. A row's own fields replace them."""

    sampling: dict[str, Any]
    seed: int
    chat_template: str | None = None
    adapters: Mapping[str, LoRARequest] = {}
    """By the name that a row gives. `EVERY_ROW` is for those that give none."""


AnswerRows = Callable[[Iterable[Row]], Iterator[Cells]]
"""Turns rows into output rows, in order, reading as far ahead as it likes. One engine or many may be behind it."""


class Verdict(NamedTuple):
    """What the summary counts of an output row."""

    error: str | None = None
    cut: bool = False
    """It ended at the length limit."""
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Layout(Protocol):
    def answerer(self, llm: LaunchedLLM) -> AnswerRows:
        """Raises `ValueError` if this model could answer no row.

        An output row depends on its input row alone, so any engine may take any share, on several threads at once.
        """

    def belongs(self, record: Cells, row: Row) -> bool:
        """Whether this stored output row is the answer to that input row."""

    def verdict(self, record: Cells) -> Verdict: ...


def row_seed(job_seed: int, row_number: int) -> int:
    """Hashed, or the next job seed would repeat this one's draws a row later. Stored jobs depend on this formula."""
    return int.from_bytes(hashlib.sha256(b"%d:%d" % (job_seed, row_number)).digest()[:8], "big") >> 2
