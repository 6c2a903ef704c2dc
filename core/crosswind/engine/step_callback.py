"""How beam search, speculation and embeddings take part in a step without the scheduler knowing about them."""

from crosswind.backend import StepResult
from crosswind.engine.messages import EngineOutputs
from crosswind.engine.scheduler_output import SchedulerOutput


class StepCallback:
    def before_submit(self, scheduled: SchedulerOutput) -> None:
        """Add to a step that has been scheduled."""

    def filter_result(self, scheduled: SchedulerOutput, result: StepResult, outputs: EngineOutputs) -> StepResult:
        """Remove the rows that the scheduler must not see, with `SchedulerOutput.drop_results`."""
        return result

    def after_update(self, outputs: EngineOutputs) -> None:
        """Called when the scheduler has processed the remaining rows."""

    def after_failure(self, outputs: EngineOutputs) -> None:
        """Called when a step has raised and the running requests have failed, or when the KV cache is discarded."""

    def close(self) -> None:
        """Called when the engine closes."""
