"""Complete prompts, and print each with its completion."""

import argparse
import dataclasses
import sys
from typing import Any

from crosswind.entrypoints.flags import (
    add_engine_flags,
    add_sampling_flags,
    engine_options,
    overridden_length,
    sampling_options,
)
from crosswind.llm.offline import LLM
from crosswind.sampling_params import SamplingParams

DEFAULT_MAX_TOKENS = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A Hugging Face model name, or a local folder.")
    parser.add_argument("prompts", metavar="PROMPT", nargs="+", help="A text to continue. - reads standard input.")
    add_sampling_flags(parser)
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    length = overridden_length(args) or max(DEFAULT_MAX_TOKENS, args.min_tokens or 0)
    given: dict[str, Any] = {"max_tokens": length} | sampling_options(args)
    SamplingParams(**given)  # a bad value is refused before the model loads
    prompts = [sys.stdin.read() if prompt == "-" else prompt for prompt in args.prompts]
    with LLM(**engine_options(args)) as llm:
        params = dataclasses.replace(llm.get_default_sampling_params(), **given)
        if len(prompts) == 1:
            pieces = llm.stream(prompts[0], params)
            print(prompts[0], end="", flush=True)
            for piece in pieces:
                print(piece, end="", flush=True)
            print()
        else:
            outputs = llm.generate(prompts, params, use_tqdm=sys.stderr.isatty())
            print("\n\n".join(f"{output.prompt}{output.outputs[0].text}" for output in outputs))
    return 0
