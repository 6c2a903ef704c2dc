"""Runs each beam as a request for one more token. When all beams have their logprobs, the scorer picks the tokens.

A beam with several surviving candidates continues with the best one, and is forked into dropped beams for the others.
A fork replaces only the blocks in which the two beams differ, so the device never copies their common prefix.
"""

import itertools
import math
from dataclasses import dataclass, field, replace
from functools import lru_cache
from operator import attrgetter

from crosswind.backend import SamplingParams, StepResult, TopLogprobs
from crosswind.engine.beams.scorer import BeamNode, BeamScorer
from crosswind.engine.messages import BeamSearchResult, EngineOutputs, NewRequest
from crosswind.engine.request import Request, SharedPrompt
from crosswind.engine.scheduler import Scheduler
from crosswind.engine.scheduler_output import SchedulerOutput
from crosswind.engine.step_callback import StepCallback

RESULT_TOKENS_PER_STEP = 8192  # the front end takes up to 5 µs for each, and its other clients wait meanwhile


@dataclass(eq=False)
class _BeamSearch:
    template: NewRequest
    """New beams are made from this. Its id is the search's own, which is also that of the first beam."""
    scorer: BeamScorer
    beam_ids: list[int]
    """Request ids. All but the first are negative, and never leave the engine."""
    nodes: dict[int, BeamNode]
    """The output of each beam that continues, best first."""
    top_logprobs: dict[int, TopLogprobs] = field(default_factory=dict)


class BeamSearchManager(StepCallback):
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._counter = itertools.count(1)
        self._searches: dict[int, _BeamSearch] = {}  # by the id of each beam
        self._stale_from: dict[int, int] = {}  # the position from which the executor's copy of a beam is out of date
        self._results: list[tuple[Request, TopLogprobs]] = []  # passed from `filter_result` to `after_update`
        self.unreported: dict[int, BeamScorer] = {}  # of finished searches, by id

    def add(self, new: NewRequest, adapter_slot: int) -> None:
        config = self._scheduler.config
        prompt = SharedPrompt(replace(new, sibling_group=-next(self._counter)), config)
        scorer = BeamScorer(new, prompt, min(new.max_tokens, config.max_model_len - len(prompt.token_ids)))
        template = replace(new, prompt_token_ids=[], params=_beam_params(scorer.num_logprobs, None), max_tokens=1)
        template.streamed = False  # a search yields nothing before its end
        first = replace(template, params=_beam_params(scorer.num_logprobs, new.params.prompt_logprobs))
        self._searches[new.request_id] = _BeamSearch(template, scorer, [new.request_id], {new.request_id: BeamNode(0)})
        self._scheduler.add(Request(first, prompt, config, adapter_slot))

    def abort(self, request_id: int) -> None:
        self.unreported.pop(request_id, None)
        if search := self._searches.get(request_id):
            self._finish(search)

    def report(self, outputs: EngineOutputs) -> None:
        """Send a bounded part of the finished searches' hypotheses. The searches take turns."""
        budget = RESULT_TOKENS_PER_STEP
        while self.unreported and budget > 0:
            result = BeamSearchResult(next(iter(self.unreported)), [])
            scorer = self.unreported.pop(result.request_id)
            while scorer.has_hypotheses and budget > 0:
                result.hypotheses.append(scorer.pop_hypothesis())
                budget -= len(result.hypotheses[-1].tokens)
            if scorer.has_hypotheses:
                self.unreported[result.request_id] = scorer
            (outputs.partial_beam_results if scorer.has_hypotheses else outputs.beam_results).append(result)

    def before_submit(self, scheduled: SchedulerOutput) -> None:
        """A beam's row is updated by the next step that uses it, because until then the beam may lose the row."""
        if not self._stale_from:
            return
        for beam in scheduled.recipients:
            if (position := self._stale_from.pop(beam.request_id, None)) is not None:
                assert beam.row is not None
                scheduled.step.new_tokens.append((beam.row, position, beam.get_token_ids(position)))
                for table in self._scheduler.block_manager.tables[beam]:
                    table.send(position, scheduled.step)

    def filter_result(self, scheduled: SchedulerOutput, result: StepResult, outputs: EngineOutputs) -> StepResult:
        """Hide each beam's sampled token from the scheduler, which then leaves the beam waiting for its result."""
        if not self._searches:
            return result
        hidden: set[int] = set()
        positions: dict[Request, int] = {}
        for index, beam in enumerate(scheduled.recipients):
            if beam.request_id in self._searches and not beam.finished:
                positions[beam] = positions.get(beam, beam.next_result) + 1
                if positions[beam] >= beam.num_prompt_tokens and not math.isnan(result.logprobs[index]):
                    self._results.append((beam, result.top[index]))
                    hidden.add(index)
        return scheduled.drop_results(result, hidden) if hidden else result

    def after_update(self, outputs: EngineOutputs) -> None:
        if not self._searches:
            return
        self._propagate_failures(outputs)
        reported: dict[_BeamSearch, list[Request]] = {}
        for beam, top in self._results:
            if not beam.finished:
                search = self._searches[beam.request_id]
                search.top_logprobs[beam.request_id] = top
                reported.setdefault(search, []).append(beam)
        self._results.clear()
        for search, beams in reported.items():
            if len(search.top_logprobs) == len(search.nodes):
                self._advance(search)
            else:
                self._move_behind_siblings(beams)

    def after_failure(self, outputs: EngineOutputs) -> None:
        """A search that was not running survives, and all its beams compute their logprobs again."""
        self._propagate_failures(outputs)
        self._results.clear()
        for search in self._searches.values():
            search.top_logprobs.clear()

    def _move_behind_siblings(self, beams: list[Request]) -> None:
        """These beams wait for their siblings, so the siblings must be able to preempt them."""
        for beam in beams:
            self._scheduler.waiting.discard(beam)
            beam.sort_key = (*beam.sort_key[:2], next(self._counter))
            if beam.row is None:
                self._scheduler.add(beam)
        self._scheduler.running.sort(key=attrgetter("sort_key"))

    def _advance(self, search: _BeamSearch) -> None:
        requests, ids = self._scheduler.requests, list(search.nodes)
        chosen = search.scorer.step(list(search.nodes.values()), [search.top_logprobs.pop(each) for each in ids])
        self._scheduler.totals.generated_tokens += len(ids)
        if not chosen:
            self.unreported[search.template.request_id] = search.scorer
            self._finish(search)
            return
        parent_ids = {ids[index] for index, _ in chosen}
        dropped = [requests[beam_id] for beam_id in search.beam_ids if beam_id not in parent_ids]
        search.nodes = {}
        for index, node in chosen:
            beam = parent = requests[ids[index]]
            if parent.request_id in search.nodes:
                beam = dropped.pop() if dropped else self._new_beam(search, parent)
                self._fork(parent, beam)
            search.nodes[beam.request_id] = node
        for beam in dropped:  # stop strings have left fewer candidates than there are beams
            self._scheduler.free(beam)
        for beam_id, node in search.nodes.items():
            assert node.token
            beam = requests[beam_id]
            beam.next_logit = beam.next_result = position = beam.num_known_tokens
            self._stale_from.setdefault(beam_id, position)
            beam.output_token_ids.append(node.token.token_id)
            beam.num_tokens, beam.max_num_tokens = position + 1, position + 2

    def _new_beam(self, search: _BeamSearch, sibling: Request) -> Request:
        number = next(self._counter)
        new = replace(search.template, request_id=-number)
        beam = Request(new, sibling.prompt, self._scheduler.config, sibling.adapter_slot)
        beam.sort_key = (*sibling.sort_key[:2], number)
        beam.num_admissions = 1  # the search has already been reported as started
        search.beam_ids.append(beam.request_id)
        self._searches[beam.request_id] = search
        return beam

    def _fork(self, parent: Request, child: Request) -> None:
        scheduler, block_manager = self._scheduler, self._scheduler.block_manager
        if child.row is not None and parent.row is not None:
            self._share_blocks(parent, child)
            self._stale_from[child.request_id] = child.num_prompt_tokens
        else:  # the child is admitted anew, and finds the parent's full blocks in the prefix cache
            scheduler.free(child)
            if parent.row is not None:
                block_manager.cache_blocks(parent, in_this_step=False)
            scheduler.add(child)
        child.output_token_ids, child.block_hashes = parent.output_token_ids[:], parent.block_hashes.copy()

    def _share_blocks(self, parent: Request, child: Request) -> None:
        """Give the child the parent's blocks in place of its own, from where their outputs differ."""
        block_manager = self._scheduler.block_manager
        for beam in (parent, child):
            block_manager.free_skipped_blocks(beam)  # so that their tables start at the same block
            beam.num_writable_tokens = beam.num_computed_tokens  # so that the next token causes a copy-on-write
        for source, table in zip(block_manager.tables[parent], block_manager.tables[child], strict=True):
            first, common = max(table.start, child.num_prompt_tokens // table.block_size), len(table.blocks)
            while common > first and table.blocks[common - 1] != source.blocks[common - 1]:
                common -= 1
            table.pool.touch(source.blocks[common:])
            table.pool.free(table.blocks[common:])
            table.blocks[common:] = source.blocks[common:]
        child.num_cached_blocks = min(child.num_cached_blocks, parent.num_cached_blocks)

    def _propagate_failures(self, outputs: EngineOutputs) -> None:
        """If any beam fails, its search fails. That is reported once, under the search's own id."""
        searches = [self._searches.get(failure.request_id) for failure in outputs.failed]
        failures, outputs.failed = outputs.failed, []
        for failure, search in zip(failures, searches, strict=True):
            if search is None:
                outputs.failed.append(failure)
            elif search.template.request_id in self._searches:
                outputs.failed.append(failure._replace(request_id=search.template.request_id))
                self._finish(search)

    def _finish(self, search: _BeamSearch) -> None:
        for beam_id in search.beam_ids:
            del self._searches[beam_id]
            self._stale_from.pop(beam_id, None)
            if beam := self._scheduler.requests.get(beam_id):
                self._scheduler.finish(beam)


@lru_cache(maxsize=2)  # the searches of one call share these, and they are slow to check
def _beam_params(logprobs: int, prompt_logprobs: int | None) -> SamplingParams:
    return SamplingParams(temperature=0, logprobs=logprobs, prompt_logprobs=prompt_logprobs)
