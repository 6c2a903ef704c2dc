"""Latency under Poisson arrivals, in ms at the median and the 99th percentile.

    python benchmarks/latency.py benchmarks/models/llama3-8b --rate 10

Requests arrive for 20 s. A tenth of the prompts have 6,000 to 7,500 tokens, and the others 200 to 2,000.
"""

import argparse
import asyncio
import importlib
import itertools
import json
import random
import time
from typing import Any

OPTIONS = {"load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True, "max_model_len": 8192}
OPTIONS |= {"max_num_seqs": 256, "kv_cache_memory_bytes": 16 * 10**9}
GREEDY = {"temperature": 0, "ignore_eos": True, "detokenize": False}
SECONDS = 20


def percentiles(seconds: list[float]) -> list[float]:
    return [round(1000 * sorted(seconds)[int(share * (len(seconds) - 1))], 1) for share in (0.5, 0.99)]


async def measure(args: argparse.Namespace) -> dict[str, Any]:
    engine = importlib.import_module(args.engine)
    llm = engine.AsyncLLMEngine.from_engine_args(engine.AsyncEngineArgs(model=args.model, **OPTIONS | args.engine_args))
    delta = importlib.import_module(f"{args.engine}.sampling_params").RequestOutputKind.DELTA

    async def request(name: str, delay: float, prompt: list[int], count: int) -> tuple[list[float], int]:
        await asyncio.sleep(delay)
        params, times = engine.SamplingParams(max_tokens=count, output_kind=delta, **GREEDY), [time.perf_counter()]
        async for _ in llm.generate({"prompt_token_ids": prompt}, params, name):
            times.append(time.perf_counter())
        return times, count

    async def traffic(seed: int, rate: int, count: int) -> list[tuple[list[float], int]]:
        rng, arrival, requests = random.Random(seed), 0.0, []
        for index in range(count):
            arrival += rng.expovariate(rate)
            length = rng.randint(6000, 7500) if rng.random() < 0.1 else rng.randint(200, 2000)
            prompt = [rng.randint(100, 10_000) for _ in range(length)]
            requests.append(request(f"{seed}-{index}", arrival, prompt, rng.randint(100, 400)))
        return await asyncio.gather(*requests)

    await traffic(seed=0, rate=20, count=20)
    results = await traffic(args.rate, args.rate, SECONDS * args.rate)
    llm.shutdown()
    return {
        "first_token_ms": percentiles([times[1] - times[0] for times, _ in results]),
        "per_token_ms": percentiles([(times[-1] - times[1]) / (count - 1) for times, count in results]),
        "gap_ms": percentiles([b - a for times, _ in results for a, b in itertools.pairwise(times[1:])]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="A folder with a config.json.")
    parser.add_argument("--rate", type=int, default=10, help="Requests a second.")
    parser.add_argument("--engine", default="crosswind", help="Any package with vLLM's interface.")
    parser.add_argument("--engine-args", type=json.loads, default={}, help="JSON, passed on to the engine.")
    print(json.dumps(asyncio.run(measure(parser.parse_args()))))


if __name__ == "__main__":
    main()
