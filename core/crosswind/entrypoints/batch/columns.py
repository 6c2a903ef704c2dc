"""The usual layout: an output row is its input row, plus columns for the completion or the error."""

import itertools
import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from typing import Any

from crosswind.entrypoints.batch.layout import Verdict, row_seed
from crosswind.entrypoints.batch.prompting import Prompting
from crosswind.entrypoints.batch.rows import Cells, Row, listed
from crosswind.errors import InputError
from crosswind.llm.in_order import Outcome
from crosswind.llm.offline import LLM
from crosswind.log import logger
from crosswind.outputs import RequestOutput
from crosswind.sampling_params import SamplingParams

ADDED = ("completion", "finish_reason", "prompt_tokens", "completion_tokens", "error")
DEFAULTS: dict[str, Any] = {"max_tokens": None}  # the room left
NOT_SAMPLING = ("n", "best_of", "logprobs", "prompt_logprobs")


class Columns:
    def __init__(
        self,
        prompting: Prompting,
        columns: Collection[str],
        sampling: dict[str, Any],
        seed: int,
        chat_template: str | None = None,
    ) -> None:
        """`columns` are those of the whole input. `sampling` has the job's fields, which a row's own replace."""
        self._prompting = prompting
        self._sampling = sampling
        self._seed = seed
        self._chat_template = chat_template
        self._names = {name: _free_name(name, columns) for name in ADDED}
        for name, free in self._names.items():
            if name != free:
                logger.warning("The input has a column %r, so the job's own is called %r.", name, free)
        if own := [column for column in columns if prompting.is_sampling_column(column)]:
            logger.info("These columns set their row's sampling: %s.", listed(own))
        if unused := [name for name in NOT_SAMPLING if name in columns]:
            logger.warning("%s: only copied. To ask for choices or logprobs, use an OpenAI batch file.", listed(unused))

    def answer(self, llm: LLM, rows: Iterable[Row]) -> Iterator[Cells]:
        fields = vars(llm.get_default_sampling_params()) | DEFAULTS | self._sampling
        rows, ahead = itertools.tee(rows)
        prompts, params = itertools.tee(self._request(row, fields) for row in ahead)
        outcomes = llm.generate_iter(
            (prompt for prompt, _ in prompts), (each for _, each in params), chat_template=self._chat_template
        )
        with closing(outcomes):
            for outcome, row in zip(outcomes, rows, strict=True):
                yield row.cells | {self._names[name]: value for name, value in _added(row, outcome).items()}

    def belongs(self, record: Cells, row: Row) -> bool:
        kept = {column: value for column, value in record.items() if column not in self._names.values()}
        return len(kept) < len(record) and (kept == row.cells or json.dumps(kept) == json.dumps(row.cells))  # NaN

    def verdict(self, record: Cells) -> Verdict:
        _, finish_reason, prompt_tokens, completion_tokens, error = map(record.get, self._names.values())
        return Verdict(error, finish_reason == "length", prompt_tokens or 0, completion_tokens or 0)

    def _request(self, row: Row, fields: dict[str, Any]) -> tuple[Any, Any]:
        if row.problem:
            return InputError(row.problem), None
        try:
            fields = fields | {"seed": row_seed(self._seed, row.number)} | self._prompting.sampling_fields(row.cells)
            return self._prompting.prompt(row.cells), SamplingParams(**fields)
        except InputError as error:
            return error.copy(), None


def _free_name(name: str, columns: Collection[str]) -> str:
    return _free_name(f"output_{name}", columns) if name in columns else name


def _added(row: Row, outcome: Outcome) -> Cells:
    if not isinstance(outcome, RequestOutput):
        return {"error": f"{row.place}: {outcome}"}
    (choice,) = outcome.outputs
    return {
        "completion": choice.text,
        "finish_reason": choice.finish_reason,
        "prompt_tokens": len(outcome.prompt_token_ids),
        "completion_tokens": len(choice.token_ids),
    }
