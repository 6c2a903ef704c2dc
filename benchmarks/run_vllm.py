"""Times vLLM's offline engine as `crosswind bench` times ours, and prints a line of JSON for each workload.

    VLLM_ENABLE_V1_MULTIPROCESSING=0 python benchmarks/run_vllm.py benchmarks/models/qwen3-0.6b mixed single

Run it where both are installed. `--engine crosswind` times Crosswind with the very same code. A workload
may end in `+logprobs` or `+qwen`, for those sampling parameters.
"""

import argparse
import importlib
import json
import os
import statistics
import time
from pathlib import Path

from crosswind.entrypoints.bench.workloads import SampleRequest, workload

ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # greedy decoding does not use it, so it need not be installed
}
OPTIONS = {"load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True, "max_model_len": 8192}
GREEDY = {"temperature": 0, "ignore_eos": True, "detokenize": False}
VARIANTS = {
    "": {},
    "logprobs": {"logprobs": 1},
    "qwen": {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05},
}
QUICK_SECONDS = 2.5


def use_small_tiles() -> None:
    from crosswind_cuda import gpu

    ampere = gpu.current()._replace(hopper=False, has_pdl=False)
    gpu.current = lambda: ampere  # type: ignore[assignment]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="A folder with a config.json.")
    parser.add_argument("workloads", nargs="*", help="As for `crosswind bench`. With none, only the start is timed.")
    parser.add_argument("--engine", default="vllm", help="Any package with vLLM's interface.")
    parser.add_argument("--repeats", type=int, default=3, help="Timed runs, of which the median counts.")
    parser.add_argument("--engine-args", type=json.loads, default={}, help="JSON, passed on to LLM.")
    parser.add_argument(
        "--quick", action="store_true", help=f"Warm up briefly, and stop repeating after {QUICK_SECONDS} s."
    )
    parser.add_argument("--small-tiles", action="store_true", help="Launch Crosswind's kernels as on an A100.")
    args = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    if args.small_tiles:
        use_small_tiles()
    started = time.perf_counter()
    engine = importlib.import_module(args.engine)
    llm = engine.LLM(str(args.model), **OPTIONS | args.engine_args)

    def run(requests: list[SampleRequest], variant: str = "") -> float:
        prompts = [{"prompt_token_ids": request.prompt_token_ids} for request in requests]
        params = [
            engine.SamplingParams(max_tokens=request.max_tokens, **GREEDY | VARIANTS[variant]) for request in requests
        ]
        assert llm.reset_prefix_cache()
        began = time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - began
        assert [len(output.outputs[0].token_ids) for output in outputs] == [request.max_tokens for request in requests]
        return seconds

    run([SampleRequest([100] * 8, 1)])
    common = {"engine": f"{args.engine}-{engine.__version__}", "model": args.model.name}
    print(json.dumps(common | {"startup_s": round(time.perf_counter() - started, 1)}), flush=True)
    for cell in args.workloads:
        name, _, variant = cell.partition("+")
        warm_up, requests = workload(name, seed=1), workload(name)
        if args.quick:
            warm_up = [SampleRequest(prompt[:1024], 8 + index % 40) for index, (prompt, _) in enumerate(warm_up[:64])]
        run(warm_up, variant)
        runs: list[float] = []
        while len(runs) < args.repeats and not (args.quick and sum(runs) > QUICK_SECONDS):
            runs.append(run(requests, variant))
        seconds = statistics.median(runs)
        rates = {
            "output_tok_s": round(sum(request.max_tokens for request in requests) / seconds, 1),
            "prompt_tok_s": round(sum(len(request.prompt_token_ids) for request in requests) / seconds, 1),
        }
        print(json.dumps(common | {"workload": cell, "seconds": round(seconds, 4)} | rates), flush=True)


if __name__ == "__main__":
    main()
