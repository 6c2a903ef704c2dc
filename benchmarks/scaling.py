"""Whether the host's time and memory grow faster than the work, at ten times each size.

python benchmarks/scaling.py

Requests go through `LLM`, with a real tokenizer, stop strings, logprobs and penalties. The device is the backend of
reciting.py, which runs no model. A second engine has a hybrid model that takes images. Each case is shaped so that the
size that grows is most of its work. Time is the process's CPU time, the least of a few rounds. Memory is the peak of
Python's and NumPy's allocations in one more run, outputs included. Exits with 1 if either grows clearly too fast.
"""

import argparse
import gc
import json
import random
import re
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from reciting import TEXT, RecitingExecutor, install_backend
from scaling_protocols import CHAT, MESSAGES, RESPONSES, conversation, streamed_call

from crosswind import LLM, SamplingParams

FACTOR = 10
TOLERANCE = 1.5  # caches and the garbage collector cost a little more at any larger size; a square would give 10
EVERYTHING = {
    "stop": ["\n\nUser:", "the end of the end"],
    "logprobs": 5,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.1,
    "ignore_eos": True,
}
IMAGE_ID = 3  # a special token of SmolLM2's
HYBRID = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
HYBRID |= {"vocab_size": 49152, "max_position_embeddings": 1 << 17}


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
    images: int = 0


CASES = (
    Case("Prompt", "prompt", queue=32, prompt=1000, output=4),
    Case("Prompt, scored", "prompt", queue=2, prompt=1000, output=4, params={"prompt_logprobs": 5}),
    Case("Output", "output", queue=16, prompt=16, output=256),
    Case("Output, streamed", "output", queue=1, prompt=16, output=1000, streamed=True),
    Case("Output, 4 beams", "output", 1, 16, 128, n=4, params={"use_beam_search": True, "temperature": 0}),
    Case("Queue", "queue", queue=512, prompt=32, output=8),
    Case("`n`", "n", queue=8, prompt=64, output=32, n=16),
)
HYBRID_CASES = (
    Case("Hybrid, prompt", "prompt", queue=32, prompt=1000, output=4),
    Case("Hybrid, queue", "queue", queue=512, prompt=64, output=8),
    Case("Hybrid, `n`", "n", queue=8, prompt=64, output=32, n=16),
    Case("Images in a prompt", "images", queue=2, prompt=16, output=4, images=25),
    Case("Queue with images", "queue", queue=64, prompt=16, output=4, images=1),
)
PROTOCOL_CASES = (
    ("Calls in a Responses conversation", 100, conversation, RESPONSES),
    ("Calls in a Messages conversation", 100, conversation, MESSAGES),
    ("A streamed call in JSON, chat", 2000, streamed_call, CHAT, "hermes"),
    ("A streamed call in XML, Responses", 2000, streamed_call, RESPONSES, "qwen3_coder"),
    ("A streamed call in XML, Messages", 2000, streamed_call, MESSAGES, "qwen3_coder"),
)


class Cost(NamedTuple):
    tokens: int
    seconds: float
    peak_bytes: int


def make_run(llm: LLM, case: Case, size: int) -> Callable[[], int]:
    """A function that runs the case on an empty prefix cache, and returns how many tokens went in and came out."""
    case = replace(case, **{case.grows: size})
    rng, script, tokenizer = random.Random(0), RecitingExecutor.script.tolist(), llm.get_tokenizer()
    starts = [rng.randrange(len(script) - case.prompt) for _ in range(case.queue)]
    prompts = [tokenizer.decode(script[start : start + case.prompt]) for start in starts]
    if case.images:
        placeholders = tokenizer.decode([IMAGE_ID]) * case.images
        images = np.random.default_rng(0).integers(256, size=(case.queue, case.images, 256, 256, 3), dtype=np.uint8)
        prompts = [
            {"prompt": placeholders + text, "multi_modal_data": {"image": list(own)}}
            for text, own in zip(prompts, images, strict=True)
        ]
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


def report(name: str, size: int, run_of_size: Callable[[int], Callable[[], int]], rounds: int) -> bool:
    """Print the case's row, and say whether it grows slowly enough."""
    usual, large = measure(run_of_size(size), run_of_size(size * FACTOR), rounds)
    work, seconds, memory = (after / before for before, after in zip(usual, large, strict=True))
    holds = max(seconds, memory) <= TOLERANCE * work
    print(
        f"| {name} | {size:,} → {size * FACTOR:,} | {work:.1f} "
        f"| {usual.seconds * 1e3:,.0f} → {large.seconds * 1e3:,.0f} | {seconds:.1f} "
        f"| {usual.peak_bytes / 2**20:.1f} → {large.peak_bytes / 2**20:.1f} | {memory:.1f} |"
        + ("" if holds else " TOO FAST"),
        flush=True,
    )
    return holds


def write_hybrid_model(folder: Path) -> None:
    config = {"model_type": "qwen3_5", "text_config": HYBRID, "image_token_id": IMAGE_ID}
    (folder / "config.json").write_text(json.dumps(config | {"vision_config": {"out_hidden_size": 256}}))
    processor = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="For its tokenizer.")
    parser.add_argument("--only", default="", metavar="REGEX", help="Run only the cases of such a name.")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        install_backend(folder)
        write_hybrid_model(Path(folder))
        options = {"device": "reciting", "load_format": "dummy", "tokenizer": args.model}
        with (
            LLM(args.model, hf_overrides={"max_position_embeddings": 16384}, **options) as dense,
            LLM(folder, **options) as hybrid,
        ):
            RecitingExecutor.script = np.array(dense.get_tokenizer().encode(TEXT, verbose=False))
            rows = [
                (case.name, getattr(case, case.grows), partial(make_run, llm, case))
                for llm, cases in ((dense, CASES), (hybrid, HYBRID_CASES))
                for case in cases
            ]
            rows += [(name, size, partial(make, hybrid._client, *more)) for name, size, make, *more in PROTOCOL_CASES]
            gc.freeze()  # or one walk over the imported libraries would land in the large run alone
            print("| What grows | Size | Tokens, times | Host ms | Times | Peak MiB | Times |\n" + "|---" * 7 + "|")
            verdicts = [
                report(name, size, make, args.rounds) for name, size, make in rows if re.search(args.only, name)
            ]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
