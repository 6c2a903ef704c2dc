"""Proposes with a smaller model. It has its own executor, with the target's rows and first block table."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from crosswind.backend import NO_ADAPTER, Executor, Step, StepResult
from crosswind.engine.request import Request
from crosswind.engine.scheduler import Scheduler
from crosswind.engine.speculation.acceptance import AcceptanceRate
from crosswind.engine.speculation.decoder import Proposer


@dataclass(slots=True)
class _DraftState:
    """A request's estimated acceptance rate, and how much of the request the draft model's executor has."""

    acceptance_rate: AcceptanceRate
    num_admissions: int = 0
    num_tokens: int = 0
    num_computed_tokens: int = 0


class DraftModelProposer(Proposer):
    """It samples with the target's seeds, so the two models agree as often as their logits allow.

    It runs only for the requests that get drafts, and first computes the tokens that they have gained since its last
    run. So it costs nothing for the other requests, and needs no swaps and no block copies.
    """

    needs_last_token = True

    def __init__(self, executor: Executor[Any], relative_size: float, scheduler: Scheduler) -> None:
        self._executor = executor
        self._relative_size = relative_size
        self._block_manager = scheduler.block_manager
        self._max_num_batched_tokens = scheduler.config.max_num_batched_tokens
        self._states: WeakKeyDictionary[Request, _DraftState] = WeakKeyDictionary()
        self._block_hashes: dict[int, bytes] = {}  # of each full block in the draft model's KV cache

    def num_useful_drafts(self, request: Request, limit: int, cost: float) -> int:
        if request not in self._states:
            self._states[request] = _DraftState(AcceptanceRate(self._relative_size))
        return self._states[request].acceptance_rate.num_useful_drafts(limit, cost)

    def propose(self, counts: dict[Request, int]) -> dict[Request, list[int]]:
        """The first step catches up with the target. A request that needs more than one step gets its drafts later."""
        first, budget = Step(), self._max_num_batched_tokens
        drafts: dict[Request, list[int]] = {}
        written: set[int] = set()
        for request, count in counts.items():
            if budget and (num_tokens := self._catch_up(request, count, budget, first, written)):
                budget -= num_tokens
                if first.logit_counts[-1]:
                    drafts[request] = []
        num_steps = max((counts[request] for request in drafts), default=1)
        batches = [[request for request in drafts if counts[request] > depth] for depth in range(num_steps)]
        steps = [first, *(_decode_step(batches[depth], depth) for depth in range(1, num_steps))]
        for requests, result in zip(batches, self._run(steps), strict=True):
            for request, token_id in zip(requests, result.token_ids, strict=True):
                drafts[request].append(token_id)
        return drafts

    def record_acceptance(self, request: Request, num_drafts: int, num_accepted: int) -> None:
        state = self._states[request]
        state.num_computed_tokens += min(num_accepted, num_drafts - 1)  # the last draft was sampled, but not computed
        state.acceptance_rate.record(num_drafts, num_accepted)

    def reset(self) -> None:
        self._block_hashes.clear()

    def close(self) -> None:
        self._executor.close()

    def _catch_up(self, request: Request, num_drafts: int, budget: int, step: Step, written: set[int]) -> int:
        """Schedule the tokens that the draft model's KV cache lacks, at most `budget`, and return how many.

        `written` has the blocks that the step writes. A request that would write one again waits for the next step.
        """
        state, length, size = self._states[request], request.num_known_tokens, self._block_manager.block_size
        start = state.num_computed_tokens if state.num_admissions == request.num_admissions else 0
        table, hashes = self._block_manager.tables[request][0].blocks, request.block_hashes
        for index in range(start // size, min(len(hashes), (length - 1) // size)):
            if self._block_hashes.get(table[index]) != hashes[index]:
                break
            start = (index + 1) * size
        end = min(length, start + budget)
        last_written = end + num_drafts - 2 if end == length else end - 1
        blocks = table[start // size : last_written // size + 1]
        if not written.isdisjoint(blocks):
            return 0
        written.update(blocks)
        for index, block in enumerate(blocks, start // size):
            if index < min(len(hashes), end // size):
                self._block_hashes[block] = hashes[index]
            else:
                self._block_hashes.pop(block, None)
        self._update_row(request, state, step)
        state.num_computed_tokens = end
        step.starts.append(start)
        step.q_lens.append(end - start)
        step.logit_counts.append(int(end == length))
        return end - start

    def _update_row(self, request: Request, state: _DraftState, step: Step) -> None:
        """Add the request's row to the step, with the tokens and blocks that the executor does not have yet."""
        assert request.row is not None
        step.rows.append(request.row)
        if state.num_admissions != request.num_admissions:
            admission = request.to_admission()
            admission.params = copy.copy(admission.params)
            admission.params.logprobs = admission.params.prompt_logprobs = None
            admission.adapter_slot, admission.media = NO_ADAPTER, ()
            step.admitted.append(admission)
            state.num_admissions, state.num_tokens = request.num_admissions, 0
        else:
            step.new_tokens.append((request.row, state.num_tokens, request.get_token_ids(state.num_tokens)))
        self._block_manager.tables[request][0].send(state.num_tokens, step)
        state.num_tokens = request.num_known_tokens

    def _run(self, steps: list[Step]) -> Iterator[StepResult]:
        """Two steps are in flight, since each finds the previous step's tokens on the device."""
        previous = self._executor.submit(steps[0])
        for step in steps[1:]:
            following = self._executor.submit(step)
            yield previous.result()
            previous = following
        yield previous.result()


def _decode_step(requests: list[Request], depth: int) -> Step:
    rows = [request.row for request in requests if request.row is not None]
    starts = [request.num_known_tokens + depth - 1 for request in requests]
    return Step(rows, starts, [1] * len(rows), [1] * len(rows))
