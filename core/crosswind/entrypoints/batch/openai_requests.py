"""OpenAI's batch files. Each line is a request, which is read and answered as the server would."""

import itertools
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from crosswind.entrypoints.batch.handler import DEFAULT_ADAPTER, ProcessRows, RowDefaults, RowStats, row_seed
from crosswind.entrypoints.batch.prompts import STRUCTURED_OUTPUT_COLUMNS
from crosswind.entrypoints.batch.rows import Cells, InputRow
from crosswind.entrypoints.openai.body import parse_body
from crosswind.entrypoints.openai.errors import ApiError, to_api_error
from crosswind.entrypoints.openai.parser_choice import choose_tool_parser
from crosswind.entrypoints.openai.preprocessor import Preprocessor
from crosswind.entrypoints.openai.protocol import GenerationRequest
from crosswind.entrypoints.openai.response_builder import ResponseBuilder
from crosswind.entrypoints.openai.routes import ROUTES, Route
from crosswind.entrypoints.openai.settings import Settings
from crosswind.errors import EngineError, InputError
from crosswind.llm.offline import InternalLLM
from crosswind.text.conversation import has_images
from crosswind.text.media.images import IMAGE_THREADS
from crosswind.text.media.read_ahead import read_ahead

RECORD_ID = "batch_req_{}"


class OpenAIHandler:
    def __init__(self, defaults: RowDefaults, parsers: dict[str, Any]) -> None:
        self.defaults = defaults
        adapters = list(defaults.adapters.values())
        self._settings = Settings(**parsers, chat_template=defaults.chat_template, lora_modules=adapters)

    def bind(self, llm: InternalLLM) -> ProcessRows:
        settings = choose_tool_parser(replace(self._settings, served_model_name=[llm.config.model]), llm.tokenizer)
        return partial(self._process, llm, Preprocessor(llm, settings))

    def _process(self, llm: InternalLLM, preprocessor: Preprocessor, rows: Iterable[InputRow]) -> Iterator[Cells]:
        def read(row: InputRow) -> tuple[InputRow, ResponseBuilder | ApiError]:
            try:
                route = _route(row)
                body = parse_body(self._body(row, route), route.body_type, self._settings.max_json_depth)
                return row, route.prepare(preprocessor, str(row.number), body)
            except InputError as error:
                return row, to_api_error(error)
            except ApiError as error:  # a copy, without the traceback that holds the row's frames
                return row, ApiError(error.status, str(error), error.param)

        threads = ThreadPoolExecutor(IMAGE_THREADS, "crosswind-rows")  # `read` waits for a row's images
        started = (threads.submit(read, row) if _has_images(row) else read(row) for row in rows)
        requests, ahead = itertools.tee(read_ahead(started, IMAGE_THREADS))
        # A refused request also takes a place in the queue. Otherwise any number of them would be read ahead.
        batches = (
            request.prepared_prompts if isinstance(request, ResponseBuilder) else [InputError("")]
            for _, request in ahead
        )
        with threads, closing(llm.run_in_order(batches)) as results:
            for row, request in requests:
                if isinstance(request, ResponseBuilder):
                    yield _record(row, _response(request, [next(results) for _ in request.prepared_prompts]))
                else:
                    next(results)
                    yield _record(row, request)
            next(results, None)  # if reading the rows failed, the error is raised here

    def matches(self, record: Cells, row: InputRow) -> bool:
        return record.get("id") == RECORD_ID.format(row.number) and "response" in record

    def stats(self, record: Cells) -> RowStats:
        if record["error"]:
            return RowStats(record["error"]["message"])
        body = record["response"]["body"]
        hit_limit = any(choice["finish_reason"] == "length" for choice in body.get("choices", ()))
        return RowStats(None, hit_limit, body["usage"]["prompt_tokens"], body["usage"].get("completion_tokens", 0))

    def _body(self, row: InputRow, route: Route) -> bytes:
        """The file may have been written for another model, so `model` is ignored unless it names an adapter."""
        given = {name: value for name, value in row.cells["body"].items() if value is not None}
        if given.get("stream"):
            raise InputError("A request in a batch file cannot be streamed. Leave stream out.", "stream")
        adapters = self.defaults.adapters
        model = str(given.pop("model", DEFAULT_ADAPTER))
        if adapter := adapters.get(model) or (None if "lora_name" in given else adapters.get(DEFAULT_ADAPTER)):
            given["model"] = adapter.lora_name
        fields = dict(self.defaults.sampling)
        if not STRUCTURED_OUTPUT_COLUMNS.isdisjoint(given):
            fields.pop("structured_outputs", None)
        if issubclass(route.body_type, GenerationRequest):
            fields["seed"] = row_seed(self.defaults.seed, row.number)
        return json.dumps(fields | given).encode()


def _has_images(row: InputRow) -> bool:
    return isinstance(body := row.cells.get("body"), dict) and has_images(body.get("messages"))


def _route(row: InputRow) -> Route:
    if row.error:
        raise InputError(row.error)
    if row.cells.get("custom_id") is None or not isinstance(row.cells.get("body"), dict):
        raise InputError("A request needs a custom_id, a url, and a body that is a JSON object.")
    if str(row.cells.get("method", "POST")).upper() != "POST":
        raise ApiError(405, "method must be POST.", "method")
    given = str(row.cells.get("url"))
    if (url := given if given in ROUTES else f"/v1{given}") not in ROUTES:  # Azure's files leave the version out
        raise ApiError(404, f"url must be {' or '.join(ROUTES)}, not {row.cells.get('url')!r:.80}.", "url")
    return ROUTES[url]


def _response(builder: ResponseBuilder, results: list[Any]) -> Cells | ApiError:
    for result in results:
        if isinstance(result, EngineError):
            return to_api_error(result)
    return json.loads(builder.full_response(results))


def _record(row: InputRow, body: Cells | ApiError) -> Cells:
    """A failure shows in both `response` and `error`: OpenAI's clients read the first, and vLLM's the second."""
    status, error = 200, None
    if isinstance(body, ApiError):
        status, error, body = body.status, {"code": body.kind, "message": f"{row.location}: {body}"}, body.body()
    response = {"status_code": status, "request_id": f"req_{row.number}", "body": body}
    record_id = RECORD_ID.format(row.number)
    return {"id": record_id, "custom_id": row.cells.get("custom_id"), "response": response, "error": error}
