"""Runs sequences on the backend and on the reference side by side, with no scheduler in between."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crosswind.backend import Batch, Ints, Layout, Step
from crosswind.conformance.checkpoints import POISON
from crosswind.conformance.harness import MAX_SEQUENCES, Harness, RunningEngine, expect, expect_close
from crosswind.conformance.reference import Context


@dataclass
class Sequence:
    blocks: list[int] = field(default_factory=list)
    length: int = 0
    context: Context = field(default_factory=Context)
    state_slot: int | None = None


class NewTokens(NamedTuple):
    sequence: Sequence
    q_len: int = 1
    logit_count: int = 1


class ForwardChecker:
    """Compares `forward_tensor`. It starts with NaN in every block and state, and hands out blocks in random order."""

    def __init__(self, harness: Harness, running: RunningEngine) -> None:
        self.harness = harness
        self.block_size = harness.block_size
        self.engine, self.executor, self.setup, self.reference = running
        groups = self.setup.cache_groups
        # A sequence's block b stands for one block in each table: b * tables, b * tables + 1, and so on.
        self.tables = sum(group.kind == "paged" for group in groups) if self.setup.split_cache else 1
        self.free: list[int] = harness.random.permutation(self.setup.config.num_gpu_blocks_override or 0).tolist()
        self.free_slots = harness.random.permutation(MAX_SEQUENCES).tolist() if groups[-1].kind == "state" else []
        self.tokens_written = 0
        # If `copy` is faulty, the blocks stay as they were, and only the cache's own cases fail.
        self.poison(self.free[0])
        first, *others = (block * self.tables for block in self.free)
        copies = [(first + table, block + table) for block in others for table in range(self.tables)]
        self.executor.cache.copy(copies)
        if self.free_slots:
            self.executor.cache.move_blocks(Step(state_copies=[(self.free_slots[0], s) for s in self.free_slots[1:]]))

    def step(self, *entries: NewTokens) -> None:
        """One batch, checked sequence by sequence."""
        starts = []
        for sequence, count, _ in entries:
            starts.append(sequence.length)
            sequence.length += count
            if self.free_slots and sequence.state_slot is None:
                sequence.state_slot = self.free_slots.pop()
            while len(sequence.blocks) * self.block_size < sequence.length:
                sequence.blocks.append(self.free.pop())
        counts = [entry.q_len for entry in entries]
        self.tokens_written += sum(counts)
        self.compare(entries, self.layout(entries, starts), f"with {starts} tokens cached and {counts} new")

    def decode(self, sequences: list[Sequence], steps: int = 1) -> None:
        for _ in range(steps):
            self.step(*map(NewTokens, sequences))

    def prefill(self, *lengths: int) -> list[Sequence]:
        sequences = [Sequence() for _ in lengths]
        self.step(*map(NewTokens, sequences, lengths))
        return sequences

    def fork(self, sequence: Sequence, length: int) -> Sequence:
        """A sequence that shares the whole blocks within another's first `length` tokens."""
        length -= length % self.block_size
        return Sequence(sequence.blocks[: length // self.block_size], length, sequence.context.fork(length))

    def poison(self, block: int) -> None:
        layout = self.layout((NewTokens(Sequence([block]), self.block_size),), [0])
        self.executor.runner.forward_tensor(self.batch(np.full(self.block_size, POISON), layout))

    def compare(self, entries: tuple[NewTokens, ...], layout: Layout, inputs: str) -> None:
        token_ids = [self.harness.tokens(entry.q_len, self.setup) for entry in entries]
        expected = [
            self.reference.forward(entry.sequence.context, tokens, entry.logit_count)
            for entry, tokens in zip(entries, token_ids, strict=True)
        ]
        logits = self.executor.runner.forward_tensor(self.batch(np.concatenate(token_ids), layout))
        self.expect_rows(logits, expected, f"forward_tensor {inputs}")

    def expect_rows(self, output: Any, expected: list[NDArray[Any]], call: str, min_rms: float = 0) -> None:
        actual, ends = self.executor.to_host(output), np.cumsum([len(rows) for rows in expected])
        expect(len(actual) == ends[-1], f"{call} returns {len(actual)} rows, not {ends[-1]}.")
        for index, (ours, theirs) in enumerate(zip(np.split(actual, ends[:-1]), expected, strict=True)):
            expect_close(ours, theirs, self.harness.bound, f"{call}: sequence {index}", min_rms)

    def layout(self, entries: tuple[NewTokens, ...], starts: list[int]) -> Layout:
        counts, logit_counts = (
            np.array([entry.q_len for entry in entries]),
            np.array([entry.logit_count for entry in entries]),
        )
        width = max(len(entry.sequence.blocks) for entry in entries)
        tables = np.full((len(entries), width), self.free[0], np.int32)  # past each end, a block of NaN
        for table, entry in zip(tables, entries, strict=True):
            table[: len(entry.sequence.blocks)] = entry.sequence.blocks
        layouts, cached = [], np.array(starts)
        for index, group in enumerate(self.setup.cache_groups):
            own = tables.copy()
            if group.window and self.setup.split_cache:  # and behind each window too
                own[np.arange(width) < ((cached + 1 - group.window) // self.block_size)[:, None]] = self.free[0]
            own = (own * self.tables + index % self.tables) * group.stride
            layouts.append(Layout.build(cached, counts, logit_counts, own, self.block_size))
        first, *others = layouts
        if self.free_slots:
            slots = np.array(
                [self.free_slots[0] if each.state_slot is None else each.state_slot for each, *_ in entries]
            )
            others[-1].block_tables, others[-1].slots = slots[:, None].astype(np.int32), slots.repeat(counts)
        if self.free_slots or any(not np.array_equal(layout.block_tables, first.block_tables) for layout in others):
            first.other_groups = others
        return first

    def batch(self, token_ids: Ints, layout: Layout) -> Batch[Any]:
        return self.executor.make_batch(self.executor.to_device(token_ids), layout)
