"""Times several engines on one workload in interleaved rounds, so that drift in the machine's speed affects all."""

from __future__ import annotations

import json
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import median
from typing import TYPE_CHECKING

from crosswind import LLM, SamplingParams
from crosswind.entrypoints.bench.workloads import workload

if TYPE_CHECKING:  # checkouts.py also runs this file on releases that lack the name
    from crosswind.entrypoints.bench.workloads import SampleRequest

Rates = dict[str, float]
WARM_UP = workload("requests=1,prompt=32,output=24", seed=1)


def time_crosswind(llm: LLM, requests: list[SampleRequest], **sampling: float) -> Rates:
    params = [SamplingParams(max_tokens=count, ignore_eos=True, **sampling) for _, count in requests]
    llm.reset_prefix_cache()
    began = time.perf_counter()
    outputs = llm.generate([prompt for prompt, _ in requests], params, use_tqdm=False)
    seconds = time.perf_counter() - began
    if len(requests) > 1:
        return {"output": sum(len(output.outputs[0].token_ids) for output in outputs) / seconds}
    (prompt, count), metrics = requests[0], outputs[0].metrics
    decoding = metrics.finished_time - metrics.first_token_time
    return {"prefill": len(prompt) / (seconds - decoding), "decode": (count - 1) / decoding}


def time_interleaved(
    engines: dict[str, Callable[[list[SampleRequest]], Rates]], name: str, rounds: int, base: str
) -> None:
    """Prints a line of JSON for each rate: every round's value, and the medians of the rounds' ratios to `base`."""
    rates: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        for label, engine in engines.items():
            engine(WARM_UP)  # meanwhile the last engine's threads stop spinning
            for measure, rate in engine(workload(name)).items():
                rates[measure][label].append(round(rate, 1))

    for measure, series in rates.items():
        ratios = {
            f"{label} / {base}": round(median(a / b for a, b in zip(own, series[base], strict=True)), 3)
            for label, own in series.items()
            if label != base and base in series
        }
        print(json.dumps({"workload": name, "measure": measure} | series | ratios), flush=True)
