"""Talk with a model. Ctrl-C cuts a reply short, /clear forgets the conversation, and Ctrl-D or /exit leaves."""

import argparse
import contextlib
import dataclasses
import sys
from collections.abc import Generator, Iterator

from crosswind.entrypoints import flags
from crosswind.entrypoints.chat_templates import read_template
from crosswind.errors import InputError
from crosswind.llm.offline import LLM


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A Hugging Face model name, or a local folder.")
    parser.add_argument("--system-prompt", metavar="TEXT", help="A system message to open the conversation.")
    parser.add_argument("--chat-template", metavar="FILE", help="A Jinja template, chatml or llama2.")
    flags.add_sampling_flags(parser)
    flags.add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    given = flags.NO_LENGTH_LIMIT | flags.sampling_options(args, max_tokens=flags.overridden_max_tokens(args))
    template = read_template(args.chat_template) if args.chat_template else None
    system = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    with LLM(**flags.engine_options(args)) as llm:
        if not (template or llm.get_tokenizer().chat_template):
            raise ValueError(f"{args.model} has no chat template. Pass --chat-template, or use `crosswind generate`.")
        params = dataclasses.replace(llm.get_default_sampling_params(), **given)
        history = system
        for line in _user_lines():
            if line == "/clear":
                history = system
                continue
            messages = [*history, {"role": "user", "content": line}]
            try:
                answer = _print_stream(llm.stream(messages, params, chat_template=template))
                history = [*messages, {"role": "assistant", "content": answer}]
            except InputError as error:
                print(f"{error} /clear starts a new conversation.", file=sys.stderr)
    return 0


def _user_lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        print(__doc__, file=sys.stderr)
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # gives `input` line editing and a history
    with contextlib.suppress(EOFError):
        while (line := input("> " if interactive else "").strip()) != "/exit":
            if line:
                yield line


def _print_stream(pieces: Generator[str, None, None]) -> str:
    shown = []
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(pieces):
        for piece in pieces:
            shown.append(piece)
            print(piece, end="", flush=True)
    print(flush=True)
    return "".join(shown)
