"""Time Crosswind and llama.cpp, interleaved, beside the machine's ceilings. docs/benchmarks.md has the method.

    python benchmarks/cpu/compare.py HuggingFaceTB/SmolLM2-135M-Instruct cpu-single --server llama/bin/llama-server

Prints a line of JSON for each rate: tokens a second in every round, and the medians of the rounds' ratios.
"""

import argparse
import json
import time
from pathlib import Path

import llama_server
from ceilings import Ceilings
from huggingface_hub import hf_hub_download
from rounds import Rates, time_crosswind, time_interleaved

from crosswind import LLM
from crosswind.entrypoints.bench.workloads import SampleRequest, workload


def time_llama_cpp(port: int, requests: list[SampleRequest]) -> Rates:
    """One request is timed by the server's own clock, which leaves out HTTP."""
    began = time.perf_counter()
    timings = llama_server.generate(port, requests)
    if len(requests) > 1:
        return {"output": sum(count for _, count in requests) / (time.perf_counter() - began)}
    decode = (requests[0].max_tokens - 1) / timings[0]["predicted_ms"] * 1000
    return {"prefill": timings[0]["prompt_per_second"], "decode": decode}


def ceiling_rates(ceilings: Ceilings, requests: list[SampleRequest]) -> Rates:
    bandwidth, floats, integers = ceilings.measure()
    rates = {"GB/s": bandwidth / 1e9, "GFLOP/s": floats / 1e9, "GOP/s": integers / 1e9}
    if len(requests) > 1:
        return rates | {"output": sum(count for _, count in requests) / ceilings.seconds(requests, floats, integers)}
    prompt, count = requests[0]
    return rates | {
        "prefill": len(prompt) / ceilings.seconds([SampleRequest(prompt, 1)], floats, integers),
        "decode": bandwidth / ceilings.bytes_per_token(len(prompt) + count / 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("workload", help="as for `crosswind bench`")
    parser.add_argument("--server", type=Path, required=True, help="the llama-server program")
    parser.add_argument("--server-args", default="", help="such as --server-args='-fa off'")
    parser.add_argument("--gguf-dir", type=Path, default=Path.home() / ".cache" / "gguf")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--sampled", action="store_true", help="also time Crosswind at temperature 0.8, top_p 0.95")
    parser.add_argument("--four-bits", action="store_true", help="time random AWQ weights against q4_0, not f16")
    args = parser.parse_args()

    precision = "q4_0" if args.four_bits else "f16"
    options = {"load_format": "dummy", "quantization": "awq"} if args.four_bits else {}
    gguf_file = args.gguf_dir / f"{args.model.replace('/', '--')}-{precision}.gguf"
    if not gguf_file.exists():
        llama_server.convert(args.model, precision, gguf_file)
    requests = workload(args.workload)
    context = len(requests) * (max(len(prompt) + count for prompt, count in requests) + 8)
    command = f"-t {args.threads} -np {len(requests)} -c {context} --cache-ram 0 --offline {args.server_args}".split()
    command += ["--verbosity", "4"]  # then its log names the instructions that it was built for
    ceilings = Ceilings(json.loads(Path(hf_hub_download(args.model, "config.json")).read_text()), args.threads)

    with (
        llama_server.serve([str(args.server), "-m", str(gguf_file), *command], gguf_file.with_suffix(".log")) as port,
        LLM(args.model, device="cpu", cpu_threads=args.threads, **options) as llm,
    ):
        engines = {
            "crosswind": lambda requests: time_crosswind(llm, requests, temperature=0),
            "ceiling": lambda requests: ceiling_rates(ceilings, requests),
            "llama.cpp": lambda requests: time_llama_cpp(port, requests),
        }
        if args.four_bits:
            del engines["ceiling"]  # it counts weights of 16 bits
        if args.sampled:
            engines = {"sampled": lambda requests: time_crosswind(llm, requests, temperature=0.8, top_p=0.95)} | engines
        time_interleaved(engines, args.workload, args.rounds, base="crosswind")


if __name__ == "__main__":
    main()
