"""Handles a request: preprocess it, submit it to the engine, and respond for as long as the client is connected."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from functools import partial

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from crosswind.checks import wrong
from crosswind.entrypoints.openai import transport
from crosswind.entrypoints.openai.errors import ApiError, to_api_error
from crosswind.entrypoints.openai.metrics import Metrics, count_tokens, finish_reasons
from crosswind.entrypoints.openai.preprocessor import Preprocessor
from crosswind.entrypoints.openai.protocol import ModelRequest
from crosswind.entrypoints.openai.response_builder import ResponseBuilder, StreamBuilder
from crosswind.entrypoints.openai.routes import Route
from crosswind.entrypoints.openai.settings import Settings
from crosswind.entrypoints.openai.thread_pools import PreprocessingPools
from crosswind.entrypoints.openai.tracing import Tracer
from crosswind.entrypoints.openai.transport import KeepAliveTimer
from crosswind.errors import EngineError
from crosswind.llm.engine_client import EngineClient, Submission
from crosswind.log import logger
from crosswind.outputs import RequestOutput
from crosswind.sampling_params import RequestOutputKind
from crosswind.text.input_processor import PreparedPrompt

GROUP_SEQUENCES, GROUP_TOKENS = 1024, 1 << 18  # more are submitted in groups, with a turn of the event loop between
VALID_REQUEST_ID = re.compile(r"[ -~]{1,256}")  # printable, so that it is safe to log


class Service:
    def __init__(self, client: EngineClient, settings: Settings, tracer: Tracer | None = None) -> None:
        self.client = client
        self.settings = settings
        self.preprocessor = Preprocessor(client, settings)
        self.pools = PreprocessingPools(self.preprocessor, self._too_busy)
        self.metrics = Metrics(client, settings.served_model_name[0])
        self.draining = False
        self.open_requests = 0
        self._tracer = tracer
        self._num_submitted = 0

    @property
    def load(self) -> int:
        """The requests that are being preprocessed, or are in an engine."""
        return self.pools.num_requests + self._num_submitted

    async def run_model(self, request: Request, route: Route) -> Response:
        def prepare(body: ModelRequest) -> ResponseBuilder:
            if body.request_id and not request.state.has_request_id:  # as in vLLM, the header wins
                if not VALID_REQUEST_ID.fullmatch(body.request_id):
                    raise wrong("request_id", "at most 256 printable ASCII characters", body.request_id)
                request.state.request_id = body.request_id
            return route.prepare(self.preprocessor, request.state.request_id, body)

        self._check_queue()
        builder = await self.pools.run(request, route.body_type, prepare)
        if isinstance(builder, StreamBuilder) and builder.streamed:
            return transport.RawResponse(partial(self._respond_with_stream, builder, request.headers))
        async with self._submitted(builder, RequestOutputKind.FINAL_ONLY, request.headers) as submission:
            return await transport.unless_disconnected(request.receive, self._full_response(builder, submission))

    def _check_queue(self) -> None:
        waiting = self.client.open_sequences - self.client.stats.running + self.pools.num_requests
        if waiting >= self.settings.max_queued_requests:
            raise self._too_busy(f"{waiting} requests are waiting already (--max-queued-requests).")

    def _too_busy(self, reason: str) -> ApiError:
        self.metrics.count_rejection()
        return ApiError(429, f"{reason} Try again shortly.")

    @asynccontextmanager
    async def _submitted(
        self, builder: ResponseBuilder, kind: RequestOutputKind, headers: Headers
    ) -> AsyncIterator[Submission]:
        """Whatever still runs at the end of the block is aborted."""
        self._check_queue()  # again, since other requests may have arrived during preprocessing
        submission = Submission(kind)
        self.pools.media_bytes += (media_bytes := sum(each.media_bytes for each in builder.prepared_prompts))
        self._num_submitted += 1
        try:
            for group in _groups(builder.prepared_prompts):
                if submission.replies:
                    await asyncio.sleep(0)
                self._submit(submission, group, builder.id)
            yield submission
        finally:
            self.pools.media_bytes -= media_bytes
            self._num_submitted -= 1
            self.client.cancel(submission)
            self.metrics.end(submission)
            if self._tracer:
                self._tracer.record(submission, builder.id, self.settings.served_model_name[0], headers)
            if not self.settings.disable_log_requests:
                _log_finished(builder, submission)

    def _submit(self, submission: Submission, prompts: list[PreparedPrompt], request_id: str) -> None:
        if reason := self.client.unavailable:
            raise ApiError(503, reason)
        if self.settings.log_prompts:
            logger.info("%s asks: %r", request_id, [each.prompt or each.prompt_token_ids for each in prompts])
        start = len(submission.replies)
        self.client.submit(submission, prompts)
        self.metrics.begin(submission, start)

    async def _full_response(self, builder: ResponseBuilder, submission: Submission) -> Response:
        while submission.unfinished:
            for reply in await submission.updated_replies():
                if reply.error:
                    raise _api_error(reply.error, submission)
        outputs = (reply.take_embedding() if self.client.info.pooling else reply.take() for reply in submission.replies)
        return await transport.json_response(builder.response_parts(outputs))

    async def _respond_with_stream(
        self, builder: StreamBuilder, headers: Headers, _: Scope, receive: Receive, send: Send
    ) -> None:
        async with self._submitted(builder, RequestOutputKind.DELTA, headers) as submission:
            await transport.start_stream(send)
            with suppress(ClientDisconnect), closing(KeepAliveTimer(submission.wake)) as timer:
                await transport.unless_disconnected(receive, self._stream(builder, submission, timer, send))

    async def _stream(self, builder: StreamBuilder, submission: Submission, timer: KeepAliveTimer, send: Send) -> None:
        """Sending waits while the client does not read. The tokens that arrive meanwhile are sent as one chunk."""
        error = None
        while submission.unfinished and not error:
            outputs: list[tuple[int, RequestOutput]] = []
            try:
                for reply in await submission.updated_replies():
                    outputs.append((submission.replies[reply], reply.take()))
            except EngineError as failure:
                self.client.cancel(submission)
                error = _api_error(failure, submission)
            is_last = bool(error) or not submission.unfinished
            parts = _stream_parts(builder, outputs, error, is_last, timer.needs_keep_alive)
            if await transport.send_parts(send, parts, is_last):
                timer.note_sent()


def _api_error(error: EngineError, submission: Submission) -> ApiError:
    """503 tells the client that the request itself was not at fault, and may be sent again."""
    has_lost_engine = any(engine.ended for engine in submission.engines.values())
    return ApiError(503, str(error)) if has_lost_engine else to_api_error(error)


def _groups(prompts: Sequence[PreparedPrompt]) -> Iterator[list[PreparedPrompt]]:
    group: list[PreparedPrompt] = []
    sequences = tokens = 0
    for prompt in prompts:
        if sequences >= GROUP_SEQUENCES or tokens >= GROUP_TOKENS:
            yield group
            group, sequences, tokens = [], 0, 0
        group.append(prompt)
        sequences += len(prompt.requests)
        tokens += len(prompt.prompt_token_ids)
    yield group


def _stream_parts(
    builder: StreamBuilder,
    outputs: list[tuple[int, RequestOutput]],
    error: ApiError | None,
    is_last: bool,
    needs_keep_alive: bool,
) -> Iterator[bytes]:
    for prompt_index, output in outputs:
        yield from builder.stream_chunks(prompt_index, output)
    if is_last:
        yield from builder.final_chunks(error)
    elif needs_keep_alive:
        yield from builder.keep_alive_chunks()


def _log_finished(builder: ResponseBuilder, submission: Submission) -> None:
    fields = {
        "request_id": builder.id,
        "prompt_tokens": builder.prompt_tokens,
        "output_tokens": count_tokens(submission.replies),
        "seconds": round(time.time() - builder.prepared_prompts[0].arrival_time, 3),
        "finish_reason": ", ".join(sorted(set(finish_reasons(submission.replies)))),
    }
    logger.info("%s: %d prompt and %d output tokens in %.2f s (%s).", *fields.values(), extra={"fields": fields})
