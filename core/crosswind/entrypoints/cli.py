"""The `crosswind` command. It imports only the subcommand that is asked for."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from crosswind import __version__
from crosswind.child_process import refuse_windows
from crosswind.entrypoints.parser import Parser
from crosswind.errors import DeviceError, EngineError
from crosswind.log import configure_logging, logger, logs_json

COMMANDS = {
    "generate": "Complete prompts.",
    "chat": "Talk with a model in the terminal.",
    "serve": "Serve a model over OpenAI's HTTP API.",
    "batch": "Run a file of rows through a model, resumably.",
    "info": "Say whether a model runs here, and what fits, without its weights.",
    "bench": "Measure throughput.",
    "backends": "List the installed backends, and whether each can be used.",
    "check": "Run the conformance suite on a backend.",
}
ALIASES = {"run-batch": "batch"}  # vLLM's name
INTERRUPTED, BROKEN_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    name = _top_parser().parse_args([ALIASES.get(word, word) for word in argv[:1]]).command
    try:
        if name in ("serve", "batch"):  # before their imports fail
            refuse_windows()
        command = import_module(f"crosswind.entrypoints.{name}")
        parser = Parser(prog=f"crosswind {name}", description=command.__doc__)
        command.add_arguments(parser)
        status = command.run(parser.read(argv[1:]))
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # otherwise the flush at exit fails too
        return BROKEN_PIPE
    except (ValueError, OSError, DeviceError, EngineError) as error:
        logger.debug("The error's traceback:", exc_info=True)
        if logs_json():
            configure_logging()
            logger.critical("%s", error)
        else:
            print(f"crosswind {name}: error: {error}", file=sys.stderr)
        return 1


def _top_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="crosswind",
        description="LLM inference and serving.\n\n" + "\n".join(f"  {n:10}{text}" for n, text in COMMANDS.items()),
        epilog="`crosswind COMMAND --help` lists a command's flags.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of the above")
    return parser
