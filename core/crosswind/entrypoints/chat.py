"""Talk with a model. Ctrl-C cuts a reply short, /clear forgets the conversation, and Ctrl-D or /exit leaves."""

import argparse
import contextlib
import dataclasses
import sys
from collections.abc import Generator, Iterator
from typing import Any

from crosswind.entrypoints.chat_templates import read_template
from crosswind.entrypoints.flags import (
    add_engine_flags,
    add_sampling_flags,
    engine_options,
    overridden_length,
    sampling_options,
)
from crosswind.errors import InputError
from crosswind.llm.offline import LLM
from crosswind.sampling_params import SamplingParams


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A Hugging Face model name, or a local folder.")
    parser.add_argument("--system-prompt", metavar="TEXT", help="A system message to open the conversation.")
    parser.add_argument("--chat-template", metavar="FILE", help="A Jinja template, chatml or llama2.")
    add_sampling_flags(parser)
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    given: dict[str, Any] = {"max_tokens": overridden_length(args)} | sampling_options(args)
    SamplingParams(**given)  # a bad value is refused before the model loads
    template = read_template(args.chat_template) if args.chat_template else None
    opening = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    with LLM(**engine_options(args)) as llm:
        if not (template or llm.get_tokenizer().chat_template):
            raise ValueError(f"{args.model} has no chat template. Pass --chat-template, or use `crosswind generate`.")
        params = dataclasses.replace(llm.get_default_sampling_params(), **given)
        history = opening
        for line in _lines():
            if line == "/clear":
                history = opening
                continue
            asked = [*history, {"role": "user", "content": line}]
            try:
                answer = _show(llm.stream(asked, params, chat_template=template))
                history = [*asked, {"role": "assistant", "content": answer}]
            except InputError as error:
                print(f"{error} /clear starts a new conversation.", file=sys.stderr)
    return 0


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        print(__doc__, file=sys.stderr)
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # gives `input` line editing and a history
    with contextlib.suppress(EOFError):
        while (line := input("> " if interactive else "").strip()) != "/exit":
            if line:
                yield line


def _show(pieces: Generator[str, None, None]) -> str:
    shown = []
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(pieces):
        for piece in pieces:
            shown.append(piece)
            print(piece, end="", flush=True)
    print(flush=True)
    return "".join(shown)
