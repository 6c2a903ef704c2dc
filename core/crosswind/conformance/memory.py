"""An executor's life: it can size its cache, and `close` gives everything back."""

import gc
import threading
import weakref

from crosswind.conformance.trial import Trial, arrays_in, expect
from crosswind.engine.messages import NewRequest
from crosswind.runtime import TorchExecutor
from crosswind.sampling_params import SamplingParams


def check_memory(trial: Trial) -> None:
    with trial.case("close before load, and twice"):
        executor = trial.prepare().executor
        executor.close()
        executor.close()
    with trial.case("cache_budget"):
        _budget(trial)
    with trial.case("close gives everything back"):
        # The first round may set up what lasts as long as the process, such as a library's workspace.
        first, second = _left_after_a_round(trial), _left_after_a_round(trial)
        for what, count in second.items():
            expect(count <= first[what], f"one engine leaves {first[what]} {what}, and a second {count}.")


def _budget(trial: Trial) -> None:
    executor = trial.prepare().executor
    try:
        executor.load()
        budget, block = executor.cache_budget(), executor.cache.bytes_per_block
        expect(isinstance(budget, int) and budget >= block, f"it is {budget!r}, and one block takes {block} bytes.")
        expect(executor.runner.weight_bytes > 0, f"weight_bytes is {executor.runner.weight_bytes}.")
    finally:
        executor.close()


def _left_after_a_round(trial: Trial) -> dict[str, int]:
    """The engine is closed with work in flight, and the executor itself is still held."""
    with trial.start(async_scheduling=True) as (engine, executor, _, _):
        engine.add(NewRequest(0, [1, 2, 3], SamplingParams(), seed=0, max_tokens=8))
        engine.step()
        parts: list[tuple[str, weakref.ref[object]]]
        parts = [("runner", weakref.ref(executor.runner)), ("cache engine", weakref.ref(executor.cache))]
        parts += [("KV cache", weakref.ref(array)) for array in arrays_in(executor.cache.kv_cache)]
    gc.collect()
    alive = sorted({name for name, reference in parts if reference() is not None})
    expect(not alive, f"after close, something still holds the {' and the '.join(alive)}.")
    left = {"threads": threading.active_count()}
    if isinstance(executor, TorchExecutor) and not executor.device.is_host:
        left["bytes on the device"] = executor.device.module.memory_allocated()
    return left
