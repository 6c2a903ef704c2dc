"""Sends one heavy request at a time, and measures how long other clients wait and how much memory the server takes."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import h11
import psutil

from benchmarks.soak.connection import Connection
from benchmarks.soak.evidence import Check, Evidence, Fault, Impact, Request
from benchmarks.soak.server import Server

STREAMED_ERRORS = (b'data: {"error"', b'"server_error"', b'"api_error"')  # of chat, Responses and Messages
SAMPLE_SECONDS = 0.02
SETTLE_SECONDS = 0.3  # of host time after a heavy request has ended, in which the server frees what it held


@dataclass
class HeavyRequest:
    name: str
    requests: list[Request]
    """Usually one. They are sent together."""
    neighbour: Request | None = None
    """A request that is sent over and over meanwhile, and must succeed."""
    probe: Request | None = None
    """The same, but it takes no time by itself, so like `/health` it must also be answered at once."""
    leaves_after: float | None = None
    """Seconds of host time after which its client disconnects, for a request whose answer would take too long."""
    may_be_refused: bool = False
    """A 400 passes too."""


class HostClock:
    """Tells how long a wait would have been on an idle machine: the CPU time of the server's busiest thread.

    Wall time would also count the turns of other programs. The sum over threads would count work that blocks nobody.
    A wait that uses no CPU itself is still seen, because the engine's thread keeps running the other stream.
    """

    def __init__(self, pid: int) -> None:
        self._server = psutil.Process(pid)
        self.refresh()

    def refresh(self) -> None:
        """Find the server's children again. It is too slow to do at every reading."""
        self._processes = [self._server, *self._server.children(recursive=True)]

    def stopwatch(self) -> Callable[[], float]:
        """A function that gives the host time since this call."""
        began, processes = time.monotonic(), self._processes
        before = _thread_seconds(processes)

        def elapsed() -> float:
            busiest = max(seconds - before.get(thread, 0) for thread, seconds in _thread_seconds(processes).items())
            return min(busiest, time.monotonic() - began)

        return elapsed

    async def sleep(self, seconds: float) -> None:
        """An idle server uses no host time, so it also ends when ten times as much wall time has passed."""
        elapsed, deadline = self.stopwatch(), time.monotonic() + 10 * seconds
        while elapsed() < seconds and time.monotonic() < deadline:
            await asyncio.sleep(5 * SAMPLE_SECONDS)

    def resident_bytes(self) -> int:
        total = 0
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total


def _thread_seconds(processes: list[psutil.Process]) -> dict[int, float]:
    seconds = {0: 0.0}
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            seconds |= {thread.id: thread.user_time + thread.system_time for thread in process.threads()}
    return seconds


async def measure(server: Server, heavy: HeavyRequest, stream: Request | None, evidence: Evidence) -> None:
    """`stream` must outlast the heavy request. Like `/health`, it is open from before that request until after it."""
    measurement = _Measurement(server, heavy, evidence)
    try:
        await asyncio.wait_for(measurement.run(stream), server.patience)
    except asyncio.TimeoutError:
        evidence.add_fault(Fault(Check.HANGS, f"{heavy.name}: it did not end within {server.patience:g} s."))
    except (OSError, h11.ProtocolError) as error:
        evidence.add_fault(Fault(Check.SERVER_ERRORS, f"{heavy.name}: a connection broke: {error!r}"))
    evidence.impacts.append(measurement.impact)


class _Measurement:
    def __init__(self, server: Server, heavy: HeavyRequest, evidence: Evidence) -> None:
        self.impact = Impact(heavy.name)
        self._port, self._heavy, self._evidence = server.port, heavy, evidence
        self._clock = HostClock(server.pid)
        self._answer_bytes = self._peak_bytes = 0
        self._stream_has_begun = asyncio.Event()
        self._ending = False

    async def run(self, stream: Request | None) -> None:
        heavy = self._heavy
        requests = list(map(_encoded, heavy.requests))  # now, or encoding would pause this process's other clients
        watchers = [asyncio.create_task(self._watch_stream(stream))] if stream else []
        try:
            if stream:
                await self._stream_has_begun.wait()
            before = self._clock.resident_bytes()
            repeated = ((Request("/health"), True), (heavy.probe, True), (heavy.neighbour, False))
            watchers += [asyncio.create_task(self._repeat(request, timed)) for request, timed in repeated if request]
            watchers.append(asyncio.create_task(self._watch_memory()))
            await asyncio.gather(*map(self._send_heavy, requests))
            await self._clock.sleep(SETTLE_SECONDS)
            self._ending = True
            await asyncio.gather(*watchers)  # each ends with its next answer, so no pause is cut short
            self.impact.memory_mib = max(self._peak_bytes - before - self._answer_bytes, 0) / len(requests) / 2**20
        finally:
            for watcher in watchers:
                watcher.cancel()

    async def _send_heavy(self, request: Request) -> None:
        heavy, last_piece = self._heavy, b""

        def on_data(status: int, piece: bytes) -> None:
            nonlocal last_piece
            self.impact.status, last_piece = status, last_piece[-1000:] + piece[-1000:]
            self._answer_bytes += len(piece)

        exchange = self._exchange(request, on_data)
        await (exchange if heavy.leaves_after is None else _first_of(exchange, self._clock.sleep(heavy.leaves_after)))
        if self.impact.status and not (heavy.may_be_refused and self.impact.status == 400):
            self._check_answer(request, self.impact.status, last_piece)

    async def _repeat(self, request: Request, timed: bool) -> None:
        while not self._ending:
            elapsed = self._clock.stopwatch()
            status, data = await self._exchange(request)
            if timed:
                self._note_pause(request.path, elapsed())
            self._check_answer(request, status, data)
            await asyncio.sleep(SAMPLE_SECONDS)

    async def _watch_stream(self, request: Request) -> None:
        has_ended, due, elapsed = asyncio.Event(), 0.0, self._clock.stopwatch()

        def on_data(status: int, piece: bytes) -> None:
            nonlocal due, elapsed
            self._check_answer(request, status, piece)
            if time.monotonic() >= due:  # reading the clock for every token would take more CPU than the server does
                if self._stream_has_begun.is_set():
                    self._note_pause("a stream", elapsed())
                self._stream_has_begun.set()
                elapsed, due = self._clock.stopwatch(), time.monotonic() + SAMPLE_SECONDS
                if self._ending:
                    has_ended.set()

        while not has_ended.is_set():  # on a fast machine, one stream may end too soon
            await _first_of(self._exchange(request, on_data), has_ended.wait())

    async def _watch_memory(self) -> None:
        while not self._ending:
            self._clock.refresh()
            for _ in range(10):
                self._peak_bytes = max(self._peak_bytes, self._clock.resident_bytes())
                await asyncio.sleep(SAMPLE_SECONDS)

    async def _exchange(
        self, request: Request, on_data: Callable[[int, bytes], None] | None = None
    ) -> tuple[int, bytes]:
        with closing(Connection(self._port)) as connection:
            return await connection.exchange(request, on_data=on_data)

    def _note_pause(self, client: str, seconds: float) -> None:
        self.impact.pauses[client] = max(self.impact.pauses.get(client, 0), seconds)

    def _check_answer(self, request: Request, status: int, data: bytes) -> None:
        if status != request.status or any(mark in data for mark in STREAMED_ERRORS):
            check = Check.SERVER_ERRORS if status >= 500 else Check.ANSWERS
            self._evidence.add_fault(Fault(check, f"{self._heavy.name}: {request.path} gave {status}: {data[-300:]!r}"))


def _encoded(request: Request) -> Request:
    return replace(request, body=json.dumps(request.body).encode()) if isinstance(request.body, dict) else request


async def _first_of(*awaitables: Awaitable[object]) -> None:
    tasks = [asyncio.ensure_future(each) for each in awaitables]
    try:
        await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()
