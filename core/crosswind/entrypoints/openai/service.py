"""A request's way through the server: read it, queue it, and send its answer for as long as the client stays."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from crosswind.entrypoints.openai.body import B, parse_body, read_bytes
from crosswind.entrypoints.openai.errors import CLIENT_LEFT, ApiError, JsonResponse, to_api_error
from crosswind.entrypoints.openai.metrics import Metrics
from crosswind.entrypoints.openai.preprocessor import Preprocessor
from crosswind.entrypoints.openai.response_builder import DONE, GenerationResponseBuilder, ResponseBuilder, event
from crosswind.entrypoints.openai.routes import Route
from crosswind.entrypoints.openai.settings import MIB, Settings
from crosswind.errors import EngineError
from crosswind.llm.engine_client import EngineClient, Submission
from crosswind.log import logger
from crosswind.sampling_params import RequestOutputKind

T = TypeVar("T")

SMALL_BODY = 8192  # read on the loop in a few milliseconds at most, which is less than a busy loop's trip to a thread
WAITING_BODIES = 32  # the bodies that wait for a thread may take the memory of so many of the largest
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Service:
    def __init__(self, client: EngineClient, settings: Settings) -> None:
        self.client = client
        self.settings = settings
        self.reader = Preprocessor(client, settings)
        self.metrics = Metrics(client, settings.served_model_name[0])
        self.draining = False
        self.open_requests = 0
        self._threads = ThreadPoolExecutor(4, "crosswind-text")
        # Tokenising takes a hundred times a text's size in memory, so huge ones take turns, and hold up no others.
        self._thread_for_huge = ThreadPoolExecutor(1, "crosswind-huge-text")
        # A grammar that is slow to compile, or an adapter that is slow to read, holds up only its like.
        self._threads_for_slow = ThreadPoolExecutor(4, "crosswind-checks")
        self._being_read = self._bytes_being_read = 0

    async def read(self, request: Request, kind: type[B], work: Callable[[B], T]) -> T:
        """Parse the body and do the `work` on it, off the event loop unless it is small and quick."""
        data = await read_bytes(request, self.settings.max_body_bytes)
        read_body = partial(parse_body, data, kind, self.settings.max_json_depth)
        if len(data) > MIB:
            return await self._on(self._thread_for_huge, len(data), lambda: work(read_body()))
        body = read_body() if len(data) <= SMALL_BODY else await self._on(self._threads, len(data), read_body)
        if self.reader.may_be_slow(body):
            return await self._on(self._threads_for_slow, len(data), partial(work, body))
        return work(body) if len(data) <= SMALL_BODY else await self._on(self._threads, len(data), partial(work, body))

    async def answer(self, request: Request, route: Route) -> Response:
        def prepare(body: Any) -> ResponseBuilder:
            prepared_prompts = route.preprocess(self.reader, body)
            return route.response_builder(
                body, prepared_prompts, request.state.request_id, self.settings, self.client.tokenizer
            )

        self._check_queue()
        return _Deferred(partial(self._run, await self.read(request, route.body_type, prepare)))

    async def _on(self, threads: ThreadPoolExecutor, size: int, task: Callable[[], T]) -> T:
        if self._bytes_being_read + size > WAITING_BODIES * self.settings.max_body_bytes:
            raise self._too_busy(f"{self._being_read} large requests are waiting to be read.")
        self._being_read += 1
        self._bytes_being_read += size
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, task)
        finally:
            self._being_read -= 1
            self._bytes_being_read -= size

    def _check_queue(self) -> None:
        waiting = self.client.open_sequences - self.client.stats.running + self._being_read
        if waiting >= self.settings.max_queued_requests:
            raise self._too_busy(f"{waiting} requests are waiting already (--max-queued-requests).")

    def _too_busy(self, reason: str) -> ApiError:
        self.metrics.rejections += 1
        return ApiError(429, f"{reason} Try again shortly.")

    async def _run(self, answer: ResponseBuilder, scope: Scope, receive: Receive, send: Send) -> None:
        self._check_queue()  # again, since others may have come while the body was read
        if self.settings.log_prompts:
            logger.info(
                "%s asks: %r",
                answer.id,
                [prepared.prompt or prepared.prompt_token_ids for prepared in answer.prepared_prompts],
            )
        streamed = answer if isinstance(answer, GenerationResponseBuilder) and answer.streamed else None
        kind = RequestOutputKind.DELTA if streamed else RequestOutputKind.FINAL_ONLY
        try:
            call = self.client.submit(answer.prepared_prompts, kind)
        except EngineError as error:
            raise self._failure(error) from None
        self.metrics.begin(call)
        leaving = asyncio.create_task(self._cancel_on_leaving(call, receive))
        try:
            if streamed:
                await self._stream(streamed, call, leaving, send)
            else:
                await JsonResponse(await self._whole(answer, call, leaving))(scope, receive, send)
        finally:
            leaving.cancel()
            self.client.cancel(call)
            self.metrics.end(call)
            if not self.settings.disable_log_requests:
                _log(answer, call)

    async def _stream(
        self, answer: GenerationResponseBuilder, call: Submission, leaving: asyncio.Task[None], send: Send
    ) -> None:
        """`send` waits while the client does not read. Tokens then pile up in their replies, and leave as one chunk."""
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        while True:
            replies = await call.news()
            if leaving.done():
                return
            chunks: list[bytes] = []
            try:
                for reply in replies:
                    chunks += answer.chunks(call.replies[reply], reply.take())
                more = call.unfinished > 0
                if not more:
                    chunks.append(answer.last_chunks())
            except EngineError as error:
                self.client.cancel(call)
                chunks += event(self._failure(error).body()), DONE
                more = False
            await send({"type": "http.response.body", "body": b"".join(chunks), "more_body": more})
            if not more:
                return

    async def _whole(self, answer: ResponseBuilder, call: Submission, leaving: asyncio.Task[None]) -> bytes:
        while call.unfinished:
            for reply in await call.news():
                if reply.error:
                    raise self._failure(reply.error)
        if leaving.done():
            raise ApiError(CLIENT_LEFT, "The client has left.")
        outputs = [reply.take_embedding() if self.client.info.pooling else reply.take() for reply in call.replies]
        if not answer.is_large:
            return answer.full_response(outputs)
        return await asyncio.get_running_loop().run_in_executor(self._threads, answer.full_response, outputs)

    async def _cancel_on_leaving(self, call: Submission, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.client.cancel(call)

    def _failure(self, error: EngineError) -> ApiError:
        return ApiError(503, str(error)) if self.client.ended else to_api_error(error)


class _Deferred(Response):
    """Hands the connection to a function. Starlette's own streaming response cannot tell when a waiting client left."""

    def __init__(self, respond: Callable[[Scope, Receive, Send], Any]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._respond(scope, receive, send)


def _log(answer: ResponseBuilder, call: Submission) -> None:
    reasons = {"error" if reply.error else choice.finish_reason for reply in call.replies for choice in reply.choices}
    logger.info(
        "%s: %d prompt and %d output tokens in %.2f s (%s).",
        answer.id,
        answer.prompt_tokens,
        sum(len(choice.token_ids) for reply in call.replies for choice in reply.choices),
        time.time() - answer.prepared_prompts[0].arrival_time,
        ", ".join(sorted(map(str, reasons))),
    )
