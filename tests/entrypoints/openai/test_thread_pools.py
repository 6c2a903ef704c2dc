"""The threads that preprocess requests, with no engine behind them."""

import asyncio
import json
import threading
from functools import partial
from types import SimpleNamespace

import pytest
from starlette.requests import ClientDisconnect, Request

from crosswind.entrypoints.openai import thread_pools, transport
from crosswind.entrypoints.openai.errors import ApiError
from crosswind.entrypoints.openai.preprocessor import Preprocessor
from crosswind.entrypoints.openai.protocol import ChatRequest, CompletionRequest
from crosswind.entrypoints.openai.settings import Settings
from crosswind.entrypoints.openai.thread_pools import MAX_WAITING_BODIES, PreprocessingPools
from tests.support.server import PATIENCE


def make_pools(**settings):
    info = SimpleNamespace(max_model_len=8, vocab_size=8)
    model = SimpleNamespace(info=info, tokenizer=None, input_processor=SimpleNamespace(adapters=None, eos_ids=[]))
    return PreprocessingPools(
        Preprocessor(model, Settings(served_model_name=["a"], **settings)), partial(ApiError, 429)
    )


def handle(pools, body, handler, leaves=None):
    """The client disconnects when the event `leaves` is set."""
    unread = [{"type": "http.request", "body": json.dumps(body).encode()}]

    async def receive():
        if not unread:
            await (leaves or asyncio.Event()).wait()
        return unread.pop() if unread else {"type": "http.disconnect"}

    body_type = ChatRequest if "messages" in body else CompletionRequest
    return pools.run(Request({"type": "http", "headers": []}, receive), body_type, handler)


def test_bodies_that_wait_for_a_thread_hold_bounded_memory():
    body, go_on = {"prompt": "a" * 10_000}, threading.Event()
    pools = make_pools(max_body_bytes=len(json.dumps(body)))

    def read():
        return handle(pools, body, lambda _: go_on.wait(1))

    async def run():
        waiting = asyncio.gather(*(read() for _ in range(MAX_WAITING_BODIES)))
        await asyncio.sleep(0)
        with pytest.raises(ApiError) as refusal:
            await read()
        assert refusal.value.status == 429
        go_on.set()
        await waiting
        assert await read()

    asyncio.run(run())


def test_an_adapter_does_not_wait_for_grammars_and_those_of_clients_that_left_stop(monkeypatch):
    pools, current, stopped = make_pools(), threading.local(), []
    cancel_on = thread_pools.cancel_on
    monkeypatch.setattr(thread_pools, "cancel_on", lambda event: vars(current).update(event=event) or cancel_on(event))
    started = threading.Semaphore(0)

    def slow_grammar(_):
        started.release()
        stopped.append(current.event.wait(PATIENCE))

    async def run():
        leaves, body = asyncio.Event(), {"prompt": "a", "guided_regex": "a"}
        grammars = asyncio.gather(
            *(handle(pools, body, slow_grammar, leaves) for _ in range(8)), return_exceptions=True
        )
        for _ in range(4):
            await asyncio.to_thread(started.acquire)
        assert await handle(pools, {"prompt": "a", "lora_name": "b"}, lambda _: stopped.copy()) == []
        leaves.set()
        assert all(isinstance(error, ClientDisconnect) for error in await grammars)

    asyncio.run(run())
    pools._grammar_threads.shutdown()
    assert len(stopped) >= 4 and all(stopped)


def test_the_event_loop_runs_between_the_slices_of_a_large_response(monkeypatch):
    monkeypatch.setattr(transport, "TIME_SLICE_SECONDS", -1)
    turns, seen, sent = [], [], []

    def parts():
        for part in (b"[", b"1", b"]"):
            seen.append(len(turns))
            yield part

    async def count_turns():
        while True:
            turns.append(await asyncio.sleep(0))

    async def send(message):
        sent.append(message.get("body", b""))

    async def run():
        counter = asyncio.create_task(count_turns())
        await asyncio.sleep(0)
        response = await transport.json_response(parts())
        assert response.headers["content-length"] == "3"
        await response.stream_response(send)
        await transport.send_parts(send, parts(), is_last=True)
        counter.cancel()

    asyncio.run(run())
    assert b"".join(sent) == b"[1][1]" and len(set(seen)) == 6


def test_long_chats_do_not_take_the_threads_of_other_requests():
    pools, go_on, message = make_pools(), threading.Event(), {"role": "user", "content": "a" * 100}

    async def run():
        long = [handle(pools, {"messages": [message] * 2000}, lambda _: go_on.wait(PATIENCE)) for _ in range(8)]
        waiting = asyncio.gather(*long)
        await asyncio.sleep(0.1)
        await handle(pools, {"messages": [message] * 100}, lambda _: go_on.set())
        assert all(await waiting)

    asyncio.run(run())


@pytest.mark.parametrize("size", [10, 2 << 20])
def test_images_wait_for_memory_off_the_loop_and_text_passes_them(size):
    pools, handled = make_pools(), []
    pools.media_bytes = thread_pools.MAX_OPEN_BYTES
    body = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "a" * size}]}]}

    async def run():
        image = asyncio.ensure_future(handle(pools, body, lambda _: handled.append(threading.current_thread().name)))
        while not pools._image_threads._threads:
            await asyncio.sleep(0.001)
        await handle(pools, {"prompt": "a" * size}, lambda _: handled.append("text"))
        pools.media_bytes = 0
        await image

    asyncio.run(asyncio.wait_for(run(), PATIENCE))
    assert handled == ["text", "crosswind-image-chats_0"]
