"""What serving costs: one workload offline, and then through `crosswind serve` with every client streaming at once.

    python benchmarks/serving.py benchmarks/models/qwen2.5-1.5b [--workload mixed] [engine flags]

The folder needs only a config.json. The weights are random, so any token may come out, and the tokenizer that is
written for the run gives text for every one of them.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from synthetic_tokenizer import write_tokenizer

CROSSWIND = [sys.executable, "-m", "crosswind"]
START_SECONDS = 400


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="A folder with a config.json.")
    parser.add_argument("--workload", default="mixed")
    parser.add_argument("--repeats", default="3")
    args, engine_flags = parser.parse_known_args()
    engine_flags += ["--load-format", "dummy"]

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, args.model.resolve().name)
        folder.mkdir()
        shutil.copyfile(args.model / "config.json", folder / "config.json")
        write_tokenizer(folder, json.loads((folder / "config.json").read_text())["vocab_size"])
        timing = [str(folder), args.workload, "--repeats", args.repeats]
        offline = bench(*timing, *engine_flags)
        with server(folder, engine_flags) as url:
            online = bench(*timing, "--url", url)
    if online["failed"]:
        sys.exit(f"{online['failed']} requests failed.")
    rates = {"offline_tok_s": offline["output_tok_s"], "online_tok_s": online["output_tok_s"]}
    ratio = round(online["output_tok_s"] / offline["output_tok_s"], 3)
    del online["url"], online["model"]
    print(json.dumps(rates | {"ratio": ratio, "offline": offline, "online": online}))


def bench(*arguments: str) -> dict:
    """Its line also goes to standard error at once, so that a later failure does not lose it."""
    line = subprocess.run([*CROSSWIND, "bench", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout
    print(line, end="", file=sys.stderr)
    return json.loads(line.splitlines()[-1])


@contextmanager
def server(folder: Path, engine_flags: list[str]) -> Iterator[str]:
    """With its default settings, logging included. Yields its URL."""
    log = folder.parent / "server.log"
    with log.open("w") as output:
        command = [*CROSSWIND, "serve", str(folder), "--port", "0", *engine_flags]
        environment = os.environ | {"CROSSWIND_LOGGING_LEVEL": "INFO"}  # the log tells the port
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not (found := re.search(r" at (http://\S+)\n", log.read_text())):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("The server did not start.")
            time.sleep(0.1)
        yield found[1]
    finally:
        process.terminate()
        process.wait()
        lines = [line for line in log.read_text().splitlines() if not re.search(r" cmpl-|200 OK", line)]
        print(*lines[-40:], sep="\n", file=sys.stderr)


if __name__ == "__main__":
    main()
