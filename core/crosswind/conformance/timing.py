"""A short timing, for the report. The model is tiny, so it shows what a step costs to launch, and not to compute."""

import time
from typing import Any

from crosswind.conformance.harness import Harness
from crosswind.conformance.requests import run_to_end
from crosswind.engine.engine import Engine
from crosswind.engine.messages import NewRequest
from crosswind.runtime import TorchExecutor
from crosswind.sampling_params import SamplingParams

WORKLOADS = {
    "a prompt of 1024 tokens": (1, 1024, 1, 0),
    "1 greedy request": (1, 4, 12, 0),
    "16 greedy requests": (16, 4, 12, 0),
    "16 sampled requests": (16, 4, 12, 1),
}
"""The number of requests, the lengths of each prompt and output, and the temperature."""


def time_steps(harness: Harness) -> dict[str, Any]:
    """Each workload runs twice, since the first run may compile kernels. Only the second is timed."""
    started = time.perf_counter()
    with harness.launch(enable_prefix_caching=False) as (engine, launch):
        start_up, steps = time.perf_counter() - started, {}
        for name, (count, length, max_tokens, temperature) in WORKLOADS.items():
            prompts = [harness.tokens(length, launch.setup).tolist() for _ in range(count)]
            params = SamplingParams(temperature=temperature, ignore_eos=True)
            _run(engine, prompts, params, max_tokens)
            steps[name] = round(_run(engine, prompts, params, max_tokens) / max_tokens * 1000, 3)
        return {
            "model": str(harness),
            "device": _device_name(launch.executor),
            "seconds_to_start": round(start_up, 2),
            "milliseconds_per_step": steps,
        }


def _run(engine: Engine, prompts: list[list[int]], params: SamplingParams, max_tokens: int) -> float:
    started = time.perf_counter()
    run_to_end(engine, (NewRequest(index, prompt, params, index, max_tokens) for index, prompt in enumerate(prompts)))
    return time.perf_counter() - started


def _device_name(executor: object) -> str | None:
    if not isinstance(executor, TorchExecutor):
        return None
    device = executor.device
    return device.module.get_device_name() if hasattr(device.module, "get_device_name") else str(device.torch)
