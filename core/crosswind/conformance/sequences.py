"""Runs sequences on the backend and on the reference side by side, with no scheduler in between."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crosswind.backend import Batch, Ints, Layout
from crosswind.conformance.checkpoints import POISON
from crosswind.conformance.harness import Harness, RunningEngine, expect, expect_close
from crosswind.conformance.reference import Context


@dataclass
class Sequence:
    blocks: list[int] = field(default_factory=list)
    length: int = 0
    context: Context = field(default_factory=Context)


class NewTokens(NamedTuple):
    sequence: Sequence
    q_len: int = 1
    logit_count: int = 1


class ForwardChecker:
    """Compares `forward_tensor`. It starts on a cache full of NaN, and hands out blocks in random order."""

    def __init__(self, harness: Harness, running: RunningEngine) -> None:
        self.harness = harness
        self.block_size = harness.block_size
        self.engine, self.executor, self.setup, self.reference = running
        self.free: list[int] = harness.random.permutation(self.engine.info.num_blocks).tolist()
        self.tokens_written = 0
        # If `copy` is faulty, the blocks stay as they were, and only the cache's own cases fail.
        self.poison(self.free[0])
        self.executor.cache.copy([(self.free[0], block) for block in self.free[1:]])

    def step(self, *entries: NewTokens) -> None:
        """One batch, checked sequence by sequence."""
        starts = []
        for sequence, count, _ in entries:
            starts.append(sequence.length)
            sequence.length += count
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

    def expect_rows(self, output: Any, expected: list[NDArray[Any]], call: str) -> None:
        actual, ends = self.executor.to_host(output), np.cumsum([len(rows) for rows in expected])
        expect(len(actual) == ends[-1], f"{call} returns {len(actual)} rows, not {ends[-1]}.")
        for index, (ours, theirs) in enumerate(zip(np.split(actual, ends[:-1]), expected, strict=True)):
            expect_close(ours, theirs, self.harness.bound, f"{call}: sequence {index}")

    def layout(self, entries: tuple[NewTokens, ...], starts: list[int]) -> Layout:
        counts, logit_counts = (
            np.array([entry.q_len for entry in entries]),
            np.array([entry.logit_count for entry in entries]),
        )
        width = max(len(entry.sequence.blocks) for entry in entries)
        tables = np.full((len(entries), width), self.free[0], np.int32)  # past each end, a block of NaN
        for table, entry in zip(tables, entries, strict=True):
            table[: len(entry.sequence.blocks)] = entry.sequence.blocks
        return Layout.build(np.array(starts), counts, logit_counts, tables, self.block_size)

    def batch(self, token_ids: Ints, layout: Layout) -> Batch[Any]:
        return self.executor.make_batch(self.executor.to_device(token_ids), layout)
