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
from crosswind.entrypoints.bench.workloads import TOKEN_IDS, SampleRequest, workload
from crosswind.log import configure_logging, logger

PERCENTILES = (50, 90, 99)


class _StreamUsage(msgspec.Struct):
    completion_tokens: int


class _StreamChunk(msgspec.Struct):
    choices: list[msgspec.Raw] | None = None
    usage: _StreamUsage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_StreamChunk).decode


class TimedStream:
    """One request, and the arrival times of its chunks."""

    def __init__(self, request: SampleRequest, body: bytes) -> None:
        self.request = request
        self.body = body
        self.began = self.ended = 0.0
        self.arrivals: list[float] = []
        self.tokens = 0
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
    configure_logging()
    if not args.workloads:
        raise ValueError("With --url, name a workload after the model, such as mixed.")
    if not args.rate > 0 or (args.concurrency is not None and args.concurrency < 1):
        raise ValueError("--rate and --concurrency must be above 0.")
    endpoint = Endpoint(args.url, args.api_key or os.environ.get("OPENAI_API_KEY"))
    for name in args.workloads:
        logger.info("Timing %s.", name)
        _run(endpoint, workload(name, seed=1), args)
        runs = sorted((_run(endpoint, workload(name), args) for _ in range(args.repeats)), key=lambda r: r["seconds"])
        labels = {"url": args.url, "model": args.model, "workload": name}
        print(json.dumps(labels | runs[len(runs) // 2] | {"runs_s": [run["seconds"] for run in runs]}), flush=True)


def _run(endpoint: Endpoint, requests: list[SampleRequest], args: argparse.Namespace) -> dict[str, Any]:
    # The client cannot empty the server's prefix cache. A new salt prevents hits on earlier runs, and so does a new
    # first token, for servers that ignore salts. Prompts that shared a prefix still share one.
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
        streams.append(TimedStream(request, body))

    began, cpu_before = time.perf_counter(), time.process_time()
    asyncio.run(_send_all(endpoint, streams, args.rate, args.concurrency or len(streams)))
    seconds = time.perf_counter() - began
    return summary(streams, seconds) | {"client_cpu_share": round((time.process_time() - cpu_before) / seconds, 2)}


async def _send_all(endpoint: Endpoint, streams: list[TimedStream], rate: float, concurrency: int) -> None:
    semaphore, rng = asyncio.Semaphore(concurrency), random.Random(0)

    async def send(stream: TimedStream) -> None:
        async with semaphore:
            stream.began = time.perf_counter()
            try:
                await endpoint.post("/v1/completions", stream.body, stream.read)
            except OSError as error:
                stream.error = str(error)
            stream.ended = time.perf_counter()

    tasks, send_time = [], time.perf_counter()
    for stream in streams:
        # Even a sleep of zero lets the earlier requests be sent, so that the server can start on them.
        await asyncio.sleep(send_time - time.perf_counter())
        tasks.append(asyncio.create_task(send(stream)))
        send_time += rng.expovariate(rate)
    await asyncio.gather(*tasks)


def summary(streams: Sequence[TimedStream], seconds: float) -> dict[str, Any]:
    for stream in streams:
        if not stream.error and not (stream.arrivals and stream.tokens):
            stream.error = "the stream ended without tokens, or without the usage that counts them"
    succeeded, errors = [stream for stream in streams if not stream.error], [s.error for s in streams if s.error]
    if not succeeded:
        raise OSError(f"Every request failed. The first: {errors[0]}")
    if errors:
        logger.warning("%d of %d requests failed. The first: %s", len(errors), len(streams), errors[0])
    tokens = sum(stream.tokens for stream in succeeded)
    return {
        "requests": len(streams),
        "failed": len(errors),
        "seconds": round(seconds, 4),
        "output_tokens": tokens,
        "output_tok_s": round(tokens / seconds, 1),
        "prompt_tok_s": round(sum(len(stream.request.prompt_token_ids) for stream in succeeded) / seconds, 1),
        "tokens_per_chunk": round(tokens / sum(len(stream.arrivals) for stream in succeeded), 2),
        "ttft_ms": _percentiles([stream.arrivals[0] - stream.began for stream in succeeded]),
        "itl_ms": _percentiles([b - a for stream in succeeded for a, b in pairwise(stream.arrivals)]),
        "tpot_ms": _percentiles([(s.arrivals[-1] - s.arrivals[0]) / (s.tokens - 1) for s in succeeded if s.tokens > 1]),
        "e2e_ms": _percentiles([stream.ended - stream.began for stream in succeeded]),
    }


def _percentiles(seconds: list[float]) -> dict[str, float]:
    if not seconds:
        return {}
    return {f"p{level}": round(1000 * float(np.percentile(seconds, level)), 2) for level in PERCENTILES}
