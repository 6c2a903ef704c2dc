"""The layout of OpenAI's batch files. Each line is a request, which is read and answered as the server would."""

import itertools
import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from crosswind.entrypoints.batch.layout import Verdict, row_seed
from crosswind.entrypoints.batch.rows import Cells, Row
from crosswind.entrypoints.openai.answers import Answer, CompletionAnswer
from crosswind.entrypoints.openai.body import parse
from crosswind.entrypoints.openai.chat_answer import ChatAnswer
from crosswind.entrypoints.openai.errors import ApiError
from crosswind.entrypoints.openai.protocol import ChatRequest, CompletionRequest
from crosswind.entrypoints.openai.reader import Reader
from crosswind.entrypoints.openai.settings import Settings
from crosswind.errors import InputError
from crosswind.llm.in_order import Outcome
from crosswind.llm.offline import LaunchedLLM
from crosswind.outputs import RequestOutput

ROUTES: dict[str, tuple[Any, Any, type[Answer]]] = {
    "/v1/chat/completions": (ChatRequest, Reader.chat, ChatAnswer),
    "/v1/completions": (CompletionRequest, Reader.completion, CompletionAnswer),
}


class OpenAIFiles:
    def __init__(self, sampling: dict[str, Any], seed: int, chat_template: str | None = None) -> None:
        """`sampling` has the job's fields, which a request's own replace."""
        self._sampling = sampling
        self._seed = seed
        self._chat_template = chat_template

    def answer(self, llm: LaunchedLLM, rows: Iterable[Row]) -> Iterator[Cells]:
        settings = Settings(chat_template=self._chat_template, served_model_name=[llm.config.model])
        reader = Reader(llm, settings)

        def read(row: Row) -> Answer | ApiError:
            try:
                kind, make_jobs, form = _route(row)
                body = parse(self._body(row), kind, settings.max_json_depth)
                return form(body, make_jobs(reader, body), str(row.number), settings, llm.tokenizer)
            except (InputError, ApiError) as error:
                return ApiError(getattr(error, "status", 400), str(error), error.param)

        requests, ahead = itertools.tee((row, read(row)) for row in rows)
        # A refused request keeps a place in the queue too, or a long run of them would be read without bound.
        pieces = (request.jobs if isinstance(request, Answer) else [InputError("")] for _, request in ahead)
        with closing(llm.run_in_order(pieces)) as outcomes:
            for row, request in requests:
                if isinstance(request, Answer):
                    yield _record(row, _response(request, [next(outcomes) for _ in request.jobs]))
                else:
                    next(outcomes)
                    yield _record(row, request)

    def belongs(self, record: Cells, row: Row) -> bool:
        return record.get("id") == _record_id(row) and "response" in record

    def verdict(self, record: Cells) -> Verdict:
        if record["error"]:
            return Verdict(record["error"]["message"])
        body = record["response"]["body"]
        cut = any(choice["finish_reason"] == "length" for choice in body["choices"])
        return Verdict(None, cut, body["usage"]["prompt_tokens"], body["usage"]["completion_tokens"])

    def _body(self, row: Row) -> bytes:
        """The file may have been written for any model. The job's answers it, and the response says so."""
        given = {name: value for name, value in row.cells["body"].items() if value is not None and name != "model"}
        if given.get("stream"):
            raise InputError("A request in a batch file cannot be streamed. Leave stream out.", "stream")
        return json.dumps({"seed": row_seed(self._seed, row.number)} | self._sampling | given).encode()


def _route(row: Row) -> tuple[Any, Any, type[Answer]]:
    if row.problem:
        raise InputError(row.problem)
    if row.cells.get("custom_id") is None or not isinstance(row.cells.get("body"), dict):
        raise InputError("A request needs a custom_id, a url, and a body that is a JSON object.")
    if str(row.cells.get("method", "POST")).upper() != "POST":
        raise ApiError(405, "method must be POST.", "method")
    url = "/v1" + str(row.cells.get("url")).removeprefix("/v1")  # Azure's files leave the version out
    if url not in ROUTES:
        raise ApiError(404, f"url must be {' or '.join(ROUTES)}, not {row.cells.get('url')!r:.80}.", "url")
    return ROUTES[url]


def _response(answer: Answer, outcomes: list[Outcome]) -> Cells | ApiError:
    outputs = []
    for outcome in outcomes:
        if not isinstance(outcome, RequestOutput):
            return ApiError(500, str(outcome))
        outputs.append(outcome)
    return json.loads(answer.whole(outputs))


def _record(row: Row, body: Cells | ApiError) -> Cells:
    """A failure shows in both `response` and `error`: OpenAI's readers look at the one, and vLLM's at the other."""
    status, error = 200, None
    if isinstance(body, ApiError):
        status, error, body = body.status, {"code": body.kind, "message": f"{row.place}: {body}"}, body.body()
    response = {"status_code": status, "request_id": f"req_{row.number}", "body": body}
    return {"id": _record_id(row), "custom_id": row.cells.get("custom_id"), "response": response, "error": error}


def _record_id(row: Row) -> str:
    return f"batch_req_{row.number}"
