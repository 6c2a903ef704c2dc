"""Time a model with other options, interleaved with its defaults. Each variant is a JSON object of `LLM`'s arguments.

python benchmarks/cpu/variants.py HuggingFaceTB/SmolLM2-135M-Instruct cpu-single '{"kv_cache_dtype": "fp8"}'
"""

import argparse
import json
from contextlib import ExitStack
from functools import partial

from rounds import time_crosswind, time_interleaved

from crosswind import LLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("workload", help="as for `crosswind bench`")
    parser.add_argument("variants", nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    shared, engines = {"model": args.model, "device": "cpu", "cpu_threads": args.threads}, {}
    with ExitStack() as stack:
        for variant in ("{}", *args.variants):
            llm = stack.enter_context(LLM(**shared | json.loads(variant)))
            engines[variant] = partial(time_crosswind, llm, temperature=0)
        time_interleaved(engines, args.workload, args.rounds, base="{}")


if __name__ == "__main__":
    main()
