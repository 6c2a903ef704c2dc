"""The usual layout: an output row is its input row, plus columns for the completion or embedding, or the error."""

import itertools
import json
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from operator import itemgetter
from typing import Any, ClassVar

from crosswind.entrypoints.batch.layout import EVERY_ROW, AnswerRows, Defaults, Verdict, row_seed
from crosswind.entrypoints.batch.prompting import Prompting, find, is_empty
from crosswind.entrypoints.batch.rows import Cells, Row, in_groups, listed
from crosswind.entrypoints.flags import overridden_length
from crosswind.errors import InputError, detached
from crosswind.llm.offline import PIECE, LaunchedLLM
from crosswind.log import logger
from crosswind.lora.request import LoRARequest
from crosswind.pooling_params import PoolingParams
from crosswind.sampling_params import SamplingParams

NOT_SAMPLING = ("n", "best_of", "logprobs", "prompt_logprobs")

Request = tuple[Any, Any, LoRARequest | None]
"""A prompt or its error, its parameters, and its adapter."""


class Columns:
    added: ClassVar[tuple[str, ...]] = ("completion", "finish_reason", "prompt_tokens", "completion_tokens", "error")

    def __init__(self, prompting: Prompting, columns: Collection[str], defaults: Defaults) -> None:
        """`columns` are those of the whole input."""
        self._prompting = prompting
        self._defaults = defaults
        self._names = {name: _free_name(name, columns) for name in self.added}
        for name, free in self._names.items():
            if name != free:
                logger.warning("The input has a column %r, so the job's own is called %r.", name, free)
        self._remark_on(columns)

    def answerer(self, llm: LaunchedLLM) -> AnswerRows:
        return partial(self._answer, llm)

    def belongs(self, record: Cells, row: Row) -> bool:
        kept = {column: value for column, value in record.items() if column not in self._names.values()}
        return len(kept) < len(record) and (kept == row.cells or json.dumps(kept) == json.dumps(row.cells))  # NaN

    def verdict(self, record: Cells) -> Verdict:
        own = {name: record.get(column) for name, column in self._names.items()}
        cut = own.get("finish_reason") == "length"
        return Verdict(own["error"], cut, own["prompt_tokens"] or 0, own.get("completion_tokens") or 0)

    def _answer(self, llm: LaunchedLLM, rows: Iterable[Row]) -> Iterator[Cells]:
        length = overridden_length(llm.config)  # None is the room left
        fields = llm.input_processor.model_defaults | {"max_tokens": length} | self._defaults.sampling
        rows, ahead = itertools.tee(rows)
        with closing(self._run(llm, (self._request(row, fields) for row in ahead))) as outcomes:
            for outcome, row in zip(outcomes, rows, strict=True):
                added = {"error": f"{row.place}: {outcome}"} if isinstance(outcome, Exception) else self._cells(outcome)
                yield row.cells | {self._names[name]: value for name, value in added.items()}

    def _request(self, row: Row, fields: dict[str, Any]) -> Request:
        if row.problem:
            return InputError(row.problem), None, None
        try:
            return self._prompting.prompt(row.cells), self._params(row, fields), self._adapter(row)
        except InputError as error:
            return detached(error), None, None

    def _adapter(self, row: Row) -> LoRARequest | None:
        adapters = self._defaults.adapters
        names = adapters.keys() - {EVERY_ROW}
        if not names or is_empty(name := find(row.cells, "lora")):
            return adapters.get(EVERY_ROW)
        if str(name) not in names:
            raise InputError(f"There is no adapter {name!r:.80}. --lora-modules names {listed(sorted(names))}.")
        return adapters[str(name)]

    # What differs for embeddings

    def _remark_on(self, columns: Collection[str]) -> None:
        if own := [column for column in columns if self._prompting.is_sampling_column(column)]:
            logger.info("These columns set their row's sampling: %s.", listed(own))
        if unused := [name for name in NOT_SAMPLING if name in columns]:
            logger.warning("%s: only copied. To ask for choices or logprobs, use an OpenAI batch file.", listed(unused))
        if "lora" in columns and not self._defaults.adapters.keys() - {EVERY_ROW}:
            logger.warning("'lora': only copied. For it to choose an adapter, name them with --lora-modules.")

    def _params(self, row: Row, fields: dict[str, Any]) -> Any:
        fields = fields | {"seed": row_seed(self._defaults.seed, row.number)}
        return SamplingParams(**fields | self._prompting.sampling_fields(row.cells))

    def _run(self, llm: LaunchedLLM, requests: Iterator[Request]) -> Generator[Any, None, None]:
        prompts, params, adapters = (map(itemgetter(at), each) for at, each in enumerate(itertools.tee(requests, 3)))
        return llm.generate_iter(prompts, params, lora_request=adapters, chat_template=self._defaults.chat_template)

    def _cells(self, output: Any) -> Cells:
        (choice,) = output.outputs
        return {
            "completion": choice.text,
            "finish_reason": choice.finish_reason,
            "prompt_tokens": len(output.prompt_token_ids),
            "completion_tokens": len(choice.token_ids),
        }


class EmbeddingColumns(Columns):
    added = ("embedding", "prompt_tokens", "error")

    def _remark_on(self, columns: Collection[str]) -> None:
        logger.info("This model embeds, so each row gets a vector in %r.", self._names["embedding"])

    def _params(self, row: Row, fields: dict[str, Any]) -> Any:
        fields = fields | self._prompting.sampling_fields(row.cells)
        return PoolingParams(truncate_prompt_tokens=fields.get("truncate_prompt_tokens"))

    def _run(self, llm: LaunchedLLM, requests: Iterator[Request]) -> Generator[Any, None, None]:
        pieces = (zip(*piece, strict=True) for piece in in_groups(requests, PIECE))
        return llm.run_in_order(
            llm.input_processor.read(texts, params, None, adapters) for texts, params, adapters in pieces
        )

    def _cells(self, output: Any) -> Cells:
        return {"embedding": output.outputs.embedding, "prompt_tokens": len(output.prompt_token_ids)}


def _free_name(name: str, columns: Collection[str]) -> str:
    return _free_name(f"output_{name}", columns) if name in columns else name
