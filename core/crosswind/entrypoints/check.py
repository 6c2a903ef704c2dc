"""Run the conformance suite on a backend. It needs no download, and exits with 1 if any case fails.

--dtype and --block-size narrow the run, and a backend's own flags apply. The suite sets most engine options itself.
"""

import argparse
import logging
from pathlib import Path
from typing import Any

from crosswind.conformance import PARTS, Report, Result
from crosswind.conformance.features import FEATURE_CHECKS
from crosswind.conformance.models import MODELS
from crosswind.conformance.report_file import ReportFile
from crosswind.conformance.suite import USER_OPTIONS, describe_backend, run_checks, time_backend
from crosswind.entrypoints.flags import VLLM_OPTIONS, add_engine_flags, engine_options
from crosswind.log import logger

TRIAL_WIDTH, CELL_WIDTH = 44, 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="Check only these parts.")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="Use only these models.")
    parser.add_argument(
        "--features", nargs="+", choices=FEATURE_CHECKS, default=list(FEATURE_CHECKS), help="Try only these features."
    )
    parser.add_argument(
        "--report", type=Path, metavar="FILE", help="Write the versions, the device, each result and a timing, as JSON."
    )
    add_engine_flags(parser, listed=USER_OPTIONS)


def run(args: argparse.Namespace) -> int:
    logger.setLevel(logging.WARNING)  # dozens of engines start
    options = engine_options(args)
    file = ReportFile(args.report, {name: value for name, value in options.items() if name not in VLLM_OPTIONS})
    with file.recording():
        if args.report:
            file.update(backend=describe_backend(options))
        report = _check(args, options, file)
        print(f"\n{report}", flush=True)
        if args.report:
            file.update(timing=time_backend(options))
    return 1 if report.failures else 0


def _check(args: argparse.Namespace, options: dict[str, Any], file: ReportFile) -> Report:
    report, headed = Report([]), None
    for results in run_checks(args.parts, args.models, args.features, options):
        parts = list(dict.fromkeys(result.part for result in results))
        if not report.results:
            print(f"Cases passed on {results[0].device}:")
        if parts != headed:
            print(f"\n{_row('', parts, parts)}")
            headed = parts
        cells = [_cell([result for result in results if result.part == part]) for part in parts]
        print(_row(results[0].trial, cells, parts), flush=True)
        report.results.extend(results)
        file.update(results=[result._asdict() for result in report.results])
    return report


def _cell(results: list[Result]) -> str:
    outcomes = [result.outcome for result in results if result.outcome != "skipped"]
    if not outcomes:
        return "skipped"
    return f"{outcomes.count('passed')}/{len(outcomes)}" + (" FAIL" if "failed" in outcomes else "")


def _row(trial: str, cells: list[str], parts: list[str]) -> str:
    padded = [cell.ljust(max(len(part), CELL_WIDTH)) for cell, part in zip(cells, parts, strict=True)]
    return "  ".join([trial.ljust(TRIAL_WIDTH), *padded]).rstrip()
