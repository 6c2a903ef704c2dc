"""Soak a real server in seeded mixed traffic, send others the heaviest requests allowed, and judge how they held.

    python -m benchmarks.soak [--model MODEL] [--minutes 15] [--seed 0] [flags of crosswind serve]

Without a model it writes a small random one, and needs no network.
"""

import argparse
import asyncio
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import transformers

from benchmarks.soak.clients import soak
from benchmarks.soak.evidence import Evidence
from benchmarks.soak.heavy import run_heavy_requests
from benchmarks.soak.reference import Reference, write_random_model
from benchmarks.soak.scoring import run_scoring_traffic
from benchmarks.soak.server import Server, serve_command
from benchmarks.soak.verdict import judge, report

SCORING_SHARE = 0.1


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--model", help="A name or a folder.")
    parser.add_argument("--minutes", type=float, default=15, help="Of traffic, after a warm-up.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--sample", type=int, default=500, help="How many answers transformers judges.")
    parser.add_argument("--patience", type=float, default=180, help="Seconds after which a request has hung.")
    parser.add_argument("--only", choices=("mixed", "heavy", "scoring"), help="Run one of the three parts.")
    parser.add_argument("--heavy", default="", metavar="REGEX", help="Send only the heavy requests of such a name.")
    args, server_flags = parser.parse_known_args()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # or the server would be left running
    transformers.logging.disable_progress_bar()
    folder = Path(tempfile.mkdtemp(prefix="crosswind-soak-"))
    evidence = Evidence(args.sample, args.seed)
    mixed, heavy, scoring = (args.only in (None, part) for part in ("mixed", "heavy", "scoring"))
    if heavy:
        run_heavy_requests(folder, server_flags, args.heavy, args.patience, evidence)
    if mixed:
        _run_mixed_traffic(folder, server_flags, args, evidence)
    if scoring:
        seconds = args.minutes * 60 * (1 if args.only else SCORING_SHARE)
        run_scoring_traffic(folder, server_flags, seconds, args.clients, args.seed, args.patience, evidence)

    findings = judge(evidence, mixed, heavy, scoring)
    print(report(evidence, findings))
    if all(finding.passed for finding in findings):
        shutil.rmtree(folder)
        return 0
    evidence.write_faults(folder / "faults.jsonl")
    print(f"The servers' logs, the adapters and the requests that failed are in {folder}.")
    return 1


def _run_mixed_traffic(folder: Path, server_flags: list[str], args: argparse.Namespace, evidence: Evidence) -> None:
    model = args.model or write_random_model(folder / "model")
    reference = Reference(model)
    adapters = reference.write_adapters(folder / "adapters")
    with Server([*serve_command(model, adapters), *server_flags], folder / "server.log", args.patience) as server:
        asyncio.run(soak(server, reference.tokenizer, adapters, evidence, args.minutes * 60, args.clients, args.seed))
        server.stop(evidence)
    for request, choice in evidence.sample:
        reference.judge(request, choice, evidence)


if __name__ == "__main__":
    sys.exit(main())
