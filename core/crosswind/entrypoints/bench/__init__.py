"""Time a model on fixed workloads, and print one line of JSON for each."""

import argparse
import math

from crosswind.entrypoints.bench.offline import time_offline
from crosswind.entrypoints.bench.online import time_online
from crosswind.entrypoints.bench.workloads import CUSTOM_EXAMPLE, SHAPES, read_shape
from crosswind.entrypoints.flags import add_engine_flags, engine_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="A model's name or folder. One with no weights gets random ones.")
    choices = f"One of {', '.join(SHAPES)}, or a shape such as {CUSTOM_EXAMPLE}."
    add("workloads", metavar="WORKLOAD", nargs="*", help=f"{choices} With none, only start-up is timed.")
    add("--repeats", type=int, default=3, metavar="N", help="Timed runs. The median is reported.")
    add("--temperature", type=float, default=0.0, metavar="X", help="Default: 0, which is greedy.")
    add("--top-p", type=float, default=1.0, metavar="X", help="Default: 1.")
    group = parser.add_argument_group("timing a server")
    group.add_argument("--url", help="Time the OpenAI server at this URL instead of loading MODEL.")
    group.add_argument("--api-key", metavar="KEY", help="Default: $OPENAI_API_KEY.")
    group.add_argument("--rate", type=float, default=math.inf, metavar="X", help="Requests a second, at random times.")
    group.add_argument("--concurrency", type=int, metavar="N", help="The most requests in flight. Default: all.")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    for name in args.workloads:
        read_shape(name)  # a mistake is refused before the model loads
    if args.repeats < 1:
        raise ValueError(f"--repeats must be at least 1, not {args.repeats}.")
    if args.url and (options := sorted(engine_options(args).keys() - {"model"})):
        raise ValueError(f"{options[0]} has no effect with --url. Give it to the server.")
    if not args.url and (args.concurrency is not None or args.rate != math.inf):
        raise ValueError("--rate and --concurrency need --url.")
    (time_online if args.url else time_offline)(args)
    return 0
