"""The suite that every backend passes: `crosswind check` on the command line, or `check` from a test.

`suite` makes the trials, and runs on them what is in `parts` and `features`. The other modules are their tools.
"""

from crosswind.backend.registry import installed

installed()  # before torch is imported below: a backend may have to set up the environment for it

from crosswind.conformance.report import Report, Result  # noqa: E402
from crosswind.conformance.suite import PARTS, check  # noqa: E402

__all__ = ["PARTS", "Report", "Result", "check"]
