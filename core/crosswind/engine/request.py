"""One sequence, as the scheduler and the block manager see it."""

import copy
from array import array

from crosswind.backend.step import Admission
from crosswind.engine.grammar import Grammar
from crosswind.engine.messages import FinishReason, NewRequest

Rank = tuple[int, int, int]
"""Priority, arrival, and a beam's place within its search. Lower is more urgent, and no two are equal."""


class Request:
    """A request has `length` tokens, of which `computed` are in the cache. A step closes the gap.

    The counts advance when a step is scheduled, not when it ends, so `length` may include a token that is still on
    the device, and that `token_ids` lacks.
    """

    def __init__(self, new: NewRequest, rank: Rank, max_model_len: int, salt: bytes | None, adapter_slot: int) -> None:
        self.request_id = new.request_id
        self.params = new.params
        self.seed = new.seed
        self.stop_token_ids = frozenset(new.stop_token_ids)
        self.rank = rank
        self.adapter_slot = adapter_slot
        self.guided = new.constraint is not None or bool(new.params.logits_processors)
        self.token_ids = array("I", new.prompt_token_ids)  # unsigned, which fills three times as fast
        self.prompt_length = self.length = len(self.token_ids)
        self.max_length = min(self.prompt_length + new.max_tokens, max_model_len)
        self.computed = 0

        # The logits at a position give the token after it. Those before `next_logit` have been asked for or are not
        # wanted, and the results of those before `next_result` have come.
        self.next_logit = self.next_result = self.prompt_length - 1 if new.params.prompt_logprobs is None else 0

        self.grammar: Grammar | None = None
        self.heard = self.prompt_length  # the grammar has moved past the tokens before this

        self.admissions = 0
        self.finished = False
        self.row: int | None = None
        self.blocks: list[int] = []
        self.writable = 0  # it may compute up to here without asking the block manager
        self.host_blocks: list[int] = []
        self.salt = salt  # starts the hash chain; None keeps the request out of the prefix cache
        self.digests: list[bytes] = []
        self.published = 0  # blocks offered to the prefix cache

    @property
    def awaits_results(self) -> bool:
        return self.next_result < self.next_logit

    def admission(self) -> Admission:
        assert self.row is not None
        stops = tuple(self.stop_token_ids)
        return Admission(
            self.row, self.token_ids[:], self.prompt_length, self.params, self.seed, stops, self.adapter_slot
        )

    def append(self, token_id: int) -> FinishReason | None:
        self.token_ids.append(token_id)
        if token_id in self.stop_token_ids:
            return "stop"
        return "length" if len(self.token_ids) == self.max_length else None

    def resume_after(self, token_id: int) -> None:
        """A beam is given the token that it awaited, and wants one more."""
        self.token_ids.append(token_id)
        self.length = len(self.token_ids)
        self.max_length = self.length + 1
        self.next_logit = self.next_result = self.length - 1

    def stretch(self, count: int) -> None:
        """Its step in flight computes so many drafts more, or fewer if negative, and draws after each."""
        self.computed += count
        self.next_logit += count
        self.length += count

    def forget_results_in_flight(self) -> None:
        self.length, self.next_logit = len(self.token_ids), self.next_result

    def successor(self) -> "Request":
        """The same request, but outside the prefix cache. This one ends, so its results in flight are dropped."""
        successor = copy.copy(self)
        successor.salt = None
        successor.forget_results_in_flight()
        self.finished = True
        return successor
