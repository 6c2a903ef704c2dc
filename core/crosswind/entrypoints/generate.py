"""Complete prompts, and print each with its completion."""

import argparse
import dataclasses
import sys

from crosswind.entrypoints import flags
from crosswind.llm.offline import LLM

DEFAULT_MAX_TOKENS = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A Hugging Face model name, or a local folder.")
    parser.add_argument("prompts", metavar="PROMPT", nargs="+", help="A text to continue. - reads standard input.")
    flags.add_sampling_flags(parser)
    flags.add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    max_tokens = flags.overridden_max_tokens(args) or max(DEFAULT_MAX_TOKENS, args.min_tokens or 0)
    given = flags.sampling_options(args, max_tokens=max_tokens)
    prompts = [sys.stdin.read() if prompt == "-" else prompt for prompt in args.prompts]
    with LLM(**flags.engine_options(args)) as llm:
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
