"""Drafts by a smaller model, on an executor of its own that uses the same rows and block ids as the target's."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from crosswind.backend import NO_ADAPTER, Executor, Step, StepResult
from crosswind.engine.block_manager import BlockManager
from crosswind.engine.request import Request

FIRST_CHANCE = 0.8
LEARNING_RATE = 0.1
RECOVERY_RATE = 0.005  # while a request rests, its chance drifts back, so that it tries again every few dozen tokens
GREATEST_COST = 0.5  # a draft model of any size gets a try


@dataclass(slots=True)
class _Shadow:
    """A request as the draft's executor knows it."""

    chance: float = FIRST_CHANCE
    """That its next draft is accepted."""
    admissions: int = 0
    tokens: int = 0
    blocks: int = 0
    computed: int = 0


class DraftModel:
    """A `Drafter` that draws with the target's seeds, so the two agree as often as their logits allow.

    It runs only for the requests that speculate, and first computes what they have gained since. So it costs nothing
    while they rest, and needs no swaps and no copies.
    """

    needs_last_token = True

    def __init__(self, executor: Executor[Any], relative_size: float, blocks: BlockManager, max_tokens: int) -> None:
        self._executor = executor
        self._cost = min(relative_size, GREATEST_COST)
        self._block_size = blocks.block_size
        self._max_tokens = max_tokens
        self._shadows: WeakKeyDictionary[Request, _Shadow] = WeakKeyDictionary()
        self._contents: dict[int, bytes] = {}  # the digest of each full block of the draft's cache

    def worth_drafting(self, request: Request, most: int, price: float) -> int:
        shadow = self._shadows.get(request) or self._shadows.setdefault(request, _Shadow())
        count = 0
        while count < most and shadow.chance ** (count + 1) > price + self._cost:
            count += 1
        if not count:
            shadow.chance += (1 - shadow.chance) * RECOVERY_RATE
        return count

    def draft(self, counts: dict[Request, int]) -> dict[Request, list[int]]:
        """The first step catches up. A request that is too far behind for one step drafts later."""
        first, room = Step(), self._max_tokens
        drafts: dict[Request, list[int]] = {}
        for request, count in counts.items():
            if room:
                room -= self._catch_up(request, count, room, first)
                if first.logit_counts[-1]:
                    drafts[request] = []
        most = max((counts[request] for request in drafts), default=1)
        rounds = [[request for request in drafts if counts[request] > depth] for depth in range(most)]
        steps = [first, *(_decoding_step(rounds[depth], depth) for depth in range(1, most))]
        for requests, result in zip(rounds, self._run(steps), strict=True):
            for request, token_id in zip(requests, result.token_ids, strict=True):
                drafts[request].append(token_id)
        return drafts

    def learn(self, request: Request, drafted: int, accepted: int) -> None:
        shadow = self._shadows[request]
        shadow.computed += min(accepted, drafted - 1)  # the last draft was drawn, but never computed
        for right in [True] * accepted + [False] * (accepted < drafted):
            shadow.chance += (right - shadow.chance) * LEARNING_RATE

    def forget(self) -> None:
        self._contents.clear()

    def close(self) -> None:
        self._executor.close()

    def _catch_up(self, request: Request, count: int, room: int, step: Step) -> int:
        """Add the tokens that the draft's cache lacks, up to `room`, and return how many."""
        shadow, length, size = self._shadows[request], len(request.token_ids), self._block_size
        row = self._tell(request, shadow, step)
        start, digests = shadow.computed, request.digests
        for index in range(start // size, min(len(digests), (length - 1) // size)):
            if self._contents.get(request.blocks[index]) != digests[index]:
                break
            start = (index + 1) * size
        shadow.computed = end = min(length, start + room)
        last_written = end + count - 2 if end == length else end - 1
        for index in range(start // size, last_written // size + 1):
            if index < min(len(digests), end // size):
                self._contents[request.blocks[index]] = digests[index]
            else:
                self._contents.pop(request.blocks[index], None)
        step.rows.append(row)
        step.starts.append(start)
        step.q_lens.append(end - start)
        step.logit_counts.append(int(end == length))
        return end - start

    def _tell(self, request: Request, shadow: _Shadow, step: Step) -> int:
        """Bring the request's row up to date, and return it."""
        row = request.row
        assert row is not None
        if shadow.admissions != request.admissions:
            admission = request.admission()
            admission.params = copy.copy(admission.params)
            admission.params.logprobs = admission.params.prompt_logprobs = None
            admission.adapter_slot = NO_ADAPTER
            step.admitted.append(admission)
            shadow.admissions, shadow.blocks, shadow.computed = request.admissions, 0, 0
        else:
            step.new_tokens.append((row, shadow.tokens, request.token_ids[shadow.tokens :]))
        if shadow.blocks < len(request.blocks):
            step.new_blocks.append((row, shadow.blocks, request.blocks[shadow.blocks :]))
        shadow.tokens, shadow.blocks = len(request.token_ids), len(request.blocks)
        return row

    def _run(self, steps: list[Step]) -> Iterator[StepResult]:
        """With two in flight: each step finds the last one's tokens on the device."""
        previous = self._executor.submit(steps[0])
        for step in steps[1:]:
            following = self._executor.submit(step)
            yield previous.result()
            previous = following
        yield previous.result()


def _decoding_step(requests: list[Request], depth: int) -> Step:
    rows = [request.row for request in requests if request.row is not None]
    starts = [len(request.token_ids) + depth - 1 for request in requests]
    return Step(rows, starts, [1] * len(rows), [1] * len(rows))
