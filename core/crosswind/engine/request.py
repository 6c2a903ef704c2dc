"""One sequence, as the scheduler and the block manager see it."""

import itertools
from array import array
from dataclasses import replace
from functools import lru_cache
from hashlib import sha256

from crosswind.backend.media import MediaItem
from crosswind.backend.step import Admission
from crosswind.engine.grammar import Grammar
from crosswind.engine.messages import FinishReason, NewRequest
from crosswind.engine.scheduler_config import SchedulerConfig

SortKey = tuple[int, ...]
"""Priority, then order of arrival. The lowest key is served first, and no two requests have the same key."""


class SharedPrompt:
    """Everything large that the choices or beams of one prompt have in common. It is converted and hashed once."""

    __slots__ = (
        "__weakref__",
        "block_hashes",
        "hash_seed",
        "media",
        "media_hashes",
        "stop_token_ids",
        "stop_token_set",
        "token_ids",
    )

    def __init__(self, new: NewRequest, config: SchedulerConfig) -> None:
        self.token_ids = array("I", new.prompt_token_ids)  # an unsigned array fills three times as fast as a signed one
        self.media = _salted(new.media, new.cache_salt) if new.cache_salt else new.media
        self.stop_token_ids = tuple(new.stop_token_ids)
        self.stop_token_set = _to_set(self.stop_token_ids)
        self.hash_seed = _hash_seed(new, config)
        self.block_hashes: list[bytes] = []
        self.media_hashes = _hash_media(self.hash_seed, self.token_ids, self.media) if self.hash_seed else {}


class Request:
    """A request has `num_tokens` tokens, and the KV cache holds `num_computed_tokens` of them. Steps compute the rest.

    Both counts advance when a step is scheduled, not when it ends. So `num_tokens` may include a sampled token that is
    still on the device, and not yet in `output_token_ids`.
    """

    _arrivals = itertools.count()

    def __init__(self, new: NewRequest, prompt: SharedPrompt, config: SchedulerConfig, adapter_slot: int) -> None:
        self.request_id = new.request_id
        self.params = new.params
        self.seed = new.seed
        self.stop_token_ids = prompt.stop_token_set
        self.sort_key: SortKey = (new.priority if config.priority_scheduling else 0, next(self._arrivals))
        self.adapter_slot = adapter_slot
        self.streamed = new.streamed
        self.prompt = prompt
        self.output_token_ids = array("I")
        self.num_prompt_tokens = self.num_tokens = len(prompt.token_ids)
        self.max_num_tokens = min(self.num_prompt_tokens + new.max_tokens, config.max_model_len)
        self.num_computed_tokens = 0

        # The logits at a position give the token after it. These are the first position whose logits must still be
        # scheduled, and the first position whose result has not arrived.
        self.next_logit = self.next_result = self.num_prompt_tokens - 1 if new.params.prompt_logprobs is None else 0

        self.guided = new.constraint is not None or bool(new.params.logits_processors)
        self.grammar: Grammar | None = None
        self.grammar_position = 0  # how many output tokens the grammar has consumed
        self.paused = False  # it keeps its row and blocks, but is not scheduled until its next mask is ready

        self.num_admissions = 0
        self.finished = False
        self.row: int | None = None  # in the executor's tables, while the request is running

        self.num_writable_tokens = 0  # computing more tokens than this needs `BlockManager.allocate_slots`
        self.hash_seed = prompt.hash_seed
        self.block_hashes = prompt.block_hashes  # copied before a block with output tokens is hashed
        self.num_cached_blocks = 0
        self.cached_media_end = 0  # the media items that end by this position have been added to the prefix cache

    @property
    def num_known_tokens(self) -> int:
        """`num_tokens` without those that are still on the device."""
        return self.num_prompt_tokens + len(self.output_token_ids)

    def get_token_ids(self, start: int = 0, end: int | None = None) -> "array[int]":
        """A copy of a slice of the prompt and the output together."""
        offset = self.num_prompt_tokens
        output = self.output_token_ids[max(start - offset, 0) : None if end is None else max(end - offset, 0)]
        return self.prompt.token_ids[start:end] + output

    def to_admission(self) -> Admission:
        assert self.row is not None
        token_ids, stops = self.prompt.token_ids + self.output_token_ids, self.prompt.stop_token_ids
        admitted = Admission(
            self.row, token_ids, self.num_prompt_tokens, self.params, self.seed, stops, self.adapter_slot
        )
        if media := self.prompt.media:  # the pixels under cached tokens need not travel to the workers
            admitted.media = [
                each if each.end > self.num_computed_tokens else replace(each, arrays={}) for each in media
            ]
        return admitted

    def append_token(self, token_id: int) -> FinishReason | None:
        self.output_token_ids.append(token_id)
        if token_id in self.stop_token_ids:
            return "stop"
        return "length" if self.num_prompt_tokens + len(self.output_token_ids) == self.max_num_tokens else None

    def discard_results_in_flight(self) -> None:
        self.num_tokens, self.next_logit = self.num_known_tokens, self.next_result


def _hash_seed(new: NewRequest, config: SchedulerConfig) -> bytes | None:
    """The parent hash of the first block. Only requests with equal seeds share blocks, and None shares none."""
    weights = new.adapter.digest if new.adapter else b""
    if config.prefix_caching:
        return _hash_salt(weights, new.cache_salt)
    if new.sibling_group is not None and config.paged_prefill:
        return sha256(b"siblings %d %b" % (new.sibling_group, weights)).digest()
    return None


def _hash_media(prefix_hash: bytes, token_ids: "array[int]", media: tuple[MediaItem, ...]) -> dict[int, bytes]:
    """For each item's end, the hash of the prompt up to there. With it, a cache hit can end inside a block."""
    hashes, start = {}, 0
    for item in media:
        header = b"media %b %b %16d" % (prefix_hash, item.digest, item.start)
        prefix_hash = hashes[item.end] = sha256(header + token_ids[start : item.end].tobytes()).digest()
        start = item.end
    return hashes


def _salted(media: tuple[MediaItem, ...], cache_salt: str) -> tuple[MediaItem, ...]:
    """The executor keeps an image's embeddings by its digest. As with blocks, only equal salts may share them."""
    return tuple(replace(item, digest=sha256(_hash_salt(b"", cache_salt) + item.digest).digest()) for item in media)


# The prompts of one call arrive one after another, with the same salt and stop tokens, which may be large.
@lru_cache(maxsize=1)
def _hash_salt(weights: bytes, cache_salt: str | None) -> bytes:
    return sha256(ascii((weights, cache_salt)).encode()).digest()


@lru_cache(maxsize=1)
def _to_set(stop_token_ids: tuple[int, ...]) -> frozenset[int]:
    return frozenset(stop_token_ids)
