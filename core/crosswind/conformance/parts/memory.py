"""An executor can size its cache, and `close` frees everything."""

import gc
import threading
import weakref
from typing import Any, cast

import numpy as np

from crosswind.backend import Admission, Executor, Setup, Step
from crosswind.conformance.draws import Draw
from crosswind.conformance.harness import Harness, arrays_in, expect
from crosswind.conformance.reference import Context, Reference
from crosswind.conformance.requests import GREEDY
from crosswind.engine.messages import NewRequest
from crosswind.runtime import TorchExecutor
from crosswind.sampling_params import SamplingParams


def check_memory(harness: Harness) -> None:
    with harness.case("close before load, and twice"):
        executor = harness.prepare().executor
        executor.close()
        executor.close()
    with harness.case("cache_budget, and steps after it"):
        _budget(harness)
    with harness.case("close frees everything"):
        # The first round may set up what lasts as long as the process, such as a library's workspace.
        first, second = _left_after_a_round(harness), _left_after_a_round(harness)
        for what, count in second.items():
            expect(count <= first[what], f"one engine leaves {first[what]} {what}, and a second {count}.")


def _budget(harness: Harness) -> None:
    """The other parts set the cache's size. By default it is measured, and that must leave nothing behind."""
    launch = harness.prepare()
    executor = launch.executor
    try:
        executor.load()
        budget, block = executor.cache_budget(), executor.cache.bytes_per_block
        expect(isinstance(budget, int) and budget >= block, f"it is {budget!r}, and one block takes {block} bytes.")
        expect(executor.runner.weight_bytes > 0, f"weight_bytes is {executor.runner.weight_bytes}.")
        _first_steps(harness, executor, launch.setup)
    finally:
        executor.close()


def _first_steps(harness: Harness, executor: Executor[Any], setup: Setup) -> None:
    """A prompt and one decode, in the last block of a new cache."""
    num_blocks = cast(int, setup.config.num_gpu_blocks_override)
    executor.allocate(num_blocks, 0)
    prompt = harness.tokens(3, setup).tolist()
    admitted = [Admission(0, prompt, len(prompt), SamplingParams(**GREEDY), seed=0)]
    blocks = [num_blocks - 1 - index for index in range(len(prompt) // setup.block_size + 1)]
    prefill = Step([0], [0], [len(prompt)], [1], admitted, new_blocks=[(0, 0, blocks)])
    results = [executor.submit(step).result() for step in (prefill, Step([0], [len(prompt)], [1], [1]))]
    tokens = prompt + [result.token_ids[0] for result in results]
    logits = Reference(setup).forward(Context(), np.array(tokens[:-1]), len(results))
    for position, (row, result) in enumerate(zip(logits, results, strict=True), len(prompt)):
        draw = Draw(row, GREEDY, 0, tokens, len(prompt), position)
        draw.check_report(tokens[position], result.logprobs[0], None, harness.tolerance(row))


def _left_after_a_round(harness: Harness) -> dict[str, int]:
    """The engine is closed with work in flight, and the executor itself is still held."""
    with harness.start(async_scheduling=True) as (engine, executor, _, _):
        engine.add(NewRequest(0, [1, 2, 3], SamplingParams(), seed=0, max_tokens=8))
        engine.step()
        parts: list[tuple[str, weakref.ref[object]]]
        parts = [("runner", weakref.ref(executor.runner)), ("cache engine", weakref.ref(executor.cache))]
        parts += [("KV cache", weakref.ref(array)) for array in arrays_in(executor.cache.kv_cache)]
    gc.collect()
    alive = sorted({name for name, reference in parts if reference() is not None})
    expect(not alive, f"after close, something still holds the {' and the '.join(alive)}.")
    left = {"threads": threading.active_count()}
    if isinstance(executor, TorchExecutor):
        for name in ("memory_allocated", "current_allocated_memory"):  # the second is that of `torch.mps`
            if not executor.device.is_host and hasattr(executor.device.module, name):
                left["bytes on the device"] = getattr(executor.device.module, name)()
    return left
