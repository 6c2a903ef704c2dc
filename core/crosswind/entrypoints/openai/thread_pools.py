"""Parses and preprocesses each request on the event loop if that is quick, and otherwise on a thread pool."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NoReturn, TypeVar

from starlette.requests import ClientDisconnect, Request

from crosswind.entrypoints.openai import transport
from crosswind.entrypoints.openai.agents.translation import TranslatedRequest
from crosswind.entrypoints.openai.body import B, parse_body, read_bytes
from crosswind.entrypoints.openai.errors import ApiError
from crosswind.entrypoints.openai.pooling_protocol import PairRequest
from crosswind.entrypoints.openai.preprocessor import Preprocessor
from crosswind.entrypoints.openai.protocol import RequestBody
from crosswind.entrypoints.openai.settings import MIB
from crosswind.text.cancellation import POLL_SECONDS, cancel_on, raise_if_cancelled
from crosswind.text.chat_template import MANY_MESSAGES
from crosswind.text.conversation import has_images
from crosswind.text.media.images import IMAGE_THREADS, MAX_OPEN_BYTES

T = TypeVar("T")

SMALL_BODY_BYTES = 8192  # handled on the event loop in a few milliseconds, which is faster than a trip to a thread
MAX_WAITING_BODIES = 32  # bodies that wait for a thread may take this many times --max-body-bytes in all
FEW_MESSAGES = 32  # for more, even in a small body, a template may be too slow for the event loop


class PreprocessingPools:
    def __init__(self, preprocessor: Preprocessor, too_busy: Callable[[str], ApiError]) -> None:
        self.num_requests = 0
        """Those that run on a thread, or wait for one."""
        self.media_bytes = 0
        """Of the images of the requests in the engine. The caller keeps it up to date."""
        self._preprocessor, self._settings, self._too_busy = preprocessor, preprocessor.settings, too_busy
        self._body_bytes = 0
        self._threads = ThreadPoolExecutor(4, "crosswind-text")
        # A parsed body takes many times its size in memory, so only two huge bodies are handled at a time.
        self._huge_body_threads = ThreadPoolExecutor(2, "crosswind-huge-text")
        # A grammar, an adapter's files or a long chat may be slow, and must not delay the requests that have none.
        self._grammar_threads = ThreadPoolExecutor(4, "crosswind-grammars")
        self._adapter_threads = ThreadPoolExecutor(4, "crosswind-adapters")
        self._long_chat_threads = ThreadPoolExecutor(2, "crosswind-long-chats")
        self._image_threads = ThreadPoolExecutor(IMAGE_THREADS, "crosswind-image-chats")  # they mostly wait

    async def run(self, request: Request, body_type: type[B], handler: Callable[[B], T]) -> T:
        """Parses the body and calls `handler` on it. Both run on a thread, unless the body is small and quick."""
        data = [await read_bytes(request, self._settings.max_body_bytes)]  # it is freed before images are decoded
        size, parse = len(data[0]), partial(parse_body, body_type=body_type, max_depth=self._settings.max_json_depth)

        def handle_with_images() -> T:
            """A small file may decode to megabytes, so images wait for memory in the form in which they came."""
            while self.media_bytes >= MAX_OPEN_BYTES:
                time.sleep(POLL_SECONDS)
                raise_if_cancelled()
            return handler(parse(data.pop()))

        def next_task() -> tuple[ThreadPoolExecutor | None, Callable[[], T]]:
            body = parse(data[0])
            chat = body.chat if isinstance(body, TranslatedRequest) else body
            if has_images(getattr(chat, "messages", None)):
                return self._image_threads, handle_with_images
            if size > MIB:
                result = handler(body)
                return None, lambda: result
            return self._threads_for(chat, size), partial(handler, body)

        threads = self._huge_body_threads if size > MIB else self._threads if size > SMALL_BODY_BYTES else None
        threads, task = await self._run_on(threads, request, size, next_task)
        return await self._run_on(threads, request, size, task)

    def _threads_for(self, body: RequestBody, size: int) -> ThreadPoolExecutor | None:
        """None for the event loop."""
        num_messages = len(getattr(body, "messages", None) or ())
        if num_messages > MANY_MESSAGES:
            return self._long_chat_threads
        if self._preprocessor.needs_grammar(body):
            return self._grammar_threads
        if self._preprocessor.needs_adapter(body):
            return self._adapter_threads
        if isinstance(body, PairRequest):  # a small body may repeat a long query for a thousand documents
            return self._threads
        return None if size <= SMALL_BODY_BYTES and num_messages <= FEW_MESSAGES else self._threads

    async def _run_on(
        self, threads: ThreadPoolExecutor | None, request: Request, size: int, task: Callable[[], T]
    ) -> T:
        """If the client leaves, a task that has not started is dropped, and a grammar or a template is stopped."""
        if threads is None:
            return task()
        if self._body_bytes + size > MAX_WAITING_BODIES * self._settings.max_body_bytes:
            raise self._too_busy(f"{self.num_requests} large requests are waiting to be read.")
        abandoned = threading.Event()

        def run() -> T:
            with cancel_on(abandoned):
                return task()

        self.num_requests += 1
        self._body_bytes += size
        try:
            result = asyncio.get_running_loop().run_in_executor(threads, run)
            return await transport.unless_disconnected(request.receive, result)
        finally:
            abandoned.set()
            task = _abandoned  # a cancelled `run` stays in the pool's queue, where it must not keep the body alive
            self.num_requests -= 1
            self._body_bytes -= size


def _abandoned() -> NoReturn:
    raise ClientDisconnect
