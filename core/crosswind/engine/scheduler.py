"""Decides how many tokens each request computes in a step, and which requests to preempt when the cache is full."""

import copy
import dataclasses
import time
from collections.abc import Callable

from crosswind.backend.step import StepResult
from crosswind.engine.block_manager import BlockManager, PrefixMatch
from crosswind.engine.messages import EngineOutputs, EngineStats, RequestFailure, RequestStarted, Token
from crosswind.engine.request import Request
from crosswind.engine.request_queue import RequestQueue
from crosswind.engine.scheduler_config import SchedulerConfig
from crosswind.engine.scheduler_output import SchedulerOutput

NAN_ERROR = "The model's results were not numbers. If dtype is float16, try bfloat16 or float32."


class Scheduler:
    """Serves running and waiting requests in one order, that of their sort keys, and preempts from the other end.

    So a request is never preempted from a step that it has already joined, and the first request always advances.
    """

    output_class = SchedulerOutput

    def __init__(self, config: SchedulerConfig, block_manager: BlockManager) -> None:
        self.config = config
        self.block_manager = block_manager
        self.requests: dict[int, Request] = {}
        self.running: list[Request] = []  # ordered by sort key
        self.waiting = RequestQueue()  # includes the requests that are swapped out
        self.totals = EngineStats()
        self.on_finish: Callable[[int], None] = lambda request_id: None
        self._free_rows = list(reversed(range(block_manager.config.max_running(config.max_num_seqs))))
        self._running_streams: set[Request] = set()
        self._scheduled = self.output_class(config)  # the next step

    def add(self, request: Request, ready: bool = True) -> None:
        """A request that is not ready can be aborted and counts as waiting. Add it again when it can run."""
        self.requests[request.request_id] = request
        if ready:
            self.waiting.push(request)

    def schedule(self, outputs: EngineOutputs) -> SchedulerOutput | None:
        """The next step, which the caller must submit. None if nothing can run until a result arrives."""
        scheduled = self._scheduled
        scheduled.reserved_for_decode = self._tokens_reserved_for_decode()
        # A backend without mixed batches gets a prefill step if there is one, and otherwise a decode step.
        for is_prefill in (None,) if self.config.mixed_batches else (True, False):
            scheduled.is_prefill = is_prefill
            self._schedule_in_order(outputs)
            if scheduled.step.rows:
                self._start_next_step()
                self.totals.steps += 1
                self.totals.computed_tokens += sum(scheduled.step.q_lens)
                return scheduled
        return None  # any swaps that were scheduled go with the next step

    def update(self, scheduled: SchedulerOutput, result: StepResult, outputs: EngineOutputs) -> None:
        """Give the requests the tokens of the oldest step in flight, and finish those that stop."""
        results = zip(scheduled.recipients, result.token_ids, result.logprobs, strict=True)
        num_not_generated = len(outputs.tokens)
        for index, (request, token_id, logprob) in enumerate(results):
            if request.finished:
                continue
            if logprob != logprob:  # NaN
                self.retry_uncached(request, outputs)
                continue
            request.next_result += 1
            finish_reason = None
            if request.next_result >= request.num_prompt_tokens:  # earlier results are prompt logprobs
                finish_reason = request.append_token(token_id)
            else:
                num_not_generated += 1
            outputs.tokens.append(Token(request.request_id, token_id, logprob, result.top.get(index), finish_reason))
            if finish_reason:
                self.finish(request)
        self.totals.generated_tokens += len(outputs.tokens) - num_not_generated

    def finish(self, request: Request) -> None:
        """Steps in flight still run, and their results for this request are dropped."""
        request.finished = True
        del self.requests[request.request_id]
        self.free(request)
        self.on_finish(request.request_id)

    def fail(self, request: Request, reason: str, outputs: EngineOutputs, no_allowed_token: bool = False) -> None:
        if not request.finished:
            outputs.failed.append(RequestFailure(request.request_id, reason, no_allowed_token))
            self.finish(request)

    def free(self, request: Request) -> None:
        """Free the request's row and blocks, and take it out of `running` or `waiting`."""
        if request.row is None:
            self.waiting.discard(request)
        else:
            self._free_row(request)
        self.block_manager.free(request)

    def restart(self, request: Request) -> Request:
        """Replace the request with a copy that has only the tokens that reached the host. The copy is not ready."""
        self.free(request)
        retry = copy.copy(request)
        retry.discard_results_in_flight()
        request.finished = True  # so that its results in flight are dropped
        self.add(retry, ready=False)
        return retry

    def retry_uncached(self, request: Request, outputs: EngineOutputs) -> None:
        """The result was NaN. Compute the request again without the prefix cache, and fail it if that gives NaN too.

        Attention weighs later tokens by 0, and 0 * NaN is NaN, so another request may have corrupted a shared prefix.
        """
        if request.hash_seed is None:
            self.fail(request, NAN_ERROR, outputs)
        else:
            retry = self.restart(request)
            retry.hash_seed = None
            self.add(retry)
        self.block_manager.reset_prefix_cache()

    def recover(self, reason: str, outputs: EngineOutputs) -> None:
        """After a failed step no KV cache can be trusted. Running requests fail, and the others will be recomputed."""
        for request in self.running.copy():
            self.fail(request, reason, outputs)
        for request in self.waiting:
            self.block_manager.free(request)
            request.discard_results_in_flight()
        self._start_next_step()
        self.block_manager.reset_prefix_cache()

    def stats(self) -> EngineStats:
        blocks = self.block_manager
        return dataclasses.replace(
            self.totals,
            running=len(self.running),
            swapped=len(blocks.swapped),
            waiting=len(self.requests) - len(self.running) - len(blocks.swapped),
            used_blocks=blocks.pool.size - blocks.pool.num_free,
            used_host_blocks=blocks.pool.num_used_host,
            used_states=blocks.state_pool.size - blocks.state_pool.num_free,
            used_host_states=blocks.state_pool.num_used_host,
        )

    def _start_next_step(self) -> None:
        self.block_manager.end_step()
        self._scheduled = self.output_class(self.config)

    def _tokens_reserved_for_decode(self) -> int:
        """A stream gets one token a step, so while one decodes, a long prefill is cut into smaller chunks."""
        limit = self.config.max_prefill_tokens_while_streaming
        if limit and any(stream.num_computed_tokens >= stream.num_prompt_tokens for stream in self._running_streams):
            return max(self.config.max_num_batched_tokens - len(self.running) - limit, 0)
        return 0

    def _schedule_in_order(self, outputs: EngineOutputs) -> None:
        """Go through `running` and `waiting` together, by sort key. Only `running[index:]` may still be preempted."""
        running, index, admitting = self.running, 0, True
        while True:
            waiting = self.waiting.peek() if admitting else None
            preemptions = self.totals.preemptions
            while index < len(running) and (waiting is None or running[index].sort_key < waiting.sort_key):
                if not (running[index].paused or self._scheduled.try_add_decode(running[index])):
                    self._schedule_running(running[index])
                index += 1
            if waiting is None:
                return
            # If a running request has just been preempted, there are no blocks to spare for a waiting one.
            admitting = preemptions == self.totals.preemptions and self._admit(waiting, index, outputs)

    def _schedule_running(self, request: Request) -> None:
        """Schedule as many of its tokens as fit."""
        num_new_tokens = self._scheduled.num_new_tokens(request, request.num_computed_tokens)
        if num_new_tokens and self._allocate_slots(request, request.num_computed_tokens + num_new_tokens):
            self._scheduled.add(request, min(num_new_tokens, request.num_writable_tokens - request.num_computed_tokens))
            self.block_manager.cache_blocks(request, in_this_step=True)

    def _allocate_slots(self, request: Request, end: int) -> bool:
        """If no block is free, preempt lower-priority requests; failing that, this one, and return False."""
        if end > request.num_writable_tokens:
            self.block_manager.free_skipped_blocks(request)
            while not self.block_manager.allocate_slots(request, end, self._scheduled.step):
                if self._preempt_last() is request:
                    return False
        return True

    def _admit(self, request: Request, index: int, outputs: EngineOutputs) -> bool:
        """Move a waiting request to `running[index]`, if it can compute something in this step."""
        match = self._make_room(request, index) if self._scheduled.admission_budget > 0 else None
        if match is None:
            return False
        self.waiting.discard(request)
        self.running.insert(index, request)
        request.row = self._free_rows.pop()
        self.block_manager.allocate(request, match, self._scheduled.step)
        self._scheduled.step.admitted.append(request.to_admission())
        self._scheduled.admission_budget -= request.num_tokens
        if request.streamed:
            self._running_streams.add(request)
        request.num_admissions += 1
        if request.num_admissions == 1:
            outputs.started.append(RequestStarted(request.request_id, time.time(), match.num_tokens))
            self.totals.prefix_queries += request.num_prompt_tokens
            self.totals.prefix_hits += match.num_tokens
        return True

    def _make_room(self, request: Request, index: int) -> PrefixMatch | None:
        """Preempt requests of `running[index:]` until this one fits. Preempt none if all would not be enough."""
        if request.next_result < request.next_logit:  # its admission needs a token that is still on the device
            return None
        blocks, preemption_helps = self.block_manager, False
        while self._free_rows or index < len(self.running):
            match = blocks.match_prefix(request)
            if match is None or not self._scheduled.num_new_tokens(request, match.num_tokens):
                break
            watermark = min(index, int(blocks.pool.size * self.config.watermark))
            num_missing = match.num_required_blocks + watermark - blocks.pool.num_free
            if self._free_rows and num_missing <= 0:
                return match
            # A preemption can allow a longer cache hit, which may need more blocks than `can_free` was asked for.
            # Stop when no victim is left, because the requests before `index` may already be in the step.
            victims = self.running[index:]
            preemption_helps = preemption_helps or blocks.can_free(victims, num_missing, match)
            if not (victims and preemption_helps):
                break
            self._preempt_last()
        return None

    def _preempt_last(self) -> Request:
        victim = self.running[-1]
        self._free_row(victim)
        self.block_manager.swap_out_or_free(victim, self._scheduled.step)
        self.waiting.push(victim)
        self.totals.preemptions += 1
        return victim

    def _free_row(self, request: Request) -> None:
        assert request.row is not None
        self.running.remove(request)
        self._running_streams.discard(request)
        self._free_rows.append(request.row)
        request.row, request.paused = None, False
