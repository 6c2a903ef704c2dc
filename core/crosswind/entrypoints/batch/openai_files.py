"""The layout of OpenAI's batch files. Each line is a request, which is read and answered as the server would."""

import itertools
import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from crosswind.entrypoints.batch.layout import EVERY_ROW, AnswerRows, Defaults, Verdict, row_seed
from crosswind.entrypoints.batch.prompting import FORM_COLUMNS
from crosswind.entrypoints.batch.rows import Cells, Row
from crosswind.entrypoints.openai.answers import Answer
from crosswind.entrypoints.openai.body import parse
from crosswind.entrypoints.openai.errors import ApiError, failure
from crosswind.entrypoints.openai.reader import Reader
from crosswind.entrypoints.openai.routes import EMBEDDINGS, ROUTES, Route
from crosswind.entrypoints.openai.settings import Settings
from crosswind.entrypoints.openai.tool_use import choose_tool_parser
from crosswind.errors import EngineError, InputError
from crosswind.llm.offline import LaunchedLLM


class OpenAIFiles:
    def __init__(self, defaults: Defaults, settings: Settings) -> None:
        self._defaults = defaults
        self._settings = settings

    def answerer(self, llm: LaunchedLLM) -> AnswerRows:
        settings = replace(
            self._settings,
            chat_template=self._defaults.chat_template,
            served_model_name=[llm.config.model],
            lora_modules=list(self._defaults.adapters.values()),
        )
        settings = choose_tool_parser(settings, llm.tokenizer)
        return partial(self._answer, llm, Reader(llm, settings), settings)

    def _answer(self, llm: LaunchedLLM, reader: Reader, settings: Settings, rows: Iterable[Row]) -> Iterator[Cells]:
        def read(row: Row) -> Answer | ApiError:
            try:
                route = _route(row)
                body = parse(self._body(row, route), route.body, settings.max_json_depth)
                return route.answer(
                    body, route.prepared_prompts(reader, body), str(row.number), settings, llm.tokenizer
                )
            except InputError as error:
                return failure(error)
            except ApiError as error:  # a copy, without the traceback that holds the row's frames
                return ApiError(error.status, str(error), error.param)

        requests, ahead = itertools.tee((row, read(row)) for row in rows)
        # A refused request keeps a place in the queue too, or a long run of them would be read without bound.
        pieces = (request.prepared_prompts if isinstance(request, Answer) else [InputError("")] for _, request in ahead)
        with closing(llm.run_in_order(pieces)) as outcomes:
            for row, request in requests:
                if isinstance(request, Answer):
                    yield _record(row, _response(request, [next(outcomes) for _ in request.prepared_prompts]))
                else:
                    next(outcomes)
                    yield _record(row, request)

    def belongs(self, record: Cells, row: Row) -> bool:
        return record.get("id") == _record_id(row) and "response" in record

    def verdict(self, record: Cells) -> Verdict:
        if record["error"]:
            return Verdict(record["error"]["message"])
        body = record["response"]["body"]
        cut = any(choice["finish_reason"] == "length" for choice in body.get("choices", ()))
        return Verdict(None, cut, body["usage"]["prompt_tokens"], body["usage"].get("completion_tokens", 0))

    def _body(self, row: Row, route: Route) -> bytes:
        """The file may have been written for any model. Unless it names an adapter, the job's answers, and says so."""
        given = {name: value for name, value in row.cells["body"].items() if value is not None}
        if given.get("stream"):
            raise InputError("A request in a batch file cannot be streamed. Leave stream out.", "stream")
        adapters = self._defaults.adapters
        model = str(given.pop("model", EVERY_ROW))
        if adapter := adapters.get(model) or (None if "lora_name" in given else adapters.get(EVERY_ROW)):
            given["model"] = adapter.lora_name
        fields = dict(self._defaults.sampling)
        if not FORM_COLUMNS.isdisjoint(given):
            fields.pop("structured_outputs", None)
        if route is not EMBEDDINGS:
            fields["seed"] = row_seed(self._defaults.seed, row.number)
        return json.dumps(fields | given).encode()


def _route(row: Row) -> Route:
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


def _response(answer: Answer, outcomes: list[Any]) -> Cells | ApiError:
    for outcome in outcomes:
        if isinstance(outcome, EngineError):
            return failure(outcome)
    return json.loads(answer.whole(outcomes))


def _record(row: Row, body: Cells | ApiError) -> Cells:
    """A failure shows in both `response` and `error`: OpenAI's readers look at the one, and vLLM's at the other."""
    status, error = 200, None
    if isinstance(body, ApiError):
        status, error, body = body.status, {"code": body.kind, "message": f"{row.place}: {body}"}, body.body()
    response = {"status_code": status, "request_id": f"req_{row.number}", "body": body}
    return {"id": _record_id(row), "custom_id": row.cells.get("custom_id"), "response": response, "error": error}


def _record_id(row: Row) -> str:
    return f"batch_req_{row.number}"
