"""The suite that every backend passes: `crosswind check` on the command line, or `check` from a test."""

from crosswind.conformance.checkpoints import MODELS
from crosswind.conformance.report import Report, Result
from crosswind.conformance.suite import PARTS, check

__all__ = ["MODELS", "PARTS", "Report", "Result", "check"]
