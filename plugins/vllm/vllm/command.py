"""The `vllm` command. It starts from this package, so that the log says that Crosswind is running."""

from crosswind.entrypoints.cli import main

__all__ = ["main"]
