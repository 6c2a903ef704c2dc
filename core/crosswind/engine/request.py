"""One sequence, as the scheduler and the block manager see it."""

import itertools
from array import array
from hashlib import sha256

from crosswind.backend.step import Admission
from crosswind.engine.grammar import Grammar
from crosswind.engine.messages import FinishReason, NewRequest
from crosswind.engine.scheduler_config import SchedulerConfig

SortKey = tuple[int, ...]
"""Priority, then order of arrival. The lowest key is served first, and no two requests have the same key."""


class Request:
    """A request has `num_tokens` tokens, and the KV cache holds `num_computed_tokens` of them. Steps compute the rest.

    Both counts advance when a step is scheduled, not when it ends. So `num_tokens` may include a sampled token that is
    still on the device, and not yet in `token_ids`.
    """

    _arrivals = itertools.count()

    def __init__(self, new: NewRequest, config: SchedulerConfig, adapter_slot: int) -> None:
        self.request_id = new.request_id
        self.params = new.params
        self.seed = new.seed
        self.stop_token_ids = frozenset(new.stop_token_ids)
        self.sort_key: SortKey = (new.priority if config.priority_scheduling else 0, next(self._arrivals))
        self.adapter_slot = adapter_slot
        self.token_ids = array("I", new.prompt_token_ids)  # an unsigned array fills three times as fast as a signed one
        self.num_prompt_tokens = self.num_tokens = len(self.token_ids)
        self.max_num_tokens = min(self.num_prompt_tokens + new.max_tokens, config.max_model_len)
        self.num_computed_tokens = 0

        # The logits at a position give the token after it. These are the first position whose logits must still be
        # scheduled, and the first position whose result has not arrived.
        self.next_logit = self.next_result = self.num_prompt_tokens - 1 if new.params.prompt_logprobs is None else 0

        self.guided = new.constraint is not None or bool(new.params.logits_processors)
        self.grammar: Grammar | None = None
        self.grammar_position = self.num_prompt_tokens  # the first token that the grammar has not consumed

        self.num_admissions = 0
        self.finished = False
        self.row: int | None = None  # in the executor's tables, while the request is running

        self.block_table: list[int] = []
        self.num_writable_tokens = 0  # computing more tokens than this needs `BlockManager.append_slots`
        self.hash_seed = _hash_seed(new, config)
        self.block_hashes: list[bytes] = []
        self.num_cached_blocks = 0

    def to_admission(self) -> Admission:
        assert self.row is not None
        stops = tuple(self.stop_token_ids)
        return Admission(
            self.row, self.token_ids[:], self.num_prompt_tokens, self.params, self.seed, stops, self.adapter_slot
        )

    def append_token(self, token_id: int) -> FinishReason | None:
        self.token_ids.append(token_id)
        if token_id in self.stop_token_ids:
            return "stop"
        return "length" if len(self.token_ids) == self.max_num_tokens else None

    def discard_results_in_flight(self) -> None:
        self.num_tokens, self.next_logit = len(self.token_ids), self.next_result


def _hash_seed(new: NewRequest, config: SchedulerConfig) -> bytes | None:
    """The parent hash of the first block. Only requests with equal seeds share blocks, and None shares none."""
    weights = new.adapter.digest if new.adapter else b""
    if config.prefix_caching:
        return sha256(ascii((weights, new.cache_salt)).encode()).digest()
    if new.sibling_group is not None and config.paged_prefill:
        return sha256(b"siblings %d %b" % (new.sibling_group, weights)).digest()
    return None
