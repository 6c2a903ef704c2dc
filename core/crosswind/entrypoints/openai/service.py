"""Handles a request: preprocess it, submit it to the engine, and respond for as long as the client is connected."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from crosswind.entrypoints.openai.body import B, parse_body, read_bytes
from crosswind.entrypoints.openai.errors import CLIENT_LEFT, ApiError, JsonResponse, to_api_error
from crosswind.entrypoints.openai.metrics import Metrics, count_tokens, finish_reasons
from crosswind.entrypoints.openai.preprocessor import Preprocessor
from crosswind.entrypoints.openai.response_builder import DONE, GenerationResponseBuilder, ResponseBuilder, event
from crosswind.entrypoints.openai.routes import Route
from crosswind.entrypoints.openai.settings import MIB, Settings
from crosswind.errors import EngineError
from crosswind.llm.engine_client import EngineClient, Submission
from crosswind.log import logger
from crosswind.sampling_params import RequestOutputKind

T = TypeVar("T")

SMALL_BODY_BYTES = 8192  # handled on the event loop in a few milliseconds, which is faster than a trip to a thread
MAX_WAITING_BODIES = 32  # bodies that wait for a thread may take this many times --max-body-bytes in all
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Service:
    def __init__(self, client: EngineClient, settings: Settings) -> None:
        self.client = client
        self.settings = settings
        self.preprocessor = Preprocessor(client, settings)
        self.metrics = Metrics(client, settings.served_model_name[0])
        self.draining = False
        self.open_requests = 0
        self._threads = ThreadPoolExecutor(4, "crosswind-text")
        # Tokenising takes a hundred times a text's size in memory, so huge bodies are handled one at a time.
        self._huge_body_thread = ThreadPoolExecutor(1, "crosswind-huge-text")
        # Compiling a grammar or reading an adapter may be slow, and must not delay requests that need neither.
        self._slow_threads = ThreadPoolExecutor(4, "crosswind-checks")
        self._num_preprocessing = self._bytes_preprocessing = 0
        self._disconnected: set[Submission] = set()

    async def handle(self, request: Request, body_type: type[B], handler: Callable[[B], T]) -> T:
        """Parses the body and calls `handler` on it. Both run on a thread, unless the body is small and quick."""
        data = await read_bytes(request, self.settings.max_body_bytes)
        size, parse = len(data), partial(parse_body, data, body_type, self.settings.max_json_depth)
        if size > MIB:
            return await self._run_on(self._huge_body_thread, size, lambda: handler(parse()))
        threads = self._threads if size > SMALL_BODY_BYTES else None
        body = await self._run_on(threads, size, parse)
        threads = self._slow_threads if self.preprocessor.may_be_slow(body) else threads
        return await self._run_on(threads, size, partial(handler, body))

    async def run_model(self, request: Request, route: Route) -> Response:
        self._check_queue()
        prepare = partial(route.prepare, self.preprocessor, request.state.request_id)
        return _RawResponse(partial(self._run, await self.handle(request, route.body_type, prepare)))

    async def _run_on(self, threads: ThreadPoolExecutor | None, size: int, task: Callable[[], T]) -> T:
        if threads is None:
            return task()
        if self._bytes_preprocessing + size > MAX_WAITING_BODIES * self.settings.max_body_bytes:
            raise self._too_busy(f"{self._num_preprocessing} large requests are waiting to be read.")
        self._num_preprocessing += 1
        self._bytes_preprocessing += size
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, task)
        finally:
            self._num_preprocessing -= 1
            self._bytes_preprocessing -= size

    def _check_queue(self) -> None:
        waiting = self.client.open_sequences - self.client.stats.running + self._num_preprocessing
        if waiting >= self.settings.max_queued_requests:
            raise self._too_busy(f"{waiting} requests are waiting already (--max-queued-requests).")

    def _too_busy(self, reason: str) -> ApiError:
        self.metrics.rejections += 1
        return ApiError(429, f"{reason} Try again shortly.")

    async def _run(self, builder: ResponseBuilder, scope: Scope, receive: Receive, send: Send) -> None:
        self._check_queue()  # again, since other requests may have arrived during preprocessing
        if self.settings.log_prompts:
            prompts = [prepared.prompt or prepared.prompt_token_ids for prepared in builder.prepared_prompts]
            logger.info("%s asks: %r", builder.id, prompts)
        streamed = builder if isinstance(builder, GenerationResponseBuilder) and builder.streamed else None
        kind = RequestOutputKind.DELTA if streamed else RequestOutputKind.FINAL_ONLY
        try:
            submission = self.client.submit(builder.prepared_prompts, kind)
        except EngineError as error:
            raise self._api_error(error) from None
        self.metrics.begin(submission)
        disconnect = asyncio.create_task(self._cancel_on_disconnect(submission, receive))
        try:
            if streamed:
                await self._stream(streamed, submission, send)
            else:
                await JsonResponse(await self._full_response(builder, submission))(scope, receive, send)
        finally:
            disconnect.cancel()
            self._disconnected.discard(submission)
            self.client.cancel(submission)
            self.metrics.end(submission)
            if not self.settings.disable_log_requests:
                _log_finished(builder, submission)

    async def _stream(self, builder: GenerationResponseBuilder, submission: Submission, send: Send) -> None:
        """`send` blocks while the client does not read. The tokens that arrive meanwhile are sent as one chunk."""
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        ending = None
        while ending is None:
            replies = await submission.updated_replies()
            if submission in self._disconnected:
                return
            chunks: list[bytes] = []
            try:
                for reply in replies:
                    chunks += builder.stream_chunks(submission.replies[reply], reply.take())
                ending = None if submission.unfinished else builder.final_chunks()
            except EngineError as error:
                self.client.cancel(submission)
                ending = event(self._api_error(error).body()) + DONE
            body = b"".join([*chunks, ending or b""])
            await send({"type": "http.response.body", "body": body, "more_body": ending is None})

    async def _full_response(self, builder: ResponseBuilder, submission: Submission) -> bytes:
        while submission.unfinished:
            for reply in await submission.updated_replies():
                if reply.error:
                    raise self._api_error(reply.error)
        if submission in self._disconnected:
            raise ApiError(CLIENT_LEFT, "The client has disconnected.")
        outputs = [reply.take_embedding() if self.client.info.pooling else reply.take() for reply in submission.replies]
        if not builder.is_large:
            return builder.full_response(outputs)
        return await asyncio.get_running_loop().run_in_executor(self._threads, builder.full_response, outputs)

    async def _cancel_on_disconnect(self, submission: Submission, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._disconnected.add(submission)
        self.client.cancel(submission)

    def _api_error(self, error: EngineError) -> ApiError:
        return ApiError(503, str(error)) if self.client.ended else to_api_error(error)


class _RawResponse(Response):
    """Passes the connection to a function. Starlette's streaming response misses a queued client's disconnect."""

    def __init__(self, respond: ASGIApp) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._respond(scope, receive, send)


def _log_finished(builder: ResponseBuilder, submission: Submission) -> None:
    seconds = time.time() - builder.prepared_prompts[0].arrival_time
    tokens = f"{builder.prompt_tokens} prompt and {count_tokens(submission.replies)} output tokens"
    reasons = ", ".join(sorted(set(finish_reasons(submission.replies))))
    logger.info("%s: %s in %.2f s (%s).", builder.id, tokens, seconds, reasons)
