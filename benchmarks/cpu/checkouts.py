"""Time this checkout against another, such as the last release, in interleaved rounds. Each has its own process.

    python benchmarks/cpu/checkouts.py ../release HuggingFaceTB/SmolLM2-135M-Instruct cpu-single cpu-mixed

Both engines load, and compile their kernels, before anything is timed.
"""

import argparse
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from pathlib import Path

from rounds import Rates, time_interleaved

WORKER = """
import json, sys
from crosswind import LLM
from rounds import time_crosswind
with LLM(**json.loads(sys.argv[1])) as llm:
    print("ready", flush=True)
    for line in sys.stdin:
        print(json.dumps(time_crosswind(llm, json.loads(line), temperature=0)), flush=True)
"""


def start_worker(checkout: Path, options: dict) -> subprocess.Popen:
    paths = [checkout / "core", checkout / "backends" / "cpu", Path(__file__).parent]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(path.resolve()) for path in paths)}
    command = [sys.executable, "-c", WORKER, json.dumps(options)]
    worker = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    if worker.stdout.readline() != "ready\n":
        raise SystemExit(f"The engine in {checkout} did not start.")
    return worker


def time_worker(worker: subprocess.Popen, requests: list) -> Rates:
    print(json.dumps(requests), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("model")
    parser.add_argument("workloads", nargs="+", help="as for `crosswind bench`")
    parser.add_argument("--options", type=json.loads, default={}, help="a JSON object of `LLM`'s arguments")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, nargs="+", default=[5], help="one number, or one for each workload")
    parser.add_argument("--wait", action="store_true", help="after loading, wait for a line on standard input")
    args = parser.parse_args()
    if not (args.other / "core" / "crosswind").is_dir():
        parser.error(f"{args.other} is not a checkout of Crosswind")

    options = {"model": args.model, "device": "cpu", "cpu_threads": args.threads} | args.options
    with ExitStack() as stack:
        engines = {
            label: partial(time_worker, stack.enter_context(start_worker(checkout, options)))
            for label, checkout in (("this", Path(__file__).parents[2]), ("other", args.other))
        }
        if args.wait:
            input("Loaded. Press Enter to start timing.\n")
        for name, rounds in zip(args.workloads, cycle(args.rounds)):
            time_interleaved(engines, name, rounds, base="other")


if __name__ == "__main__":
    main()
