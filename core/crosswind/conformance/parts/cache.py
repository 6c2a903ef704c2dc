"""The cache engine, by behaviour alone: fill blocks, move them, overwrite the old ones with NaN, and go on decoding."""

import torch

from crosswind.backend import Step
from crosswind.conformance.harness import Harness, RunningEngine, Skip, arrays_in, expect
from crosswind.conformance.sequences import ForwardChecker, Sequence

SPARE_BLOCKS = 2  # a backend may keep some beyond those that the core hands out, for padding


def check_cache(harness: Harness) -> None:
    with harness.start_with_swap() as running, torch.inference_mode():
        with harness.case("bytes_per_block"):
            _size(running)
        check_moves(harness, running)


def check_moves(harness: Harness, running: RunningEngine) -> None:
    with harness.case("copy"):
        _copy(ForwardChecker(harness, running))
    with harness.case("swap out, then in"):
        harness.require("swap")
        _swap(ForwardChecker(harness, running))
    with harness.case("moves that reuse each other's blocks in one step"):
        harness.require("swap")
        _chained_moves(ForwardChecker(harness, running))


def _size(running: RunningEngine) -> None:
    cache, num_blocks = running.executor.cache, running.engine.info.num_blocks
    if not (held := sum(array.nbytes for array in arrays_in(cache.kv_cache))):
        raise Skip("kv_cache is not a nest of arrays, so its size cannot be read.")
    expect(
        num_blocks <= held / cache.bytes_per_block <= num_blocks + SPARE_BLOCKS,
        f"{num_blocks} blocks of {cache.bytes_per_block} bytes are claimed, but kv_cache holds {held} bytes.",
    )


def _copy(run: ForwardChecker) -> None:
    original, untouched = run.prefill(2 * run.block_size + 3, run.block_size + 1)
    copies = [_with_new_blocks(run, original) for _ in range(2)]
    run.executor.cache.copy([pair for copy in copies for pair in zip(original.blocks, copy.blocks, strict=True)])
    run.decode([original, *copies, untouched], steps=2)


def _swap(run: ForwardChecker) -> None:
    *swapped, untouched = run.prefill(2 * run.block_size + 3, 5, run.block_size + 1)
    old = [block for sequence in swapped for block in sequence.blocks]
    last = run.engine.info.num_host_blocks - 1
    host = [last, *range(len(old) - 1)]
    run.executor.cache.swap_out(list(zip(old, host, strict=True)))
    for block in old:
        run.poison(block)
    returned = [_with_new_blocks(run, sequence) for sequence in swapped]
    new = [block for sequence in returned for block in sequence.blocks]
    run.executor.cache.swap_in(list(zip(host, new, strict=True))[::-1])
    run.decode([*returned, untouched], steps=2)


def _chained_moves(run: ForwardChecker) -> None:
    first, second = run.prefill(run.block_size, run.block_size)
    copy, cache = _with_new_blocks(run, first), run.executor.cache
    (a,), (b,), (c,) = first.blocks, second.blocks, copy.blocks
    cache.move_blocks(Step(swap_out=[(a, 0)]))
    cache.move_blocks(Step(swap_out=[(b, 1)], swap_in=[(0, b)], copies=[(b, c)]))
    cache.move_blocks(Step(swap_in=[(1, a)]))
    first.blocks, second.blocks = [b], [a]
    run.decode([first, second, copy])


def _with_new_blocks(run: ForwardChecker, sequence: Sequence) -> Sequence:
    return Sequence([run.free.pop() for _ in sequence.blocks], sequence.length, sequence.context.fork(sequence.length))
