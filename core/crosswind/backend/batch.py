"""The arguments and results of `forward_tensor` and `sample`.

Shapes: B sequences, T new tokens in all, S rows of logits. `Array` is the backend's own kind of tensor.
"""

from collections.abc import Callable, MutableSequence, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from crosswind.backend.media import MediaChunk
from crosswind.backend.step import Masks, Processor, StepResult, TopLogprobs

Array = TypeVar("Array")
Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.float32]


@dataclass(slots=True)
class Layout:
    """Where a batch's tokens stand in their sequences and in the cache. The host knows all of it exactly."""

    q_lens: Ints
    """[B] new tokens of each sequence."""
    input_lengths: Ints
    """[B] each sequence's whole context, the new tokens included."""
    block_tables: Ints
    """[B, blocks of the longest]. Entries past a sequence's end are valid ids with no meaning."""
    sequence_indices: Ints
    """[T] the sequence that each token belongs to."""
    position_ids: Ints
    """[T]"""
    slots: Ints
    """[T] where each token's key and value go: block id * block size + offset."""
    lm_head_indices: Ints
    """[S] the tokens whose logits are wanted, ascending. May be empty."""
    adapter_slots: Ints | None = None
    """[T] int32: each token's adapter, or `NO_ADAPTER`. None if no token has one."""
    _: KW_ONLY
    other_groups: "Sequence[Layout]" = ()
    """This is the layout of the first of `Setup.cache_groups`, and these are the others', with their tables and slots.

    Empty if they would all equal this one. A state group's tables are [B, 1], and its `slots` are each token's slot.
    """
    draft_counts: Ints | None = None
    """[B], as in `Step`. None if all are 0."""
    media: Sequence[MediaChunk] = ()
    """The tokens whose embeddings are replaced."""
    rope_rows: Ints | None = None
    """[T] each token's row of the RoPE table, under M-RoPE. None if they all equal `position_ids`."""
    mrope_positions: Ints | None = None
    """[image tokens, 3]: the positions on each axis that the table's rows from `max_model_len` on must hold."""

    @classmethod
    def build(cls, starts: Ints, q_lens: Ints, logit_counts: Ints, block_tables: Ints, block_size: int) -> "Layout":
        """Lay out sequences that have `starts` tokens cached, with logits for the last `logit_counts` new ones."""
        input_lengths = starts + q_lens
        sequences = np.arange(len(q_lens)).repeat(q_lens)
        positions = np.arange(len(sequences)) + (input_lengths - q_lens.cumsum())[sequences]
        blocks, offsets = np.divmod(positions, block_size)
        slots = block_tables[sequences, blocks] * block_size + offsets
        (wanted,) = (positions >= (input_lengths - logit_counts)[sequences]).nonzero()
        return cls(q_lens, input_lengths, block_tables, sequences, positions, slots, wanted)


@dataclass(slots=True)
class Batch(Generic[Array]):
    """A flat, unpadded batch on the device. The first ten fields have MindIE's names and meaning."""

    input_ids: Array
    """[T] int64"""
    position_ids: Array
    """[T] int64"""
    is_prefill: bool
    """False when every sequence adds one token to a context that it already has."""
    kv_cache: Any
    """`CacheEngine.kv_cache`, written in place."""
    block_tables: Array
    """[B, blocks of the longest] int32"""
    slots: Array
    """[T] int64"""
    input_lengths: Array
    """[B] int32"""
    max_seq_len: int
    lm_head_indices: Array | None
    """[S] int64, or None for all T."""
    q_lens: list[int]
    layout: Layout
    """The same data on the host, where a length can be read without waiting for the device."""
    plan: Any = None
    """What `Attention.plan` made of the layout. If it is None, the model runner makes it."""
    adapter_slots: Array | None = None
    """[T] int32, as in the layout."""
    _: KW_ONLY
    other_groups: "Sequence[Batch[Array]]" = ()
    """This batch is for the first of `Setup.cache_groups`, and these are for the others.

    They differ in `block_tables`, `slots`, `layout` and `plan`. If there are none, the decoder copies this batch.
    """
    hidden_states: Array | None = None
    """[T, hidden size]: the residual stream from the stage before, in a pipeline. It replaces the embedding."""
    rope_rows: Array | None = None
    """[T] int64, as in the layout."""
    media: Any = None
    """What the model runner made of `layout.media`."""
    bidirectional: bool = False
    """In this layer, the tokens of each `bidirectional` item in `layout.media` also attend to its later tokens."""
    chosen_keys: Any = None
    """What `Attention.choose` gave for the latest layer with an indexer. None if every token sees all its keys."""

    @property
    def rope_positions(self) -> Array:
        """[T] what RoPE rotates by. Masks and caches go by `position_ids`."""
        return self.position_ids if self.rope_rows is None else self.rope_rows

    @classmethod
    def build(
        cls, input_ids: Array, layout: Layout, kv_cache: Any, to_device: Callable[[NDArray[Any]], Array]
    ) -> "Batch[Array]":
        tokens = len(layout.position_ids)
        batch = cls(
            input_ids=input_ids,
            position_ids=to_device(layout.position_ids),
            is_prefill=tokens > len(layout.q_lens) or not layout.position_ids.all(),
            kv_cache=kv_cache,
            block_tables=to_device(layout.block_tables),
            slots=to_device(layout.slots),
            input_lengths=to_device(layout.input_lengths.astype(np.int32)),
            max_seq_len=int(layout.input_lengths.max()),
            lm_head_indices=to_device(layout.lm_head_indices) if len(layout.lm_head_indices) < tokens else None,
            q_lens=layout.q_lens.tolist(),
            layout=layout,
            adapter_slots=None if layout.adapter_slots is None else to_device(layout.adapter_slots),
            rope_rows=None if layout.rope_rows is None else to_device(layout.rope_rows),
        )
        if layout.other_groups:
            batch.other_groups = [
                replace(batch, block_tables=to_device(own.block_tables), slots=to_device(own.slots), layout=own)
                for own in layout.other_groups
            ]
        return batch


@dataclass(slots=True)
class Sampling(Generic[Array]):
    """How to take a token from each of S rows of logits. As in MindIE, the parameters are host arrays of length S."""

    history: Array
    """[rows, max_model_len] int32, on the device: the tokens of every running request."""
    rows: Ints
    """Each one's row of `history`."""
    positions: Ints
    """The position of the token to take, which is also how much of its history is valid."""
    prompt_lengths: Ints
    """A position within the prompt takes the token from `history`, and only scores it."""
    seeds: Ints
    temperature: Floats
    """0 is greedy."""
    top_k: Ints
    """0 is off."""
    top_p: Floats
    min_p: Floats
    repetition_penalty: Floats
    presence_penalty: Floats
    frequency_penalty: Floats
    num_top: Ints
    """How many of the likeliest tokens to report; -1 for no report."""
    bias: MutableSequence[tuple[int, int, float]] = field(default_factory=list)
    """(index, token id, value to add), with no pair twice: `logit_bias`, and the stop tokens under `min_tokens`.

    It may have millions of entries. `group_bias` gives the same data without building them.
    """
    processors: Sequence[Processor] = ()
    masks: Masks | None = None
    """They limit which tokens may be drawn, and do not change the reported logprobs."""
    plain: bool = True
    """No row has penalties, a bias, processors or a logprob report. Only `masks` and `seeds` to `min_p` apply."""
    _: KW_ONLY
    processed_logprobs: bool = False
    """Past the prompt, report logprobs after every adjustment, mask and filter. Such a step is never `plain`."""


@dataclass(slots=True)
class Sampled(Generic[Array]):
    """What `sample` took, still on the device. The last three are None unless some `num_top` asks for them."""

    token_ids: Array
    """[S], always within the vocabulary, whatever the logits."""
    logprobs: Array
    """[S] float32"""
    ranks: Array | None = None
    """[S]"""
    top_token_ids: Array | None = None
    """[S, the largest `num_top`]"""
    top_logprobs: Array | None = None

    def arrays(self) -> list[Array]:
        members = (self.token_ids, self.logprobs, self.ranks, self.top_token_ids, self.top_logprobs)
        return [array for array in members if array is not None]

    def result(self: "Sampled[Any]", num_top: Ints) -> StepResult:
        """Read the arrays, once they are on the host."""
        token_ids, logprobs, *report = (array.tolist() for array in self.arrays())
        top = {}
        for index, (token_rank, top_token_ids, top_logprobs) in enumerate(zip(*report, strict=True)):
            if (count := num_top[index]) >= 0:
                top[index] = TopLogprobs(token_rank, top_token_ids[:count], top_logprobs[:count])
        return StepResult(token_ids, logprobs, top)
