"""The interface between a job and a kind of file: how an input row becomes an output record."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from crosswind.entrypoints.batch.rows import Cells, InputRow
from crosswind.llm.offline import InternalLLM
from crosswind.lora.request import LoRARequest

DEFAULT_ADAPTER = ""
"""The key of the adapter for rows that name none."""

ProcessRows = Callable[[Iterable[InputRow]], Iterator[Cells]]
"""Yields a record for each row, in order. It may read ahead, and may use one engine or several."""


class RowDefaults(NamedTuple):
    """The values of the job's flags. A row's own fields override them."""

    sampling: dict[str, Any]
    seed: int
    chat_template: str | None = None
    adapters: Mapping[str, LoRARequest] = {}
    parse_json: bool = False


class RowStats(NamedTuple):
    error: str | None = None
    hit_length_limit: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0


class RowHandler(Protocol):
    defaults: RowDefaults

    def bind(self, llm: InternalLLM) -> ProcessRows:
        """A record depends only on its row, so rows can be split freely between engines and between threads."""

    def matches(self, record: Cells, row: InputRow) -> bool:
        """Whether the stored record is the answer to the row."""

    def stats(self, record: Cells) -> RowStats: ...


def row_seed(job_seed: int, row_number: int) -> int:
    """A hash, because with a sum the next job seed would repeat this one's draws. Stored jobs rely on this formula."""
    return int.from_bytes(hashlib.sha256(b"%d:%d" % (job_seed, row_number)).digest()[:8], "big") >> 2
