"""With a pooling model, a request's only result is a vector."""

import numpy as np

from crosswind.backend import StepResult
from crosswind.engine.messages import EmbeddingResult, EngineOutputs
from crosswind.engine.scheduler import Scheduler
from crosswind.engine.scheduler_output import SchedulerOutput
from crosswind.engine.step_callback import StepCallback


class EmbeddingCallback(StepCallback):
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def filter_result(self, scheduled: SchedulerOutput, result: StepResult, outputs: EngineOutputs) -> StepResult:
        if result.embeddings is None:  # no prompt ended in this step
            return result
        finite = np.all(np.isfinite(result.embeddings), axis=1).tolist()
        for request, vector, is_finite in zip(scheduled.recipients, result.embeddings, finite, strict=True):
            if request.finished:
                continue
            if is_finite:
                outputs.embeddings.append(EmbeddingResult(request.request_id, vector.tobytes()))
                self._scheduler.finish(request)
            else:
                self._scheduler.retry_uncached(request, outputs)
        return scheduled.drop_results(result, range(len(scheduled.recipients)))
