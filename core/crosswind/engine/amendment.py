"""How a feature takes part in a step, so that neither the loop nor the scheduler need know of it."""

from crosswind.backend import StepResult
from crosswind.engine.messages import EngineOutputs
from crosswind.engine.plan import Plan


class Amendment:
    """The scheduler plans plain steps and takes in plain results. An amendment stands between it and the executor."""

    def amend(self, plan: Plan) -> None:
        """Add to a step that is planned, before it is submitted."""

    def sift(self, plan: Plan, result: StepResult, progress: EngineOutputs) -> StepResult:
        """Take its own rows out of the result, with `Plan.strike`. The scheduler gets the rest."""
        return result

    def follow_up(self, progress: EngineOutputs) -> None:
        """The scheduler has taken in the rest."""

    def recover(self, progress: EngineOutputs) -> None:
        """A step has failed, and the scheduler has failed the running requests."""

    def close(self) -> None:
        """The engine is closing."""
