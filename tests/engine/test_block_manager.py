"""Blocks move in a fixed order within a step, whatever order the scheduler planned the moves in."""

from crosswind.backend import NO_ADAPTER, Step
from crosswind.engine.block_manager import BlockManager
from crosswind.engine.messages import NewRequest
from crosswind.engine.request import Request
from crosswind.sampling_params import SamplingParams


def admit(blocks, step, prompt):
    request = Request(NewRequest(0, prompt, SamplingParams(), 0, 9), (0, 0, 0), 99, b"salt", NO_ADAPTER)
    blocks.admit(request, 0, blocks.match(request), step)
    return request


def computed(blocks, prompt):
    request = admit(blocks, Step(), prompt)
    request.computed = len(prompt)
    request.append(0)
    request.length += 1
    blocks.seal()
    return request


def test_a_swap_out_never_overwrites_a_host_block_that_the_same_step_swaps_in():
    blocks = BlockManager(block_size=4, num_blocks=2, num_host_blocks=2)
    returning, leaving = computed(blocks, [1, 1]), computed(blocks, [2, 2])
    blocks.evict(returning, Step())
    blocks.seal()
    step = Step()
    blocks.admit(returning, 0, blocks.match(returning), step)
    blocks.evict(leaving, step)
    [(_, written)], [(read, _)] = step.swap_out, step.swap_in
    assert written != read


def test_the_source_of_a_copy_is_held_until_the_step_is_planned():
    blocks = BlockManager(block_size=4, num_blocks=2, num_host_blocks=0)
    blocks.release(computed(blocks, [1] * 4))
    step = Step()
    admit(blocks, step, [1] * 4)
    assert (step.copies, blocks.pool.num_free) == ([(0, 1)], 0)
    blocks.seal()
    assert blocks.pool.num_free == 1
