"""The suite that every backend passes: `crosswind check` on the command line, or `check` from a test.

`suite` sets up a harness for each model, and runs the checks in `parts` and `features`. The other modules are tools.
"""

from crosswind.backend.registry import installed

installed()  # before torch is imported below: a backend may have to set up the environment for it

from crosswind.conformance.report import Report, Result  # noqa: E402
from crosswind.conformance.suite import PARTS, check  # noqa: E402

__all__ = ["PARTS", "Report", "Result", "check"]
