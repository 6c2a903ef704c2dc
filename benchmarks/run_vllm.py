"""Times vLLM's offline engine as `crosswind bench` times ours, and prints a line of JSON for each workload.

    VLLM_ENABLE_V1_MULTIPROCESSING=0 python benchmarks/run_vllm.py benchmarks/models/qwen3-0.6b mixed single

Run it where both are installed. `--engine crosswind` times Crosswind with the very same code.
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="A folder with a config.json.")
    parser.add_argument("workloads", nargs="*", help="As for `crosswind bench`. With none, only the start is timed.")
    parser.add_argument("--engine", default="vllm", help="Any package with vLLM's interface.")
    parser.add_argument("--repeats", type=int, default=3, help="Timed runs, of which the median counts.")
    parser.add_argument("--engine-args", type=json.loads, default={}, help="JSON, passed on to LLM.")
    args = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    started = time.perf_counter()
    engine = importlib.import_module(args.engine)
    llm = engine.LLM(str(args.model), **OPTIONS | args.engine_args)

    def run(requests: list[SampleRequest]) -> float:
        prompts = [{"prompt_token_ids": request.prompt_token_ids} for request in requests]
        params = [engine.SamplingParams(max_tokens=request.max_tokens, **GREEDY) for request in requests]
        assert llm.reset_prefix_cache()
        began = time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - began
        assert [len(output.outputs[0].token_ids) for output in outputs] == [request.max_tokens for request in requests]
        return seconds

    run([SampleRequest([100] * 8, 1)])
    common = {"engine": f"{args.engine}-{engine.__version__}", "model": args.model.name}
    print(json.dumps(common | {"startup_s": round(time.perf_counter() - started, 1)}), flush=True)
    for name in args.workloads:
        run(workload(name, seed=1))
        requests = workload(name)
        seconds = statistics.median(run(requests) for _ in range(args.repeats))
        rates = {
            "output_tok_s": round(sum(request.max_tokens for request in requests) / seconds, 1),
            "prompt_tok_s": round(sum(len(request.prompt_token_ids) for request in requests) / seconds, 1),
        }
        print(json.dumps(common | {"workload": name, "seconds": round(seconds, 4)} | rates), flush=True)


if __name__ == "__main__":
    main()
