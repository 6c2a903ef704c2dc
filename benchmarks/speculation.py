"""One request's rate with speculation and without, from two engines that take turns.

    python benchmarks/speculation.py HuggingFaceTB/SmolLM2-360M-Instruct --device cpu
    python benchmarks/speculation.py benchmarks/models/llama3-8b --load-format dummy --device cuda

A real model answers three prompts: a text to copy with one edit, free prose, and noise in which no n-gram recurs. The
times are of whole calls, prompt included. Drafts come from `[ngram]`, unless `--speculative-model` names a model.

Dummy weights give the wall time of a step that verifies a full set of drafts, against a plain step. For every draft to
be right, the model is made to repeat its last token: its head is tied to its embedding, and a large epsilon in the
norms keeps the layers from changing the hidden state much. Every kernel does the work that it always does.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from crosswind import LLM, SamplingParams
from crosswind.entrypoints.flags import add_engine_flags, engine_options

CODE = '''def summarise_orders(orders, tax_rate):
    """Return the number of orders, their total before tax, and their total after it."""
    count = 0
    total = 0.0
    for order in orders:
        if order["status"] == "cancelled":
            continue
        count += 1
        for item in order["items"]:
            total += item["price"] * item["quantity"]
    if count == 0:
        raise ValueError("There are no orders to summarise.")
    return count, round(total, 2), round(total * (1 + tax_rate), 2)
'''
CASES = {
    "copy and edit": (
        f"Rename `total` to `amount` in this function. Reply with the code only.\n\n```python\n{CODE}```",
        0,
    ),
    "prose": ("Write a short story about a lighthouse keeper.", 0.8),
    "never hits": ("Say anything.", 2),
}
"""Each prompt, and its temperature."""
SPECULATION = ("speculative_model", "num_speculative_tokens", "ngram_prompt_lookup_min", "ngram_prompt_lookup_max")
REPEATING = {"tie_word_embeddings": True, "rms_norm_eps": 1e4}


class Run(NamedTuple):
    seconds: float
    token_ids: list[int]
    steps: int
    drafted: int
    accepted: int


def run(llm: LLM, prompt: list[int], params: SamplingParams) -> Run:
    llm.reset_prefix_cache()
    before, began = llm.stats(), time.perf_counter()
    (output,) = llm.generate([prompt], params, use_tqdm=False)
    seconds, after = time.perf_counter() - began, llm.stats()
    counts = (getattr(after, name) - getattr(before, name) for name in ("steps", "draft_tokens", "accepted_tokens"))
    return Run(seconds, list(output.outputs[0].token_ids), *counts)


def median_runs(engines: list[LLM], prompt: list[int], params: SamplingParams, repeats: int) -> list[Run]:
    turns = [[run(llm, prompt, params) for llm in engines] for _ in range(repeats)]
    return [statistics.median_low(runs) for runs in zip(*turns, strict=True)]


def real_prompts(engines: list[LLM], args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for case in args.cases:
        text, temperature = CASES[case]
        for llm in engines:  # which also warms them up
            (opening,) = llm.chat([{"role": "user", "content": text}], SamplingParams(max_tokens=2), use_tqdm=False)
        params = SamplingParams(
            temperature=temperature, seed=0, max_tokens=args.output_tokens, ignore_eos=temperature > 0
        )
        plain, drafted = median_runs(engines, opening.prompt_token_ids, params, args.repeats)
        yield {
            "case": case,
            "output_tokens": len(plain.token_ids),
            "plain_tok_s": round(len(plain.token_ids) / plain.seconds, 1),
            "speculative_tok_s": round(len(drafted.token_ids) / drafted.seconds, 1),
            "speedup": round(plain.seconds / len(plain.token_ids) / (drafted.seconds / len(drafted.token_ids)), 2),
            "drafted": drafted.drafted,
            "accepted": drafted.accepted,
            "same_output": drafted.token_ids == plain.token_ids,
        }


def verifying_step(engines: list[LLM], args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The difference between a long output and a short one leaves out the prompt, and the steps before a match."""
    prompt = random.Random(0).sample(range(100, 10_000), 128)
    short, long = (
        median_runs(engines, prompt, SamplingParams(temperature=0, max_tokens=count, ignore_eos=True), args.repeats)
        for count in (40, 40 + args.output_tokens)
    )
    steps = [more.steps - less.steps for less, more in zip(short, long, strict=True)]
    plain, verifying = ((long[each].seconds - short[each].seconds) / steps[each] for each in range(2))
    yield {
        "plain_step_ms": round(plain * 1e3, 3),
        "verifying_step_ms": round(verifying * 1e3, 3),
        "ratio": round(verifying / plain, 3),
        "drafts_per_step": round((long[1].drafted - short[1].drafted) / steps[1], 2),
        "accepted_per_step": round((long[1].accepted - short[1].accepted) / steps[1], 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--output-tokens", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    add_engine_flags(parser)
    args = parser.parse_args()

    options: dict[str, Any] = {"max_model_len": 2048, "num_gpu_blocks_override": 256} | engine_options(args)
    speculation: dict[str, Any] = {"speculative_model": "[ngram]"} | {
        name: options.pop(name) for name in SPECULATION if name in options
    }
    measure = real_prompts
    if options.get("load_format") == "dummy":
        measure = verifying_step
        options |= {"hf_overrides": REPEATING | options.get("hf_overrides", {}), "skip_tokenizer_init": True}
    with LLM(**options) as plain, LLM(**options, **speculation) as speculative:
        for result in measure([plain, speculative], args):
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
