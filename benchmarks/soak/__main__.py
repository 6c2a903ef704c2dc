"""Soak a real server in seeded mixed traffic, send others the heaviest requests allowed, and judge how they held.

    python -m benchmarks.soak [--model MODEL] [--minutes 15] [--seed 0] [flags of crosswind serve]

Without a model it needs no network. It writes a small random hybrid model, which takes images and has a draft head.
Any other model gets only text, and n-gram drafts.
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
from benchmarks.soak.models import write_dense_model, write_hybrid_model
from benchmarks.soak.reference import Reference
from benchmarks.soak.scoring import run_scoring_traffic
from benchmarks.soak.server import Server, serve_command
from benchmarks.soak.traffic import Traffic
from benchmarks.soak.verdict import judge, report

SCORING_SHARE = 0.1


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--model", help="A name or a folder.")
    parser.add_argument("--dense", action="store_true", help="Write a random Llama instead.")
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
    evidence.has_images = hybrid = not (args.model or args.dense)
    model = args.model or (write_hybrid_model if hybrid else write_dense_model)(folder / "model")
    reference = Reference(model, takes_images=hybrid)
    adapters = reference.write_adapters(folder / "adapters")
    traffic = Traffic(reference.tokenizer, reference.image_processor, list(adapters), args.seed)
    command = [*serve_command(model, adapters, "[mtp]" if hybrid else "[ngram]"), *server_flags]
    with Server(command, folder / "server.log", args.patience) as server:
        asyncio.run(soak(server, traffic, adapters, evidence, args.minutes * 60, args.clients, args.seed))
        server.stop(evidence)
    for request, choice in evidence.sample:
        reference.judge(request, choice, evidence)


if __name__ == "__main__":
    sys.exit(main())
