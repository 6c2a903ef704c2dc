"""What the suite found."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Outcome = Literal["passed", "failed", "skipped"]


class Result(NamedTuple):
    device: str
    part: str
    trial: str
    """The model, dtype and block size."""
    case: str
    outcome: Outcome
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.outcome.upper()} {self.part} [{self.trial}] {self.case}: {self.detail}"


@dataclass(frozen=True)
class Report:
    results: list[Result]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.outcome == "failed"]

    def assert_passed(self) -> None:
        """For use in a test."""
        if self.failures:
            raise AssertionError(str(self))

    def __str__(self) -> str:
        """Each failure, each distinct reason for a skip, and the totals."""
        skips = {(result.part, result.detail): result for result in self.results if result.outcome == "skipped"}
        lines = [f"Skipped in {part}: {reason}" for part, reason in skips] + [str(result) for result in self.failures]
        outcomes = [result.outcome for result in self.results]
        totals = ", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in ("passed", "failed", "skipped"))
        return "\n".join([*lines, totals + "."])
