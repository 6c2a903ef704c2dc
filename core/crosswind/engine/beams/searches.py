"""Runs each beam as a request that wants one more token, and is given it when all its siblings have reported.

A beam that goes on in several ways keeps the first, and hands the others to beams that have dropped out. Those take
over its blocks from where the two differ, so a fork costs what the beams have diverged by, not their length.
"""

import itertools
from dataclasses import dataclass, field, replace

from crosswind.backend import SamplingParams, TopLogprobs
from crosswind.engine.beams.ranking import Ranking, Trail
from crosswind.engine.messages import Failed, NewRequest, Progress, Searched
from crosswind.engine.plan import Plan
from crosswind.engine.request import Request
from crosswind.engine.scheduler import Scheduler


@dataclass(eq=False)
class _Search:
    new: NewRequest
    """What its beams are made from."""
    ranking: Ranking
    root: Request
    """The beam that has the search's own id. The others' ids are negative, and never leave the engine."""
    trails: dict[Request, Trail]
    offers: dict[Request, TopLogprobs] = field(default_factory=dict)


class Searches:
    def __init__(self, scheduler: Scheduler, max_model_len: int) -> None:
        self.by_beam: dict[int, _Search] = {}  # by request id
        self._scheduler = scheduler
        self._max_model_len = max_model_len
        self._ids = itertools.count(-1, -1)
        self._rewritten: dict[Request, int] = {}  # the position from which the executor has yet to hear of a beam

    def begin(self, new: NewRequest, adapter_slot: int) -> None:
        ranking = Ranking(new, min(new.max_tokens, self._max_model_len - len(new.prompt_token_ids)))
        offering = SamplingParams(temperature=0, logprobs=ranking.num_top)
        scoring_too = replace(offering, prompt_logprobs=new.params.prompt_logprobs)
        new = replace(new, params=offering, max_tokens=1, sibling_group=next(self._ids))
        root = self._scheduler.register(replace(new, params=scoring_too), adapter_slot)
        self.by_beam[root.request_id] = _Search(new, ranking, root, {root: Trail(0.0)})
        self._scheduler.waiting.push(root)

    def abort(self, request_id: int) -> None:
        if search := self.by_beam.get(request_id):
            self._end(search)

    def tell(self, plan: Plan) -> None:
        """A beam's row is rewritten by the step that next uses it, since until then the beam may lose the row."""
        for beam in plan.recipients:
            if (position := self._rewritten.pop(beam, None)) is not None:
                assert beam.row is not None
                index = position // self._scheduler.blocks.block_size
                plan.step.new_tokens.append((beam.row, position, beam.token_ids[position:]))
                plan.step.new_blocks.append((beam.row, index, beam.blocks[index:]))

    def advance(self, plan: Plan, progress: Progress) -> None:
        """After the scheduler has taken in the plan's result."""
        self._spread_failures(progress)
        reporters: dict[_Search, list[Request]] = {}
        for beam, offer in plan.candidates:
            if search := self.by_beam.get(beam.request_id):
                search.offers[beam] = offer
                reporters.setdefault(search, []).append(beam)
        for search, beams in reporters.items():
            if len(search.offers) == len(search.trails):
                self._choose(search, progress)
            else:  # they wait for their siblings, so they must not keep those from a row or a block
                self._scheduler.put_behind_siblings(beams)

    def recover(self, progress: Progress) -> None:
        """After a failed step. The beams of a search that was not running all report again."""
        self._spread_failures(progress)
        for search in self.by_beam.values():
            search.offers.clear()

    def _choose(self, search: _Search, progress: Progress) -> None:
        beams = list(search.trails)
        chosen = search.ranking.advance(list(search.trails.values()), [search.offers.pop(beam) for beam in beams])
        if not chosen:
            progress.searched.append(Searched(search.root.request_id, search.ranking.hypotheses()))
            self._end(search)
            return
        parents = {beams[index] for index, _ in chosen}
        dropped = [beam for beam in beams if beam not in parents]
        trails: dict[Request, Trail] = {}
        for index, trail in chosen:
            beam = parent = beams[index]
            if parent in trails:
                beam = dropped.pop() if dropped else self._new_beam(search)
                self._fork(beam, parent)
            trails[beam] = trail
        search.trails = trails
        for beam, trail in trails.items():
            assert trail.token
            self._rewritten.setdefault(beam, len(beam.token_ids))
            beam.resume_after(trail.token.token_id)

    def _new_beam(self, search: _Search) -> Request:
        beam = self._scheduler.register(replace(search.new, request_id=next(self._ids)), search.root.adapter_slot)
        beam.rank = (*search.root.rank[:2], beam.rank[1])
        beam.admissions = 1  # the search has started already
        self.by_beam[beam.request_id] = search
        return beam

    def _fork(self, heir: Request, parent: Request) -> None:
        scheduler, blocks = self._scheduler, self._scheduler.blocks
        if heir.row is not None and parent.row is not None:
            start = blocks.follow(heir, parent) * blocks.block_size
            heir.token_ids[start:] = parent.token_ids[start:]
            self._rewritten[heir] = start
            return
        # It starts afresh, and finds the parent's full blocks in the prefix cache.
        scheduler.withdraw(heir)
        if parent.row is not None:
            blocks.publish(parent, in_this_step=False)
        heir.token_ids, heir.digests = parent.token_ids[:], parent.digests.copy()
        scheduler.waiting.push(heir)

    def _spread_failures(self, progress: Progress) -> None:
        """A search fails with any of its beams, once, and under its own id."""
        searches = [self.by_beam.get(failure.request_id) for failure in progress.failed]
        failures, progress.failed = progress.failed, []
        for failure, search in zip(failures, searches, strict=True):
            if search is None:
                progress.failed.append(failure)
            elif search.root.request_id in self.by_beam:
                progress.failed.append(Failed(search.root.request_id, failure.reason))
                self._end(search)

    def _end(self, search: _Search) -> None:
        for beam in search.trails:
            del self.by_beam[beam.request_id]
            self._rewritten.pop(beam, None)
            if not beam.finished:
                self._scheduler.finish(beam)
