"""Run the conformance suite on a backend. It needs no download, and exits with 1 if any case fails.

--dtype and --block-size narrow the run, and a backend's own flags apply. The suite sets most engine options itself.
"""

import argparse
import logging

from crosswind.conformance import PARTS, Report, Result
from crosswind.conformance.features import FEATURE_CHECKS
from crosswind.conformance.models import MODELS
from crosswind.conformance.suite import USER_OPTIONS, run_checks
from crosswind.entrypoints.flags import add_engine_flags, engine_options
from crosswind.log import logger

TRIAL_WIDTH, CELL_WIDTH = 44, 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="Check only these parts.")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="Use only these models.")
    parser.add_argument(
        "--features", nargs="+", choices=FEATURE_CHECKS, default=list(FEATURE_CHECKS), help="Try only these features."
    )
    add_engine_flags(parser, listed=USER_OPTIONS)


def run(args: argparse.Namespace) -> int:
    logger.setLevel(logging.WARNING)  # dozens of engines start
    report, headed = Report([]), None
    for results in run_checks(args.parts, args.models, args.features, engine_options(args)):
        parts = list(dict.fromkeys(result.part for result in results))
        if not report.results:
            print(f"Cases passed on {results[0].device}:")
        if parts != headed:
            print(f"\n{_row('', parts, parts)}")
            headed = parts
        cells = [_cell([result for result in results if result.part == part]) for part in parts]
        print(_row(results[0].trial, cells, parts), flush=True)
        report.results.extend(results)
    print(f"\n{report}")
    return 1 if report.failures else 0


def _cell(results: list[Result]) -> str:
    outcomes = [result.outcome for result in results if result.outcome != "skipped"]
    if not outcomes:
        return "skipped"
    return f"{outcomes.count('passed')}/{len(outcomes)}" + (" FAIL" if "failed" in outcomes else "")


def _row(trial: str, cells: list[str], parts: list[str]) -> str:
    padded = [cell.ljust(max(len(part), CELL_WIDTH)) for cell, part in zip(cells, parts, strict=True)]
    return "  ".join([trial.ljust(TRIAL_WIDTH), *padded]).rstrip()
