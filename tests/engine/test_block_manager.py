"""Blocks move in a fixed order within a step, whatever order the scheduler planned the moves in."""

from crosswind.backend import NO_ADAPTER, Step
from crosswind.engine.block_manager import BlockManager
from crosswind.engine.cache_config import CacheConfig
from crosswind.engine.messages import NewRequest
from crosswind.engine.request import Request, SharedPrompt
from crosswind.engine.scheduler_config import SchedulerConfig
from crosswind.sampling_params import SamplingParams


def admit(blocks, step, prompt):
    new, config = NewRequest(0, prompt, SamplingParams(), 0, 9), SchedulerConfig(99, 9, 99, 9)
    request = Request(new, SharedPrompt(new, config), config, NO_ADAPTER)
    request.row = 0
    blocks.allocate(request, blocks.match_prefix(request), step)
    return request


def computed(blocks, prompt):
    request = admit(blocks, Step(), prompt)
    request.num_computed_tokens = len(prompt)
    request.append_token(0)
    request.num_tokens += 1
    blocks.end_step()
    return request


def test_a_swap_out_never_overwrites_a_host_block_that_the_same_step_swaps_in():
    blocks = BlockManager(CacheConfig(block_size=4, num_blocks=2, num_host_blocks=2))
    returning, leaving = computed(blocks, [1, 1]), computed(blocks, [2, 2])
    blocks.swap_out_or_free(returning, Step())
    blocks.end_step()
    step = Step()
    blocks.allocate(returning, blocks.match_prefix(returning), step)
    blocks.swap_out_or_free(leaving, step)
    [(_, written)], [(read, _)] = step.swap_out, step.swap_in
    assert written != read


def test_the_source_of_a_copy_stays_referenced_until_the_step_is_scheduled():
    blocks = BlockManager(CacheConfig(block_size=4, num_blocks=2, num_host_blocks=0))
    blocks.free(computed(blocks, [1] * 4))
    step = Step()
    admit(blocks, step, [1] * 4)
    assert (step.copies, blocks.pool.num_free) == ([(0, 1)], 0)
    blocks.end_step()
    assert blocks.pool.num_free == 1
