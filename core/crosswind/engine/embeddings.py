"""With a pooling model, a request's only result is a vector: its embedding, or a classifier's logits."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from crosswind.backend import StepResult
from crosswind.engine.messages import EmbeddingResult, EngineOutputs
from crosswind.engine.scheduler import Scheduler
from crosswind.engine.scheduler_output import SchedulerOutput
from crosswind.engine.step_callback import StepCallback

Head = Callable[[NDArray[np.float32]], NDArray[np.float32]]
"""A classifier's head: from a step's pooled states to its vectors."""


class EmbeddingCallback(StepCallback):
    def __init__(self, scheduler: Scheduler, head: Head | None = None) -> None:
        self._scheduler = scheduler
        self._head = head

    def filter_result(self, scheduled: SchedulerOutput, result: StepResult, outputs: EngineOutputs) -> StepResult:
        if result.embeddings is None:  # no prompt ended in this step
            return result
        vectors = self._head(result.embeddings) if self._head else result.embeddings
        finite = np.all(np.isfinite(vectors), axis=1).tolist()
        for request, vector, is_finite in zip(scheduled.recipients, vectors, finite, strict=True):
            if request.finished:
                continue
            if is_finite:
                outputs.embeddings.append(EmbeddingResult(request.request_id, vector.tobytes()))
                self._scheduler.finish(request)
            else:
                self._scheduler.retry_uncached(request, outputs)
        return scheduled.drop_results(result, range(len(scheduled.recipients)))
