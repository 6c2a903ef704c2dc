"""Time a model on fixed workloads, and print one line of JSON for each."""

import argparse

from crosswind.entrypoints.bench.offline import time_offline
from crosswind.entrypoints.bench.workloads import CUSTOM_EXAMPLE, SHAPES, read_shape
from crosswind.entrypoints.flags import add_engine_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="A model's name or folder. One with no weights gets random ones."
    )
    parser.add_argument(
        "workloads",
        metavar="WORKLOAD",
        nargs="*",
        help=f"One of {', '.join(SHAPES)}, or a shape such as {CUSTOM_EXAMPLE}. With none, only the start is timed.",
    )
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="Timed runs, of which the median counts.")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="X", help="Default: 0, which is greedy.")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="X", help="Default: 1.")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    for name in args.workloads:
        read_shape(name)  # a mistake is refused before the model loads
    if args.repeats < 1:
        raise ValueError(f"--repeats must be at least 1, not {args.repeats}.")
    time_offline(args)
    return 0
