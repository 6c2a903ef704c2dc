"""Whether the host's time and memory grow faster than the work, at ten times the prompt, output, queue and `n`.

python benchmarks/scaling.py

Requests go through `LLM`, with a real tokenizer, stop strings, logprobs and penalties. The device is a backend that
keeps the row table as real ones do, and then recites a text instead of running a model. Each case is shaped so that the
size that grows is most of its work. Time is the process's CPU time, the least of a few rounds. Memory is the peak of
Python's and NumPy's allocations in one more run, outputs included. Exits with 1 if either grows clearly too fast.
"""

import argparse
import gc
import inspect
import random
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from crosswind import LLM, SamplingParams
from crosswind.backend import Backend, Capabilities, Deferred, Executor, RowTable, Sampled, Setup, Step, hookimpl

FACTOR = 10
TOLERANCE = 1.5  # caches and the garbage collector cost a little more at any larger size; a square would give 10
TEXT = inspect.getsource(argparse) + " 你好🌶" * 500  # prose, code, and characters that span tokens
EVERYTHING = {
    "stop": ["\n\nUser:", "the end of the end"],
    "logprobs": 5,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.1,
    "ignore_eos": True,
}


class RecitingExecutor(Executor[Any]):
    """Each request goes on with the script, from a place that its seed chooses."""

    script = np.zeros(1, np.int64)

    def __init__(self, setup: Setup) -> None:
        self.runner, self.cache = SimpleNamespace(weight_bytes=0), SimpleNamespace(bytes_per_block=1)
        self._rows = RowTable(setup)
        self._vocab_size = setup.spec.vocab_size

    def cache_budget(self) -> int:
        return 1 << 15

    def submit(self, step: Step) -> Deferred:
        _, _, sampling = self._rows.apply(step, None)
        token_ids = self.script[(sampling.seeds % len(self.script) + sampling.positions) % len(self.script)]
        places = np.arange(sampling.num_top.max(initial=0))
        sampled = Sampled(
            token_ids,
            np.full(len(token_ids), -0.5),
            ranks=np.ones_like(token_ids),
            top_token_ids=(token_ids[:, None] + places) % self._vocab_size,
            top_logprobs=np.tile(-0.5 - places, (len(token_ids), 1)),
        )
        return Deferred(lambda: sampled.result(sampling.num_top))

    def _nothing(self, *_: Any) -> None:
        pass

    load = allocate = close = to_device = to_host = _nothing


class RecitingBackend(Backend):
    name = "reciting"
    contract_version = 1
    automatic = False

    def probe(self) -> None:
        return None

    def capabilities(self, options: Any) -> Capabilities:
        return Capabilities(steps_in_flight=2)

    def executor(self, setup: Setup) -> RecitingExecutor:
        return RecitingExecutor(setup)


@hookimpl
def crosswind_backends() -> list[Backend]:
    return [RecitingBackend()]


def install_backend(folder: str) -> None:
    """This script is the plugin."""
    (installed := Path(folder, "reciting-0.dist-info")).mkdir()
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: reciting\nVersion: 0\n")
    (installed / "entry_points.txt").write_text(f"[crosswind]\nreciting = {__name__}\n")
    sys.path.append(folder)


@dataclass(frozen=True)
class Case:
    name: str
    grows: str
    """The field below that is multiplied."""
    queue: int
    prompt: int
    output: int
    n: int = 1
    params: dict[str, Any] = field(default_factory=dict)
    streamed: bool = False


CASES = (
    Case("Prompt", "prompt", queue=32, prompt=1000, output=4),
    Case("Prompt, scored", "prompt", queue=2, prompt=1000, output=4, params={"prompt_logprobs": 5}),
    Case("Output", "output", queue=16, prompt=16, output=256),
    Case("Output, streamed", "output", queue=1, prompt=16, output=1000, streamed=True),
    Case("Output, 4 beams", "output", 1, 16, 128, n=4, params={"use_beam_search": True, "temperature": 0}),
    Case("Queue", "queue", queue=512, prompt=32, output=8),
    Case("`n`", "n", queue=8, prompt=64, output=32, n=16),
)


class Cost(NamedTuple):
    tokens: int
    seconds: float
    peak_bytes: int


def make_run(llm: LLM, case: Case) -> Callable[[], int]:
    """A function that runs the case on an empty prefix cache, and returns how many tokens went in and came out."""
    rng, script, tokenizer = random.Random(0), RecitingExecutor.script.tolist(), llm.get_tokenizer()
    starts = [rng.randrange(len(script) - case.prompt) for _ in range(case.queue)]
    prompts = [tokenizer.decode(script[start : start + case.prompt]) for start in starts]
    params = SamplingParams(max_tokens=case.output, n=case.n, **EVERYTHING | case.params)

    def run() -> int:
        llm.reset_prefix_cache()
        if case.streamed:
            assert all("".join(llm.stream(prompt, params)) for prompt in prompts)
            return case.queue * (case.prompt + case.output)
        return sum(
            len(output.prompt_token_ids) + sum(len(choice.token_ids) for choice in output.outputs)
            for output in llm.generate(prompts, params, use_tqdm=False)
        )

    return run


def cpu_seconds(run: Callable[[], int], times: int) -> float:
    gc.collect()
    began = time.process_time()
    for _ in range(times):
        run()
    return (time.process_time() - began) / times


def traced(run: Callable[[], int], seconds: float) -> Cost:
    tracemalloc.start()
    tokens = run()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return Cost(tokens, seconds, peak_bytes)


def measure(usual: Callable[[], int], large: Callable[[], int], rounds: int) -> tuple[Cost, Cost]:
    """The two take turns of the same length, so that a busy machine slows them alike."""
    turns = [(cpu_seconds(usual, FACTOR), cpu_seconds(large, 1)) for _ in range(rounds)]
    usual_seconds, large_seconds = map(min, zip(*turns, strict=True))
    return traced(usual, usual_seconds), traced(large, large_seconds)


def report(llm: LLM, case: Case, rounds: int) -> bool:
    """Print the case's row, and say whether it grows slowly enough."""
    size = getattr(case, case.grows)
    usual, large = measure(make_run(llm, case), make_run(llm, replace(case, **{case.grows: size * FACTOR})), rounds)
    work, seconds, memory = (after / before for before, after in zip(usual, large, strict=True))
    holds = max(seconds, memory) <= TOLERANCE * work
    print(
        f"| {case.name} | {size:,} → {size * FACTOR:,} | {work:.1f} "
        f"| {usual.seconds * 1e3:,.0f} → {large.seconds * 1e3:,.0f} | {seconds:.1f} "
        f"| {usual.peak_bytes / 2**20:.1f} → {large.peak_bytes / 2**20:.1f} | {memory:.1f} |"
        + ("" if holds else " TOO FAST"),
        flush=True,
    )
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="For its tokenizer.")
    parser.add_argument("--grow", nargs="+", choices=sorted({case.grows for case in CASES}), help="By default, all.")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        install_backend(folder)
        long_context = {"max_position_embeddings": 16384}
        with LLM(args.model, device="reciting", load_format="dummy", hf_overrides=long_context) as llm:
            RecitingExecutor.script = np.array(llm.get_tokenizer().encode(TEXT, verbose=False))
            gc.freeze()  # or one walk over the imported libraries would land in the large run alone
            print("| What grows | Size | Tokens, times | Host ms | Times | Peak MiB | Times |\n" + "|---" * 7 + "|")
            verdicts = [report(llm, case, args.rounds) for case in CASES if case.grows in (args.grow or [case.grows])]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
