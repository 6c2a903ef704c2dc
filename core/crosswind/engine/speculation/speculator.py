"""Adds drafts to a step that has been planned, and takes the rejected ones out of its result.

A draw depends only on the logits, the seed and the position. So the step draws at each drafted position as it always
would, and a draft is accepted if it is what was drawn: the output is that of plain decoding, greedy or sampled.
"""

import time
from typing import Protocol

from crosswind.backend import StepResult
from crosswind.engine.amendment import Amendment
from crosswind.engine.messages import EngineOutputs
from crosswind.engine.plan import Plan
from crosswind.engine.request import Request
from crosswind.engine.scheduler import Scheduler
from crosswind.log import logger

# What verifying one more draft costs, as a share of a plain step: for a request alone, and in the largest batch.
LEAST_PRICE, GREATEST_PRICE = 0.15, 0.75
LEAST_DRAFTS_PER_SEQUENCE = 0.25  # no step overlaps one that verifies, and the whole batch pays for that
LOG_SECONDS = 10


class Drafter(Protocol):
    needs_last_token: bool
    """Whether it cannot guess past a token that is still on the device."""

    def worth_drafting(self, request: Request, most: int, price: float) -> int:
        """How many drafts have a chance of acceptance above their price. It is asked again at every step."""

    def draft(self, counts: dict[Request, int]) -> dict[Request, list[int]]:
        """Guess so many tokens from each one's `computed` on, or none. Their blocks have room for them."""

    def learn(self, request: Request, drafted: int, accepted: int) -> None: ...

    def forget(self) -> None:
        """A step has failed, and nothing on the device can be trusted."""

    def close(self) -> None: ...


class Speculator(Amendment):
    """Drafts take only the tokens and blocks that a step leaves over, and never preempt a request."""

    def __init__(self, drafter: Drafter, scheduler: Scheduler, most_drafts: int, largest_batch: int) -> None:
        self._drafter = drafter
        self._blocks = scheduler.blocks
        self._totals = scheduler.totals
        self._most_drafts = most_drafts
        self._largest_batch = largest_batch
        self._logged = (0, 0, 0)
        self._log_at = time.monotonic() + LOG_SECONDS

    def amend(self, plan: Plan) -> None:
        room, counts = plan.room_for_drafts, {}
        for request, wish in self._wishes(plan).items():
            if self._drafter.needs_last_token:
                plan.awaited = True
                if len(request.token_ids) < request.computed:
                    continue
            if count := self._reserve(request, min(wish, room), plan):
                counts[request] = count
                room -= count
        if counts and (drafts := self._drafter.draft(counts)):
            plan.add_drafts(drafts)
            self._totals.computed_tokens += sum(map(len, drafts.values()))

    def sift(self, plan: Plan, result: StepResult, progress: EngineOutputs) -> StepResult:
        """Leave in the plan and its result what plain steps would have yielded."""
        if not plan.drafts:
            return result
        rejected: set[int] = set()
        for request, drafts in plan.drafts.items():
            if request.finished:
                continue
            first, accepted = plan.recipients.index(request), 0
            while accepted < len(drafts) and result.token_ids[first + accepted] == drafts[accepted]:
                accepted += 1
            rejected.update(range(first + accepted + 1, first + len(drafts) + 1))
            request.stretch(accepted - len(drafts))
            self._drafter.learn(request, len(drafts), accepted)
            self._totals.drafts += 1
            self._totals.draft_tokens += len(drafts)
            self._totals.accepted_tokens += accepted
        if time.monotonic() > self._log_at:
            self._log()
        return plan.strike(result, rejected) if rejected else result

    def recover(self, progress: EngineOutputs) -> None:
        self._drafter.forget()

    def close(self) -> None:
        self._log()
        self._drafter.close()

    def _wishes(self, plan: Plan) -> dict[Request, int]:
        """How many drafts are worth verifying, for each request that has any."""
        batch, room = len(plan.step.rows), plan.room_for_drafts
        if batch > self._largest_batch:
            return {}
        price = LEAST_PRICE + (GREATEST_PRICE - LEAST_PRICE) * (batch - 1) / self._largest_batch
        wishes = {}
        for request in plan.decoding():
            if not request.params.logits_processors:  # they may keep state, and so must never see a wrong guess
                most = min(self._most_drafts, room, request.max_length - request.length)
                if count := self._drafter.worth_drafting(request, most, price):
                    wishes[request] = count
        return wishes if sum(wishes.values()) >= batch * LEAST_DRAFTS_PER_SEQUENCE else {}

    def _reserve(self, request: Request, count: int, plan: Plan) -> int:
        """Blocks for so many drafts, or for as many as there are free blocks for."""
        assert request.row is not None
        while request.writable < request.computed + count and self._blocks.grow(request, request.row, plan.step):
            pass
        return min(count, request.writable - request.computed)

    def _log(self) -> None:
        totals = (self._totals.drafts, self._totals.draft_tokens, self._totals.accepted_tokens)
        drafts, drafted, accepted = (now - before for now, before in zip(totals, self._logged, strict=True))
        self._logged, self._log_at = totals, time.monotonic() + LOG_SECONDS
        if drafts:
            logger.info(
                f"Speculation: {accepted:,} of {drafted:,} drafted tokens accepted ({accepted / drafted:.0%}), "
                f"which makes {1 + accepted / drafts:.2f} tokens for each verification."
            )
