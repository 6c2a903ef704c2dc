"""Decides which requests compute how many tokens in each step, and who gives way when the cache is full."""

import bisect
import dataclasses
import itertools
import time
from collections.abc import Callable
from hashlib import sha256
from operator import attrgetter

from crosswind.backend.adapter import NO_ADAPTER
from crosswind.backend.step import StepResult
from crosswind.engine.block_manager import BlockManager, Match
from crosswind.engine.messages import EngineOutputs, EngineStats, NewRequest, RequestFailure, RequestStarted, Token
from crosswind.engine.plan import Limits, Plan
from crosswind.engine.request import Rank, Request
from crosswind.engine.request_queue import RequestQueue

NOT_NUMBERS = "The model's results were not numbers. If dtype is float16, try bfloat16 or float32."


class Scheduler:
    """Serves requests strictly by rank, whether they are running, swapped or waiting.

    Victims are taken from the least urgent end, so a request that is in a step is never preempted from it, and the
    most urgent request always advances.
    """

    def __init__(self, limits: Limits, blocks: BlockManager, by_priority: bool, prefix_caching: bool) -> None:
        self.blocks = blocks
        self.requests: dict[int, Request] = {}
        self.running: list[Request] = []  # most urgent first
        self.swapped = RequestQueue()
        self.waiting = RequestQueue()
        self.totals = EngineStats()
        self.on_finish: Callable[[int], None] = lambda request_id: None
        self._limits = limits
        self._by_priority = by_priority
        self._prefix_caching = prefix_caching
        self._arrivals = itertools.count()
        self._free_rows = list(reversed(range(limits.max_num_seqs)))
        self._plan = Plan(limits)

    def register(self, new: NewRequest, adapter_slot: int = NO_ADAPTER) -> Request:
        """Give a request its rank. It is served once it has been pushed into `waiting`."""
        rank = (new.priority if self._by_priority else 0, next(self._arrivals), 0)
        request = Request(new, rank, self._limits.max_model_len, self._salt(new), adapter_slot)
        self.requests[new.request_id] = request
        return request

    def schedule(self, progress: EngineOutputs) -> Plan | None:
        """The next step, which the caller must submit. None if nothing can run until a result arrives."""
        plan = self._plan
        # A backend that cannot mix gets a step of prompts if there are any, and otherwise one that decodes.
        for only_prompts in (None,) if self._limits.mixed_batches else (True, False):
            plan.only_prompts = only_prompts
            self._fill(progress)
            if plan.step.rows:
                self.blocks.seal()
                self._plan = Plan(self._limits)
                self.totals.steps += 1
                self.totals.computed_tokens += sum(plan.step.q_lens)
                return plan
        return None  # swaps already planned go with the next step

    def update(self, plan: Plan, result: StepResult, progress: EngineOutputs) -> None:
        """Take in the result of the oldest step in flight."""
        results = zip(plan.recipients, result.token_ids, result.logprobs, strict=True)
        for index, (request, token_id, logprob) in enumerate(results):
            if request.finished:
                continue
            if logprob != logprob:  # NaN
                self.retry_uncached(request, progress)
                continue
            request.next_result += 1
            finish_reason = None
            if request.next_result >= request.prompt_length:  # an earlier one is the prompt's, and was only scored
                finish_reason = request.append(token_id)
            progress.tokens.append(Token(request.request_id, token_id, logprob, result.top.get(index), finish_reason))
            if finish_reason:
                self.finish(request)

    def finish(self, request: Request) -> None:
        """Steps in flight still run, and their results for this request are dropped."""
        request.finished = True
        del self.requests[request.request_id]
        self.withdraw(request)
        self.on_finish(request.request_id)

    def fail(self, request: Request, reason: str, progress: EngineOutputs, dead_end: bool = False) -> None:
        if not request.finished:
            progress.failed.append(RequestFailure(request.request_id, reason, dead_end))
            self.finish(request)

    def withdraw(self, request: Request) -> None:
        """Take its row, its blocks and its place in a queue."""
        if request.row is None:
            self._queue_for(request).discard(request)
        else:
            self._leave_row(request)
        self.blocks.release(request)

    def rerank(self, request: Request, rank: Rank) -> None:
        if request.row is None:
            self._queue_for(request).discard(request)
            request.rank = rank
            self._queue_for(request).push(request)
        else:
            self.running.remove(request)
            request.rank = rank
            bisect.insort(self.running, request, key=attrgetter("rank"))

    def retry_uncached(self, request: Request, progress: EngineOutputs) -> None:
        """Its result was not numbers. It fails only if that happens again on blocks that are all its own.

        Attention weighs later tokens by 0, and 0 * NaN is NaN, so one request can spoil the prefix that others share.
        """
        if request.salt is None:
            self.fail(request, NOT_NUMBERS, progress)
        else:
            self.withdraw(request)
            self.requests[request.request_id] = successor = request.successor()
            self.waiting.push(successor)
        self.blocks.pool.unpublish_all()

    def recover(self, reason: str, progress: EngineOutputs) -> None:
        """After a failed step nothing in the cache can be trusted. Running requests fail; the rest start afresh."""
        for request in self.running.copy():
            self.fail(request, reason, progress)
        for request in list(self.swapped):
            self.withdraw(request)
            self.waiting.push(request)
        for request in self.waiting:
            request.forget_results_in_flight()
        self.blocks.seal()
        self.blocks.pool.unpublish_all()
        self._plan = Plan(self._limits)

    def stats(self) -> EngineStats:
        return dataclasses.replace(
            self.totals,
            running=len(self.running),
            swapped=len(self.swapped),
            waiting=len(self.requests) - len(self.running) - len(self.swapped),
            used_blocks=self.blocks.pool.size - self.blocks.pool.num_free,
            used_host_blocks=self.blocks.used_host_blocks,
        )

    def _fill(self, progress: EngineOutputs) -> None:
        """Merge the running list with the queues. `running[:served]` have had their turn; the rest may be victims."""
        served, admitting = 0, True
        while True:
            queued = self._most_urgent_queued() if admitting else None
            preemptions = self.totals.preemptions
            while served < len(self.running) and (queued is None or self.running[served].rank < queued.rank):
                self._advance(self.running[served])
                served += 1
            if queued is None:
                return
            # When running requests have just fought over blocks, there are none for a newcomer.
            admitting = preemptions == self.totals.preemptions and self._admit(queued, served, progress)

    def _advance(self, request: Request) -> None:
        """Put as many of a running request's tokens into the step as fit. For a block, others give way, or else it."""
        count = self._plan.room_for(request, request.computed)
        if not count:
            return
        row = request.row
        assert row is not None
        needs_block = request.computed + count > request.writable
        while needs_block and not self.blocks.grow(request, row, self._plan.step):
            if self._preempt_least_urgent() is request:
                return
        self._plan.add(request, row, count)
        if needs_block or count > 1:  # while it decodes, once a block is often enough
            self.blocks.publish(request, in_this_step=True)

    def _admit(self, request: Request, position: int, progress: EngineOutputs) -> bool:
        """Put a queued request at `running[position]`, if it can compute something in this step."""
        match = self._make_room(request, position)
        if match is None:
            return False
        self._queue_for(request).discard(request)
        self.running.insert(position, request)
        request.row = row = self._free_rows.pop()
        self.blocks.admit(request, row, match, self._plan.step)
        self._plan.step.admitted.append(request.admission())
        request.admissions += 1
        if request.admissions == 1:
            progress.started.append(RequestStarted(request.request_id, time.time(), match.tokens))
            self.totals.prefix_queries += request.prompt_length
            self.totals.prefix_hits += match.tokens
        return True

    def _make_room(self, request: Request, position: int) -> Match | None:
        """Preempt less urgent requests until this one fits, unless that could not be enough."""
        if request.awaits_results:
            return None
        pool, worth_it = self.blocks.pool, False
        while self._free_rows or position < len(self.running):
            match = self.blocks.match(request)
            if not self._plan.room_for(request, match.tokens):
                break
            # A little slack lets the more urgent grow without at once pushing the newcomer out again.
            shortfall = match.cost + min(position, pool.size // 100) - pool.num_free
            if self._free_rows and shortfall <= 0:
                return match
            worth_it = worth_it or self.blocks.would_free(self.running[position:], shortfall, match)
            if not worth_it:
                break
            self._preempt_least_urgent()
        return None

    def _preempt_least_urgent(self) -> Request:
        victim = self.running[-1]
        self._leave_row(victim)
        self.blocks.evict(victim, self._plan.step)
        self._queue_for(victim).push(victim)
        self.totals.preemptions += 1
        return victim

    def _leave_row(self, request: Request) -> None:
        assert request.row is not None
        self.running.remove(request)
        self._free_rows.append(request.row)
        request.row = None

    def _queue_for(self, request: Request) -> RequestQueue:
        return self.swapped if request.host_blocks else self.waiting

    def _most_urgent_queued(self) -> Request | None:
        swapped, waiting = self.swapped.peek(), self.waiting.peek()
        if swapped and waiting:
            return swapped if swapped.rank < waiting.rank else waiting
        return swapped or waiting

    def _salt(self, new: NewRequest) -> bytes | None:
        """Requests share cached blocks only if their salts are equal, and with None they share none."""
        weights = new.adapter.digest if new.adapter else b""
        if self._prefix_caching:
            return sha256(ascii((weights, new.cache_salt)).encode()).digest()
        if new.sibling_group is not None and self._limits.paged_prefill:
            return sha256(b"siblings %d %b" % (new.sibling_group, weights)).digest()
        return None
