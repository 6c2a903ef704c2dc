"""The `vllm` command."""

from crosswind.entrypoints.cli import main

__all__ = ["main"]
