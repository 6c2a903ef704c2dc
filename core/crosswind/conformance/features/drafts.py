"""Steps that verify drafts, made by hand, so that drafts are both accepted and replaced."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from crosswind.backend import Admission, Step, StepResult
from crosswind.conformance.harness import Harness
from crosswind.conformance.reference import Context
from crosswind.conformance.requests import PLAIN, SPECIAL, CheckedRequest, GenerationChecker
from crosswind.engine.messages import Token
from crosswind.sampling_params import SamplingParams

DRAFTS = ((4,), (4, 0, 2, 1), (1, 4, 0, 3), (0, 0, 0, 0))
"""For each step, how many drafts each of the first rows has."""


@dataclass
class _Row:
    number: int
    settings: dict[str, Any]
    prompt: list[int]
    output: list[int]
    accepts: bool
    """Whether it goes on as if all its drafts had been drawn, or as if none had."""

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)


def check_drafts(harness: Harness) -> None:
    with harness.start() as running, harness.case("drafts that are accepted, and drafts that are replaced"):
        harness.require("paged_prefill", "mixed_batches")
        run, setup = GenerationChecker(harness, running), running.setup
        lengths, settings = (max(harness.block_size - 3, 1), 5, 40, 2), (PLAIN[0], PLAIN[1], PLAIN[2], SPECIAL[0])
        rows = [
            _Row(number, each, harness.tokens(length, setup).tolist(), [], accepts=number % 2 == 0)
            for number, (length, each) in enumerate(zip(lengths, settings, strict=True))
        ]
        for row, token_id in zip(
            rows, running.executor.submit(_prefill(harness, rows)).result().token_ids, strict=True
        ):
            row.output.append(token_id)
        for counts in DRAFTS:
            drafted = [(row, harness.tokens(count, setup).tolist()) for row, count in zip(rows, counts, strict=False)]
            _check_and_advance(run, drafted, running.executor.submit(_verify(drafted)).result())


def _prefill(harness: Harness, rows: list[_Row]) -> Step:
    lengths = [len(row.prompt) for row in rows]
    step = Step([row.number for row in rows], [0] * len(rows), lengths, [1] * len(rows))
    width = -(-(max(lengths) + 5 * len(DRAFTS)) // harness.block_size)
    for row, blocks in zip(rows, np.arange(width * len(rows)).reshape(width, -1).T.tolist(), strict=True):
        params = SamplingParams(**row.settings)
        step.admitted.append(Admission(row.number, row.prompt, len(row.prompt), params, seed=row.number))
        step.new_blocks.append((row.number, 0, blocks))
    return step


def _verify(drafted: list[tuple[_Row, list[int]]]) -> Step:
    counts = [1 + len(drafts) for _, drafts in drafted]
    step = Step([row.number for row, _ in drafted], [row.length - 1 for row, _ in drafted], counts, counts)
    step.new_tokens = [(row.number, row.length, drafts) for row, drafts in drafted if drafts]
    return step


def _check_and_advance(run: GenerationChecker, drafted: list[tuple[_Row, list[int]]], result: StepResult) -> None:
    """Check each draw as the one that follows the drafts before it."""
    index = 0
    for row, drafts in drafted:
        first = index
        for count in range(len(drafts) + 1):
            token = Token(row.number, result.token_ids[index], result.logprobs[index], result.top.get(index), None)
            run.check_tokens(
                CheckedRequest(row.prompt, row.settings, 1), [token], Context(), earlier=row.output + drafts[:count]
            )
            index += 1
        row.output += [*drafts, result.token_ids[index - 1]] if row.accepts else [result.token_ids[first]]
