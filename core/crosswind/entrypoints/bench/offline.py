"""Times `LLM.generate` with token ids in and out: no tokenizer, EOS ignored, and an empty prefix cache."""

import argparse
import dataclasses
import json
import os
import statistics
import time
from pathlib import Path
from typing import Any

from crosswind import __version__
from crosswind.entrypoints.bench.workloads import SampleRequest, workload
from crosswind.entrypoints.flags import engine_options
from crosswind.llm.offline import LLM
from crosswind.log import logger
from crosswind.sampling_params import SamplingParams
from crosswind.weights.finding import weight_entry

IMPORTED = time.perf_counter()


def time_offline(args: argparse.Namespace) -> None:
    params = SamplingParams(temperature=args.temperature, top_p=args.top_p, ignore_eos=True, detokenize=False)
    options: dict[str, Any] = {"skip_tokenizer_init": True} | engine_options(args)
    folder = Path(args.model).expanduser()
    if folder.is_dir() and weight_entry(folder, "auto") is None:
        options.setdefault("load_format", "dummy")

    with LLM(**options) as llm:
        _time(llm, [SampleRequest([100] * 8, 1)], params)
        common = {
            "engine": f"crosswind-{__version__}",
            "model": folder.resolve().name if folder.is_dir() else args.model,
            "device": llm.info.device,
            "dtype": llm.info.dtype,
            "random_weights": options.get("load_format") == "dummy",
            "startup_s": round(_process_age(), 2),
        }
        if not args.workloads:
            print(json.dumps(common))
        for name in args.workloads:
            logger.info("Timing %s.", name)
            print(json.dumps(common | _measure(llm, name, params, args.repeats)), flush=True)


def _measure(llm: LLM, name: str, params: SamplingParams, repeats: int) -> dict[str, Any]:
    warm_up, requests = workload(name, seed=1), workload(name)
    longest = max(len(request.prompt_token_ids) + request.max_tokens for request in (*warm_up, *requests))
    if longest > llm.info.max_model_len:
        raise ValueError(f"{name} needs a context of {longest} tokens, but max_model_len is {llm.info.max_model_len}.")
    first = _time(llm, warm_up, params)
    preemptions = llm.stats().preemptions
    runs = [_time(llm, requests, params) for _ in range(repeats)]
    seconds = statistics.median(runs)
    return {
        "workload": name,
        "seconds": round(seconds, 4),
        "output_tok_s": round(sum(request.max_tokens for request in requests) / seconds, 1),
        "prompt_tok_s": round(sum(len(request.prompt_token_ids) for request in requests) / seconds, 1),
        "runs_s": [round(run, 4) for run in runs],
        "preemptions": (llm.stats().preemptions - preemptions) // repeats,
        "first_run_s": round(first, 4),
        "first_run_output_tok_s": round(sum(request.max_tokens for request in warm_up) / first, 1),
    }


def _time(llm: LLM, requests: list[SampleRequest], params: SamplingParams) -> float:
    prompts = [request.prompt_token_ids for request in requests]
    all_params = [dataclasses.replace(params, max_tokens=request.max_tokens) for request in requests]
    llm.reset_prefix_cache()
    start = time.perf_counter()
    outputs = llm.generate(prompts, all_params, use_tqdm=False)
    seconds = time.perf_counter() - start
    assert [len(output.outputs[0].token_ids) for output in outputs] == [request.max_tokens for request in requests]
    return seconds


def _process_age() -> float:
    """Seconds since the process start. Without /proc, seconds since this module was imported."""
    try:
        start_ticks = Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19]
        return time.clock_gettime(time.CLOCK_BOOTTIME) - int(start_ticks) / os.sysconf("SC_CLK_TCK")
    except (OSError, AttributeError):
        return time.perf_counter() - IMPORTED
