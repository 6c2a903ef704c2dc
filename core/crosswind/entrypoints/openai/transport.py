"""Sends responses without blocking the event loop, and stops working for a client that has disconnected."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from crosswind.entrypoints.openai.errors import JsonResponse

T = TypeVar("T")

TIME_SLICE_SECONDS = 0.005
KEEP_ALIVE_SECONDS = 5.0  # no stream is silent for more than twice this. Claude Code warns after 20 s.
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class RawResponse(Response):
    """Passes the connection to a function. Starlette's streaming response misses a queued client's disconnect."""

    def __init__(self, respond: ASGIApp) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._respond(scope, receive, send)


class KeepAliveTimer:
    """Calls `wake` when a stream has sent nothing for a whole interval. A chunk only has to set a flag."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.needs_keep_alive = False
        self._wake = wake
        self._start_interval()

    def note_sent(self) -> None:
        self._has_sent, self.needs_keep_alive = True, False

    def close(self) -> None:
        self._timer.cancel()

    def _start_interval(self) -> None:
        self._has_sent = False
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._end_interval)

    def _end_interval(self) -> None:
        if not self._has_sent:
            self.needs_keep_alive = True
            self._wake()
        self._start_interval()


async def unless_disconnected(receive: Receive, work: Awaitable[T]) -> T:
    """Cancels `work` and raises `ClientDisconnect` if the client leaves. The request's body must have been read."""

    async def cancel_on_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    task, watcher = asyncio.ensure_future(work), asyncio.create_task(cancel_on_disconnect())
    try:
        return await task
    except asyncio.CancelledError:
        if watcher.done():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()


async def json_response(parts: Iterator[bytes]) -> Response:
    block, has_more = _next_block(parts)
    if not has_more:
        return JsonResponse(block)
    blocks = [block]
    while has_more:
        await asyncio.sleep(0)
        block, has_more = _next_block(parts)
        blocks.append(block)

    async def each_block() -> AsyncIterator[bytes]:
        for block in blocks:
            yield block
            await asyncio.sleep(0)

    headers = {"content-length": str(sum(map(len, blocks)))}
    return StreamingResponse(each_block(), headers=headers, media_type=JsonResponse.media_type)


async def start_stream(send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})


async def send_parts(send: Send, parts: Iterator[bytes], is_last: bool) -> bool:
    """It waits while the client does not read, and takes no further parts meanwhile. Returns whether there were any."""
    has_sent = False
    while True:
        block, has_more = _next_block(parts)
        has_sent |= bool(block)
        await send({"type": "http.response.body", "body": block, "more_body": has_more or not is_last})
        if not has_more:
            return has_sent
        await asyncio.sleep(0)


def _next_block(parts: Iterator[bytes]) -> tuple[bytes, bool]:
    """Joins the parts that one time slice produces. Also returns whether there may be more."""
    block, deadline = [], time.perf_counter() + TIME_SLICE_SECONDS
    for part in parts:
        block.append(part)
        if time.perf_counter() > deadline:
            return b"".join(block), True
    return b"".join(block), False
