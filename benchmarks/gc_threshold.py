"""What Python's garbage collector costs `LLM.generate`, at its usual threshold and at the one that `LLM` sets.

python benchmarks/gc_threshold.py

The device is the backend of reciting.py, which runs no model, so all CPU time is the host's. The last column is what
the collector would still cost, at its usual threshold, if a call made no object but the outputs that it returns.
"""

import gc
import pickle
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch  # noqa: F401  # every real backend imports it, and a full collection walks its objects
from reciting import TEXT, RecitingExecutor, install_backend

from crosswind import LLM, SamplingParams
from crosswind.llm import offline

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for its tokenizer
WORKLOADS = ((1000, 128, 256), (4000, 32, 128), (20_000, 16, 1))  # prompts, and tokens in and out for each


def cost(run: Callable[[], Any]) -> str:
    times: list[float] = []
    gc.collect()
    gc.callbacks.append(lambda *_: times.append(time.thread_time()))  # called as a collection starts, and as it stops
    full, began = gc.get_stats()[2]["collections"], time.process_time()
    run()
    seconds, full = time.process_time() - began, gc.get_stats()[2]["collections"] - full
    gc.callbacks.pop()
    return f"{sum(times[1::2]) - sum(times[::2]):.2f} of {seconds:.2f} s, {full} full"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        install_backend(folder)
        with LLM(MODEL, device="reciting", load_format="dummy", max_num_seqs=1024, max_num_batched_tokens=16384) as llm:
            script = RecitingExecutor.script = np.array(llm.get_tokenizer().encode(TEXT, verbose=False))
            print("| Prompts | Tokens in, out | Usual threshold | Raised | Outputs alone |\n" + "|---" * 5 + "|")
            for count, tokens_in, tokens_out in WORKLOADS:
                prompts = [script[start : start + tokens_in].tolist() for start in range(count)]
                run = partial(llm.generate, prompts, SamplingParams(max_tokens=tokens_out, ignore_eos=True), False)
                outputs = pickle.dumps(run())
                with patch.object(offline, "GC_THRESHOLD", gc.get_threshold()[0]):
                    usual = cost(run)
                cells = (usual, cost(run), cost(partial(pickle.loads, outputs)))
                print(f"| {count:,} | {tokens_in}, {tokens_out} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
