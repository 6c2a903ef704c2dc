import asyncio
import json
import threading
from types import SimpleNamespace

import pytest
from starlette.requests import Request

from crosswind.engine.messages import EngineStats
from crosswind.entrypoints.openai.errors import ApiError
from crosswind.entrypoints.openai.protocol import TokenizeRequest
from crosswind.entrypoints.openai.service import MAX_WAITING_BODIES, Service
from crosswind.entrypoints.openai.settings import Settings


def test_bodies_that_wait_for_a_thread_hold_bounded_memory():
    data = json.dumps({"prompt": "a" * 10_000}).encode()
    info = SimpleNamespace(max_model_len=8, vocab_size=8)
    client = SimpleNamespace(
        info=info, tokenizer=None, input_processor=SimpleNamespace(adapters=None), stats=EngineStats()
    )
    service = Service(client, Settings(max_body_bytes=len(data), served_model_name=["a"]))
    go_on = threading.Event()

    async def receive():
        return {"type": "http.request", "body": data}

    def read():
        request = Request({"type": "http", "headers": []}, receive)
        return service.handle(request, TokenizeRequest, lambda _: go_on.wait(1))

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
