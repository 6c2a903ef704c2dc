"""Runs each beam as a request that wants one more token, and is given it when all its siblings have reported.

A beam that goes on in several ways keeps the first, and hands the others to beams that have dropped out. Those take
over its blocks from where the two differ, so a fork costs what the beams have diverged by, not their length.
"""

import itertools
import math
from dataclasses import dataclass, field, replace

from crosswind.backend import SamplingParams, StepResult, TopLogprobs
from crosswind.engine.amendment import Amendment
from crosswind.engine.beams.ranking import Ranking, Trail
from crosswind.engine.messages import BeamSearchResult, EngineOutputs, NewRequest
from crosswind.engine.plan import Plan
from crosswind.engine.request import Rank, Request
from crosswind.engine.scheduler import Scheduler


@dataclass(eq=False)
class _Search:
    new: NewRequest
    """What its beams are made from."""
    ranking: Ranking
    beams: list[int]
    """Request ids. The first is the search's own; the others are negative, and never leave the engine."""
    trails: dict[int, Trail]
    """Of the beams that go on, best first."""
    offers: dict[int, TopLogprobs] = field(default_factory=dict)


class Searches(Amendment):
    def __init__(self, scheduler: Scheduler, max_model_len: int) -> None:
        self._scheduler = scheduler
        self._max_model_len = max_model_len
        self._numbers = itertools.count(1)
        self._by_beam: dict[int, _Search] = {}
        self._rewritten: dict[int, int] = {}  # the position from which the executor has yet to hear of a beam
        self._offers: list[tuple[Request, TopLogprobs]] = []  # from `sift` to `follow_up`

    def begin(self, new: NewRequest, adapter_slot: int) -> None:
        ranking = Ranking(new, min(new.max_tokens, self._max_model_len - len(new.prompt_token_ids)))
        offering = SamplingParams(temperature=0, logprobs=ranking.num_top)
        scoring_too = replace(offering, prompt_logprobs=new.params.prompt_logprobs)
        new = replace(new, params=offering, max_tokens=1, sibling_group=-next(self._numbers))
        self._by_beam[new.request_id] = _Search(new, ranking, [new.request_id], {new.request_id: Trail(0.0)})
        self._scheduler.waiting.push(self._scheduler.register(replace(new, params=scoring_too), adapter_slot))

    def abort(self, request_id: int) -> None:
        if search := self._by_beam.get(request_id):
            self._end(search)

    def amend(self, plan: Plan) -> None:
        """A beam's row is rewritten by the step that next uses it, since until then the beam may lose the row."""
        if not self._rewritten:
            return
        for beam in plan.recipients:
            if (position := self._rewritten.pop(beam.request_id, None)) is not None:
                assert beam.row is not None
                index = position // self._scheduler.blocks.block_size
                plan.step.new_tokens.append((beam.row, position, beam.token_ids[position:]))
                plan.step.new_blocks.append((beam.row, index, beam.blocks[index:]))

    def sift(self, plan: Plan, result: StepResult, progress: EngineOutputs) -> StepResult:
        """The scheduler never sees a beam's draw, and so has the beam await it until its search has chosen."""
        if not self._by_beam:
            return result
        taken: set[int] = set()
        positions: dict[Request, int] = {}
        for index, beam in enumerate(plan.recipients):
            if beam.request_id in self._by_beam and not beam.finished:
                positions[beam] = positions.get(beam, beam.next_result) + 1
                if positions[beam] >= beam.prompt_length and not math.isnan(result.logprobs[index]):
                    self._offers.append((beam, result.top[index]))
                    taken.add(index)
        return plan.strike(result, taken) if taken else result

    def follow_up(self, progress: EngineOutputs) -> None:
        if not self._by_beam:
            return
        self._spread_failures(progress)
        reporters: dict[_Search, list[Request]] = {}
        for beam, offer in self._offers:
            if not beam.finished:
                search = self._by_beam[beam.request_id]
                search.offers[beam.request_id] = offer
                reporters.setdefault(search, []).append(beam)
        self._offers.clear()
        for search, beams in reporters.items():
            if len(search.offers) == len(search.trails):
                self._choose(search, progress)
            else:  # they wait for their siblings, so they must not keep those from a row or a block
                for beam in beams:
                    self._scheduler.rerank(beam, self._last_beside(beam))

    def recover(self, progress: EngineOutputs) -> None:
        """The beams of a search that was not running all report again."""
        self._spread_failures(progress)
        self._offers.clear()
        for search in self._by_beam.values():
            search.offers.clear()

    def _choose(self, search: _Search, progress: EngineOutputs) -> None:
        requests, ids = self._scheduler.requests, list(search.trails)
        chosen = search.ranking.advance(list(search.trails.values()), [search.offers.pop(beam) for beam in ids])
        if not chosen:
            progress.searched.append(BeamSearchResult(search.new.request_id, search.ranking.hypotheses()))
            self._end(search)
            return
        parents = {ids[index] for index, _ in chosen}
        dropped = [requests[beam] for beam in search.beams if beam not in parents]
        search.trails = {}
        for index, trail in chosen:
            beam = parent = requests[ids[index]]
            if parent.request_id in search.trails:
                beam = dropped.pop() if dropped else self._new_beam(search, parent)
                self._fork(beam, parent)
            search.trails[beam.request_id] = trail
        for beam in dropped:  # stop strings have left fewer ways on than there are beams
            self._scheduler.withdraw(beam)
        for request_id, trail in search.trails.items():
            assert trail.token
            beam = requests[request_id]
            self._rewritten.setdefault(request_id, len(beam.token_ids))
            beam.resume_after(trail.token.token_id)

    def _new_beam(self, search: _Search, sibling: Request) -> Request:
        beam = self._scheduler.register(replace(search.new, request_id=-next(self._numbers)), sibling.adapter_slot)
        beam.rank = self._last_beside(sibling)
        beam.admissions = 1  # the search has started already
        search.beams.append(beam.request_id)
        self._by_beam[beam.request_id] = search
        return beam

    def _last_beside(self, beam: Request) -> Rank:
        return (*beam.rank[:2], next(self._numbers))

    def _fork(self, heir: Request, parent: Request) -> None:
        scheduler, blocks = self._scheduler, self._scheduler.blocks
        if heir.row is not None and parent.row is not None:
            start = blocks.follow(heir, parent) * blocks.block_size
            heir.token_ids[start:] = parent.token_ids[start:]
            self._rewritten[heir.request_id] = start
            return
        # It starts afresh, and finds the parent's full blocks in the prefix cache.
        scheduler.withdraw(heir)
        if parent.row is not None:
            blocks.publish(parent, in_this_step=False)
        heir.token_ids, heir.digests = parent.token_ids[:], parent.digests.copy()
        scheduler.waiting.push(heir)

    def _spread_failures(self, progress: EngineOutputs) -> None:
        """A search fails with any of its beams, once, and under its own id."""
        searches = [self._by_beam.get(failure.request_id) for failure in progress.failed]
        failures, progress.failed = progress.failed, []
        for failure, search in zip(failures, searches, strict=True):
            if search is None:
                progress.failed.append(failure)
            elif search.new.request_id in self._by_beam:
                progress.failed.append(failure._replace(request_id=search.new.request_id))
                self._end(search)

    def _end(self, search: _Search) -> None:
        for request_id in search.beams:
            del self._by_beam[request_id]
            self._rewritten.pop(request_id, None)
            if beam := self._scheduler.requests.get(request_id):
                self._scheduler.finish(beam)
