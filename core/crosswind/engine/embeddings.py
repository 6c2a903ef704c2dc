"""In an engine that pools, a request's one result is a vector."""

import numpy as np

from crosswind.backend import StepResult
from crosswind.engine.amendment import Amendment
from crosswind.engine.messages import EmbeddingResult, EngineOutputs
from crosswind.engine.plan import Plan
from crosswind.engine.scheduler import Scheduler


class Embeddings(Amendment):
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def sift(self, plan: Plan, result: StepResult, progress: EngineOutputs) -> StepResult:
        if result.embeddings is None:  # no prompt reached its end
            return result
        finite = np.all(np.isfinite(result.embeddings), axis=1).tolist()
        for request, vector, is_finite in zip(plan.recipients, result.embeddings, finite, strict=True):
            if request.finished:
                continue
            if is_finite:
                progress.embedded.append(EmbeddingResult(request.request_id, vector.tobytes()))
                self._scheduler.finish(request)
            else:
                self._scheduler.retry_uncached(request, progress)
        return plan.strike(result, range(len(plan.recipients)))
