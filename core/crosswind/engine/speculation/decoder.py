"""Adds draft tokens to a scheduled step, and removes the rejected ones from its result.

Sampling depends only on the logits, the seed and the position. So the step samples at each drafted position as usual,
and a draft token is accepted if it equals the sampled one. The output is that of plain decoding, greedy or not.
"""

import time
from collections.abc import Mapping, Sequence
from itertools import accumulate

from crosswind.backend import Step, StepResult
from crosswind.engine.messages import EngineOutputs
from crosswind.engine.request import Request
from crosswind.engine.scheduler import Scheduler
from crosswind.engine.scheduler_output import SchedulerOutput
from crosswind.engine.step_callback import StepCallback
from crosswind.log import logger

# The cost of verifying one more draft token, as a share of a plain step: for one request, and in the largest batch.
MIN_DRAFT_COST, MAX_DRAFT_COST = 0.15, 0.75
MIN_DRAFTS_PER_SEQUENCE = 0.25  # a verifying step cannot overlap with the next, which slows down the whole batch
LOG_SECONDS = 10


class Proposer:
    needs_last_token = False
    """Whether it has to wait for a sampled token that is still on the device."""

    def num_useful_drafts(self, request: Request, limit: int, cost: float) -> int:
        """How many draft tokens would be accepted with a probability above `cost`. Called at every step."""
        raise NotImplementedError

    def prepare(self, counts: dict[Request, int], step: Step) -> dict[Request, int]:
        """Called at every step, with the drafts that are worth making. Returns those that can be made in this one."""
        return counts

    def add_drafts(self, counts: dict[Request, int], step: Step) -> Mapping[Request, Sequence[int]]:
        """Have the step put drafts into the requests' rows, and return them."""
        drafts = self.propose(counts)
        for request, token_ids in drafts.items():
            assert request.row is not None
            step.new_tokens.append((request.row, request.num_computed_tokens, token_ids))
        return drafts

    def propose(self, counts: dict[Request, int]) -> dict[Request, list[int]]:
        """So many tokens after each request's computed ones, for which its blocks have room. It may omit a request."""
        raise NotImplementedError

    def record_acceptance(self, request: Request, num_drafts: int, num_accepted: int) -> None:
        """Called when a request's draft tokens have been verified."""

    def reset(self) -> None:
        """Called when a step has failed, and nothing on the device can be trusted."""

    def close(self) -> None:
        """Called when the engine closes."""


class SpeculativeDecoder(StepCallback):
    """Draft tokens use only the budget and the blocks that a step leaves over, and never preempt a request."""

    def __init__(self, proposer: Proposer, scheduler: Scheduler, max_drafts: int, max_batch_size: int) -> None:
        self._proposer = proposer
        self._scheduler = scheduler
        self._block_manager = scheduler.block_manager
        self._has_state = scheduler.block_manager.config.state_group is not None
        self._totals = scheduler.totals
        self._max_drafts = max_drafts
        self._max_batch_size = max_batch_size
        self._logged_totals = (0, 0, 0)
        self._next_log_time = time.monotonic() + LOG_SECONDS

    def before_submit(self, scheduled: SchedulerOutput) -> None:
        budget, counts = min(scheduled.token_budget, scheduled.logits_budget), {}
        useful = self._choose_draft_counts(scheduled, budget)
        for request, wanted in self._proposer.prepare(useful, scheduled.step).items():
            if self._proposer.needs_last_token:
                scheduled.synchronous = True
                if request.num_known_tokens < request.num_computed_tokens:
                    continue
            if count := self._allocate_drafts(request, min(wanted, budget), scheduled):
                counts[request] = count
                budget -= count
        if counts and (drafts := self._proposer.add_drafts(counts, scheduled.step)):
            self._verify(scheduled, drafts)

    def filter_result(self, scheduled: SchedulerOutput, result: StepResult, outputs: EngineOutputs) -> StepResult:
        """Keep only the rows that plain decoding steps would have produced."""
        rejected: set[int] = set()
        for request, drafts in scheduled.draft_token_ids.items():
            if request.finished:
                continue
            first, accepted = scheduled.recipients.index(request), 0
            while accepted < len(drafts) and result.token_ids[first + accepted] == drafts[accepted]:
                accepted += 1
            rejected.update(range(first + accepted + 1, first + len(drafts) + 1))
            _advance_counts(request, accepted - len(drafts))
            if self._has_state:  # drafts never change a recurrent state, so the accepted ones are computed again
                request.num_computed_tokens -= accepted
            self._proposer.record_acceptance(request, len(drafts), accepted)
            self._totals.drafts += 1
            self._totals.draft_tokens += len(drafts)
            self._totals.accepted_tokens += accepted
        if scheduled.draft_token_ids and time.monotonic() > self._next_log_time:
            self._log_acceptance()
        return scheduled.drop_results(result, rejected) if rejected else result

    def after_failure(self, outputs: EngineOutputs) -> None:
        self._proposer.reset()

    def close(self) -> None:
        self._log_acceptance()
        self._proposer.close()

    def _choose_draft_counts(self, scheduled: SchedulerOutput, budget: int) -> dict[Request, int]:
        """How many draft tokens are worth verifying, for each decoding request that has any."""
        step, batch_size = scheduled.step, len(scheduled.step.rows)
        # No step is submitted while drafts are verified, so in a pipeline the other requests would wait.
        stalls_others = self._scheduler.config.stages > 1 and batch_size < len(self._scheduler.running)
        if batch_size > self._max_batch_size or stalls_others:
            return {}
        cost = MIN_DRAFT_COST + (MAX_DRAFT_COST - MIN_DRAFT_COST) * (batch_size - 1) / self._max_batch_size
        counts = {}
        for q_len, num_logits, end in zip(step.q_lens, step.logit_counts, accumulate(step.logit_counts), strict=True):
            if num_logits != 1:
                continue
            request = scheduled.recipients[end - 1]
            is_decoding = request.num_prompt_tokens + (q_len > 1) <= request.num_computed_tokens < request.num_tokens
            if is_decoding and _may_have_drafts(request):
                limit = min(self._max_drafts, budget, request.max_num_tokens - request.num_tokens)
                if count := self._proposer.num_useful_drafts(request, limit, cost):
                    counts[request] = count
        return counts if sum(counts.values()) >= batch_size * MIN_DRAFTS_PER_SEQUENCE else {}

    def _allocate_drafts(self, request: Request, wanted: int, scheduled: SchedulerOutput) -> int:
        """Make room for as many of the wanted draft tokens as there are free blocks for, and return how many."""
        for count in range(wanted, 0, -1):
            end = request.num_computed_tokens + count
            if end <= request.num_writable_tokens or self._block_manager.allocate_slots(request, end, scheduled.step):
                return count
        return 0

    def _verify(self, scheduled: SchedulerOutput, drafts: Mapping[Request, Sequence[int]]) -> None:
        step = scheduled.step
        scheduled.draft_token_ids, scheduled.synchronous = drafts, True
        scheduled.recipients = [each for each in scheduled.recipients for _ in range(1 + len(drafts.get(each, ())))]
        for request, token_ids in drafts.items():
            assert request.row is not None
            index = step.rows.index(request.row)
            step.q_lens[index] += len(token_ids)
            step.logit_counts[index] += len(token_ids)
            _advance_counts(request, len(token_ids))
            self._totals.computed_tokens += len(token_ids)
        if self._has_state:
            counts = {request.row: len(token_ids) for request, token_ids in drafts.items()}
            step.draft_counts = [counts.get(row, 0) for row in step.rows]

    def _log_acceptance(self) -> None:
        totals = (self._totals.drafts, self._totals.draft_tokens, self._totals.accepted_tokens)
        drafts, drafted, accepted = (now - before for now, before in zip(totals, self._logged_totals, strict=True))
        self._logged_totals, self._next_log_time = totals, time.monotonic() + LOG_SECONDS
        if drafts:
            logger.info(
                f"Speculation: {accepted:,} of {drafted:,} drafted tokens accepted ({accepted / drafted:.0%}), "
                f"which makes {1 + accepted / drafts:.2f} tokens for each verification."
            )


def _may_have_drafts(request: Request) -> bool:
    """A logits processor may keep state, so it must not see a draft. Under a grammar each draft takes a mask."""
    grammar = request.grammar
    return not request.params.logits_processors and (not grammar or (grammar.can_roll_back and not grammar.is_slow))


def _advance_counts(request: Request, num_drafts: int) -> None:
    """Count draft tokens as scheduled. A negative number takes rejected ones back."""
    request.num_computed_tokens += num_drafts
    request.next_logit += num_drafts
    request.num_tokens += num_drafts
