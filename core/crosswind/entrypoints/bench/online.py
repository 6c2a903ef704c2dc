"""Times any OpenAI server: streamed completions with token ids in and text out, and EOS ignored."""

import argparse
import asyncio
import json
import os
import random
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from crosswind.entrypoints.bench.http_client import Endpoint
from crosswind.entrypoints.bench.workloads import TOKEN_IDS, Request, workload
from crosswind.log import logger, show_log

PERCENTILES = (50, 90, 99)


class _Usage(msgspec.Struct):
    completion_tokens: int


class _Chunk(msgspec.Struct):
    choices: list[msgspec.Raw] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class Stream:
    """One request, and when its chunks came."""

    def __init__(self, request: Request, body: bytes) -> None:
        self.request = request
        self.body = body
        self.began = self.ended = 0.0
        self.arrivals: list[float] = []
        self.tokens: int | None = None
        self.error: str | None = None
        self._unfinished_line = b""

    def read(self, data: bytes) -> None:
        now = time.perf_counter()
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (content := line[5:].strip()) != b"[DONE]":
                chunk = _decode_chunk(content)
                if chunk.error:
                    raise OSError(f"the stream held an error: {chunk.error}")
                if chunk.choices:
                    self.arrivals.append(now)
                if chunk.usage:
                    self.tokens = chunk.usage.completion_tokens


def time_online(args: argparse.Namespace) -> None:
    show_log()
    if not args.workloads:
        raise ValueError("With --url, name a workload after the model, such as mixed.")
    if not args.rate > 0 or (args.concurrency is not None and args.concurrency < 1):
        raise ValueError("--rate and --concurrency must be above 0.")
    endpoint = Endpoint(args.url, args.api_key or os.environ.get("OPENAI_API_KEY"))
    for name in args.workloads:
        logger.info("Timing %s.", name)
        _run(endpoint, workload(name, seed=1), args)
        runs = sorted((_run(endpoint, workload(name), args) for _ in range(args.repeats)), key=lambda r: r["seconds"])
        about = {"url": args.url, "model": args.model, "workload": name}
        print(json.dumps(about | runs[len(runs) // 2] | {"runs_s": [run["seconds"] for run in runs]}), flush=True)


def _run(endpoint: Endpoint, requests: list[Request], args: argparse.Namespace) -> dict[str, Any]:
    # A server's prefix cache cannot be emptied from here. A salt keeps earlier runs out of it, and so does a new first
    # token, on a server that knows no salts. Prompts that shared a prefix still do.
    salt, shift = os.urandom(16).hex(), random.randrange(1, TOKEN_IDS[1] - TOKEN_IDS[0])
    fields = {
        "model": args.model,
        "temperature": args.temperature,
        "top_p": args.top_p,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
        "cache_salt": salt,
    }
    streams = []
    for request in requests:
        first, *rest = request.prompt_token_ids
        prompt = [TOKEN_IDS[0] + (first + shift) % (TOKEN_IDS[1] - TOKEN_IDS[0] + 1), *rest]
        body = msgspec.json.encode(fields | {"prompt": prompt, "max_tokens": request.max_tokens})
        streams.append(Stream(request, body))

    began, cpu_before = time.perf_counter(), time.process_time()
    asyncio.run(_send_all(endpoint, streams, args.rate, args.concurrency or len(streams)))
    seconds = time.perf_counter() - began
    return summary(streams, seconds) | {"client_cpu_share": round((time.process_time() - cpu_before) / seconds, 2)}


async def _send_all(endpoint: Endpoint, streams: list[Stream], rate: float, concurrency: int) -> None:
    places, rng = asyncio.Semaphore(concurrency), random.Random(0)

    async def send(stream: Stream) -> None:
        async with places:
            stream.began = time.perf_counter()
            try:
                await endpoint.post("/v1/completions", stream.body, stream.read)
            except OSError as error:
                stream.error = str(error)
            stream.ended = time.perf_counter()

    tasks, due = [], time.perf_counter()
    for stream in streams:
        # Even with no time to wait, this lets earlier requests leave, so that the server can start on them.
        await asyncio.sleep(due - time.perf_counter())
        tasks.append(asyncio.create_task(send(stream)))
        due += rng.expovariate(rate)
    await asyncio.gather(*tasks)


def summary(streams: Sequence[Stream], seconds: float) -> dict[str, Any]:
    for stream in streams:
        if not stream.error and not (stream.arrivals and stream.tokens):
            stream.error = "the stream ended without tokens, or without the usage that counts them"
    good, errors = [stream for stream in streams if not stream.error], [s.error for s in streams if s.error]
    if not good:
        raise OSError(f"Every request failed. The first: {errors[0]}")
    if errors:
        logger.warning("%d of %d requests failed. The first: %s", len(errors), len(streams), errors[0])
    counts = [stream.tokens or 0 for stream in good]
    return {
        "requests": len(streams),
        "failed": len(errors),
        "seconds": round(seconds, 4),
        "output_tokens": sum(counts),
        "output_tok_s": round(sum(counts) / seconds, 1),
        "prompt_tok_s": round(sum(len(stream.request.prompt_token_ids) for stream in good) / seconds, 1),
        "tokens_per_chunk": round(sum(counts) / sum(len(stream.arrivals) for stream in good), 2),
        "ttft_ms": _percentiles([stream.arrivals[0] - stream.began for stream in good]),
        "itl_ms": _percentiles([b - a for stream in good for a, b in pairwise(stream.arrivals)]),
        "tpot_ms": _percentiles(
            [(s.arrivals[-1] - s.arrivals[0]) / (count - 1) for s, count in zip(good, counts, strict=True) if count > 1]
        ),
        "e2e_ms": _percentiles([stream.ended - stream.began for stream in good]),
    }


def _percentiles(seconds: list[float]) -> dict[str, float]:
    if not seconds:
        return {}
    return {f"p{rank}": round(1000 * float(np.percentile(seconds, rank)), 2) for rank in PERCENTILES}
