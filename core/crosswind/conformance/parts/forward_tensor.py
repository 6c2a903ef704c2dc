"""The shapes of batch that the engine makes. Both `forward_tensor` and the `attend` op go through all of them."""

from collections.abc import Callable

import torch

from crosswind.conformance.harness import MAX_SEQUENCES, Harness
from crosswind.conformance.sequences import ForwardChecker, NewTokens, Sequence

LONG_CONTEXT = 2100
SHARED_PREFIX = 1280


def check_forward(harness: Harness) -> None:
    with harness.start() as running, torch.inference_mode():
        for name, scenario in scenarios(harness).items():
            with harness.case(name):
                scenario(ForwardChecker(harness, running))


def scenarios(harness: Harness) -> dict[str, Callable[[ForwardChecker], None]]:
    costly = {"a long context": _long_context, "a long shared prefix": _long_shared_prefix}
    return {
        "one sequence": _one_sequence,
        "prompts, then decoding": _prompts_then_decoding,
        "many sequences": _many_sequences,
        "chunks": _chunks,
        "a mixed batch": _mixed_batch,
        "blocks written and shared in one step": _shared_at_once,
        **(costly if harness.thorough else {}),
    }


def _one_sequence(run: ForwardChecker) -> None:
    for length in (1, 2, 3, 17, 65):
        run.decode(run.prefill(length))


def _prompts_then_decoding(run: ForwardChecker) -> None:
    size = run.block_size
    sequences = run.prefill(max(size - 1, 1), 300, 1, size, size + 1)
    run.decode(sequences, steps=2)
    run.decode(sequences[:0:-2])


def _many_sequences(run: ForwardChecker) -> None:
    sequences = run.prefill(*run.harness.random.integers(1, 8, MAX_SEQUENCES).tolist())
    for count in (MAX_SEQUENCES, 17, 3):
        run.decode(sequences[:count])


def _chunks(run: ForwardChecker) -> None:
    run.harness.require("paged_prefill")
    first, second = Sequence(), Sequence()
    run.step(NewTokens(first, run.block_size + 3, logit_count=0))
    run.step(NewTokens(second, 5, logit_count=0), NewTokens(first, 70, logit_count=9))
    run.step(NewTokens(first, 2, logit_count=2), NewTokens(second, 33, logit_count=33))
    run.decode([first, second])


def _mixed_batch(run: ForwardChecker) -> None:
    run.harness.require("mixed_batches")
    short, long, chunked = run.prefill(2, 130, 21)
    chunk = 45 if run.harness.capabilities.paged_prefill else 1
    run.step(
        NewTokens(short),
        NewTokens(Sequence(), 19),
        NewTokens(long),
        NewTokens(chunked, chunk),
        NewTokens(Sequence(), 1),
    )
    run.decode([short, long, chunked])


def _shared_at_once(run: ForwardChecker) -> None:
    run.harness.require("paged_prefill")
    # To the backend these are two sequences, and the second reads the blocks that the first is writing.
    sequence = Sequence()
    run.step(NewTokens(sequence, 2 * run.block_size), NewTokens(sequence, 5))


def _long_context(run: ForwardChecker) -> None:
    long, short = run.prefill(LONG_CONTEXT, 4)
    run.decode([long])
    run.decode([short, long], steps=6)
    if run.harness.capabilities.paged_prefill:
        run.step(NewTokens(long, 67))


def _long_shared_prefix(run: ForwardChecker) -> None:
    run.harness.require("paged_prefill")
    parent, unrelated = run.prefill(SHARED_PREFIX, 9)
    children = [run.fork(parent, SHARED_PREFIX) for _ in range(20)]
    run.step(*(NewTokens(child, 1 + index % 7) for index, child in enumerate(children)))
    run.decode(children, steps=2)
    half_shared = run.fork(parent, SHARED_PREFIX // 2)
    run.decode([*children[:9], unrelated, half_shared, *children[9:]])
