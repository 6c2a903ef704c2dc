"""The `vllm` command. It starts from this package, so that the log says that Crosswind is running."""

import sys

from crosswind.entrypoints import cli
from vllm import __version__


def main() -> int:
    if sys.argv[1:] in (["--version"], ["-v"]):  # scripts read it to choose among vLLM's flags
        print(__version__)
        return 0
    return cli.main()
