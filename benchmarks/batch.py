"""Measures batch jobs, and prints a line of JSON for each figure.

rate:   a job's speed on a file of `mixed`-shaped rows, as a share of `LLM.generate`'s on the same texts.
memory: the peak memory and the rate of `crosswind batch` on a tiny model, for 100,000 short rows and for a million.

A model folder that has only a config.json gets random weights and a synthetic tokenizer.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from synthetic_tokenizer import write_tokenizer

from crosswind import LLM, SamplingParams
from crosswind.config import EngineConfig
from crosswind.engine.startup import prepare
from crosswind.entrypoints.batch.columns import ColumnHandler
from crosswind.entrypoints.batch.handler import RowDefaults
from crosswind.entrypoints.batch.input_file import InputFile
from crosswind.entrypoints.batch.job import Job
from crosswind.entrypoints.batch.prompts import PromptBuilder
from crosswind.entrypoints.batch.scan import scan_input
from crosswind.entrypoints.batch.store import JobStore
from crosswind.entrypoints.bench.workloads import workload
from crosswind.entrypoints.flags import add_engine_flags, engine_options
from crosswind.entrypoints.parser import Parser
from crosswind.llm.offline import InternalLLM
from crosswind.weights.finding import weight_entry

MIXED = "requests=2048,prompt=100-1024,output=100-1024"  # long enough that a job must refill the engine as it goes
SAMPLING: dict[str, Any] = {"temperature": 0.6, "ignore_eos": True}
TINY = {
    "model_type": "llama",
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 256,
    "eos_token_id": 2,
}


def measure_rate(args: argparse.Namespace, scratch: Path) -> None:
    options = stand_ins(Path(args.model), scratch) | engine_options(args)
    with InternalLLM(prepare(EngineConfig.from_options(**options))) as llm:
        decode = llm.get_tokenizer().decode
        rows = [{"prompt": decode(ids), "max_tokens": count} for ids, count in workload(args.workload)]
        source = write_rows(scratch / "mixed.jsonl", rows)
        ways = {"generate": partial(generate, llm, rows), "job": partial(run_job, llm, source)}
        generate(llm, rows[: len(rows) // 8])  # warms up
        seconds: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(args.repeats):
            for name, way in ways.items():
                llm.reset_prefix_cache()
                began = time.perf_counter()
                tokens = way()
                seconds[name].append(round(time.perf_counter() - began, 3))
                assert tokens == sum(row["max_tokens"] for row in rows)
        rates = {f"{name}_tok_s": round(tokens / statistics.median(runs)) for name, runs in seconds.items()}
        share = statistics.median(seconds["generate"]) / statistics.median(seconds["job"])
        print(json.dumps({"device": llm.info.device, **rates, "share": round(share, 3), "runs_s": seconds}), flush=True)


def generate(llm: LLM, rows: list[dict[str, Any]]) -> int:
    fields = vars(llm.get_default_sampling_params()) | SAMPLING
    params = [SamplingParams(**fields | {"max_tokens": row["max_tokens"]}) for row in rows]
    outputs = llm.generate([row["prompt"] for row in rows], params, use_tqdm=False)
    return sum(len(output.outputs[0].token_ids) for output in outputs)


def run_job(llm: InternalLLM, path: Path) -> int:
    """What the command does, but for loading the model."""
    prompts, output = PromptBuilder(), path.with_suffix(".out")
    source = InputFile(path, None, None, prompts.required_columns)
    output.unlink(missing_ok=True)
    with closing(JobStore(output, path)) as store:
        store.begin({"input_digest": source.digest})
        num_rows, columns, _ = scan_input(source, prompts)
        handler = ColumnHandler(prompts, columns, RowDefaults(SAMPLING, seed=0))
        job = Job(source, num_rows, handler, store, retry=False, serial=False)
        job.run(handler.bind(llm))
        source.check_unchanged()
    return job.stats.completion_tokens


def measure_memory(args: argparse.Namespace, scratch: Path) -> None:
    model = scratch / "tiny"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(TINY))
    # A cache that both jobs fill. Pages of a larger one would be touched as the job went on, and pass for growth.
    options = stand_ins(model, model) | {"device": "cpu", "kv_cache_memory_bytes": 8 << 20, "max_tokens": 2}
    flags = [f"--{name}={value}" for name, value in options.items()]
    start_up = 0.0
    for count in (1, args.rows // 10, args.rows):
        rows = ({"id": i, "prompt": f"Row {i:07} says"} for i in range(count))  # as many tokens in either job
        source = write_rows(scratch / f"{count}.jsonl", rows)
        output = source.with_suffix(".out")
        command = [sys.executable, "-m", "crosswind", "batch", str(model), f"-i{source}", f"-o{output}", *flags]
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
        assert status == 0
        if count == 1:
            start_up = usage.ru_utime + usage.ru_stime
            continue
        seconds = output.stat().st_mtime - Path(f"{output}.job").stat().st_mtime  # from before the first row
        figures = {
            "rows": count,
            "peak_mib": round(usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10), 1),
            "rows_s": round(count / seconds),
            "cpu_us_per_row": round((usage.ru_utime + usage.ru_stime - start_up) / count * 1e6),  # for a busy machine
        }
        print(json.dumps(figures), flush=True)


def stand_ins(model: Path, scratch: Path) -> dict[str, Any]:
    """The engine options that make up for what the folder lacks."""
    options: dict[str, Any] = {}
    if weight_entry(model, "auto") is None:
        options["load_format"] = "dummy"
    if not (model / "tokenizer_config.json").is_file():
        write_tokenizer(scratch, json.loads((model / "config.json").read_text())["vocab_size"])
        options["tokenizer"] = str(scratch)
    return options


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def main() -> None:
    # Memory goes first: a child's peak counts its parent's at the time of the fork.
    figures = {"memory": measure_memory, "rate": measure_rate}
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL_FOLDER", help="For the rate, to which the engine flags also apply.")
    parser.add_argument("--only", choices=figures)
    parser.add_argument("--workload", default=MIXED, help="For the rate, as `crosswind bench` takes it.")
    parser.add_argument("--repeats", type=int, default=3, help="For the rate.")
    parser.add_argument("--rows", type=int, default=1_000_000, help="For the memory: the larger of the two jobs.")
    add_engine_flags(parser)
    args = parser.read(sys.argv[1:])
    for name in [args.only] if args.only else figures:
        with tempfile.TemporaryDirectory() as scratch:
            figures[name](args, Path(scratch))


if __name__ == "__main__":
    main()
