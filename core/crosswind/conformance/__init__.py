"""The suite that every backend passes: `crosswind check` on the command line, or `check` from a test."""

from crosswind.backend.registry import installed

installed()  # before torch is imported below: a backend may have to set up the environment for it

from crosswind.conformance.checkpoints import MODELS  # noqa: E402
from crosswind.conformance.report import Report, Result  # noqa: E402
from crosswind.conformance.suite import PARTS, check  # noqa: E402

__all__ = ["MODELS", "PARTS", "Report", "Result", "check"]
