"""Windows and recurrent state, on the simulated device. It checks every block and every state that a step reads."""

import random

import pytest

from crosswind.engine.messages import BeamSearchConfig
from tests.support.simulation import Simulation
from tests.support.toy_model import LOOPING

PREFIX = [*range(10)] * 4
both_depths = pytest.mark.parametrize("in_flight", [1, 2])


def output_of(sim, request_id):
    return [token_id for token_id, _, _ in sim.results[request_id]]


def used_blocks_in_each_step(sim):
    used = []
    while sim.engine.busy:
        sim.step()
        used.append(sim.engine.stats().used_blocks)
    sim.run()
    return used


@both_depths
def test_a_request_may_be_far_longer_than_the_cache_if_all_its_layers_have_a_window(in_flight):
    sim = Simulation(blocks=7, windows=(8,), max_tokens=16, max_model_len=400, in_flight=in_flight)
    sim.add(PREFIX * 4, max_tokens=100)
    used = used_blocks_in_each_step(sim)
    assert max(used[12:]) == 3 and sim.engine.stats().preemptions == 0


def test_the_blocks_behind_the_window_are_freed_in_the_step_after_a_prefill():
    sim = Simulation(windows=(None, 4, 4))
    sim.add([*PREFIX, 1], max_tokens=3)
    assert used_blocks_in_each_step(sim) == [3 * 11, 11 + 2 * 2, 0]


def test_a_prefix_hit_needs_only_the_blocks_of_the_window():
    sim = Simulation(blocks=16, windows=(None, 4), max_tokens=8, max_model_len=48)
    first = sim.add(PREFIX, max_tokens=2)  # its later blocks evict its first ones in the window's group
    sim.run()
    turn = sim.add([*PREFIX, *output_of(sim, first)], max_tokens=1)
    sim.run()
    branch = sim.add([*PREFIX[:8], 11], max_tokens=1)
    sim.run()
    assert (sim.cached_tokens[turn], sim.cached_tokens[branch]) == (40, 0)


@pytest.mark.parametrize("length", range(32, 40))
def test_the_next_turn_on_a_recurrent_model_recomputes_at_most_the_reply_and_one_block(length):
    sim = Simulation(block_size=8, states=8)
    first = sim.add(PREFIX[:length], max_tokens=9)
    sim.run()
    turn = sim.add([*PREFIX[:length], *output_of(sim, first), 1, 2])
    without_think_tokens = sim.add([*PREFIX[: length - 4], *[11] * 9])
    sim.run()
    assert sim.cached_tokens[turn] >= length - 8
    assert sim.cached_tokens[without_think_tokens] > length - 4 - 8


@both_depths
@pytest.mark.parametrize("states", [3, 6, 40])
@pytest.mark.parametrize("max_tokens", [16, 256])
@pytest.mark.parametrize("together", [False, True])
def test_a_recurrent_model_computes_a_shared_prefix_at_most_twice(together, max_tokens, states, in_flight):
    sim = Simulation(blocks=256, states=states, max_tokens=max_tokens, in_flight=in_flight)
    for token in range(12):
        sim.add([*PREFIX, *[token] * 10])
        if not together:
            sim.run()
    sim.run()
    assert list(sim.cached_tokens.values()) == [0, 0, *[40] * 10]


@both_depths
@pytest.mark.parametrize("together", [False, True])
def test_so_does_it_each_of_several_prefixes_whose_requests_alternate(together, in_flight):
    sim, draw = Simulation(blocks=512, states=32, max_num_seqs=32, in_flight=in_flight), random.Random(0)
    prefixes = [draw.choices(range(10), k=16) for _ in range(4)]
    for prefix in draw.choices(prefixes, k=100):
        sim.add(prefix + draw.choices(range(10), k=11), max_tokens=draw.randrange(1, 9) if together else 1)
        while sim.engine.busy and not together:
            sim.step()
    sim.run()
    assert sum(count < 16 for count in sim.cached_tokens.values()) == 2 * len(prefixes)


def test_chats_that_take_turns_need_only_one_snapshot_each():
    sim, chats = Simulation(blocks=256, block_size=8, states=8), [[token] * 14 for token in range(6)]
    for turn in range(4):
        for chat in chats:
            request_id = sim.add(chat, max_tokens=12)
            while sim.engine.busy:
                sim.step()
            assert sim.cached_tokens[request_id] == max(24 * turn - 16, 0)
            chat += [*output_of(sim, request_id), *[11] * 12]
    sim.run()


def test_an_edited_message_finds_the_turn_before_it_while_there_is_room():
    sim = Simulation(block_size=8, states=8)
    for prompt in (PREFIX[:14], PREFIX[:30], [*PREFIX[:14], *[11] * 9]):
        sim.add(prompt)
        sim.run()
    assert list(sim.cached_tokens.values()) == [0, 8, 8]


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_the_choices_of_a_prompt_wait_for_the_first_one_s_snapshot(prefix_caching):
    sim = Simulation(states=8, prefix_caching=prefix_caching)
    for _ in range(4):
        sim.add(PREFIX, sibling_group=0)
    sim.run()
    assert [step.q_lens for step in sim.device.steps[:2]] == [[36], [4] * 4]


def test_a_request_does_not_wait_for_the_snapshot_of_a_less_urgent_one():
    sim = Simulation(states=8, max_tokens=8, priority_scheduling=True)
    sim.add(PREFIX, priority=1)
    sim.step()
    urgent = sim.add(PREFIX)
    sim.run()
    assert sim.device.seeds[1] == [urgent]


def test_without_a_prefix_cache_a_prompt_is_not_cut_for_a_snapshot():
    sim = Simulation(states=8, prefix_caching=False)
    sim.add(PREFIX, max_tokens=1)
    sim.run()
    assert [step.q_lens for step in sim.device.steps] == [[40]]


def test_admission_waits_for_a_slot_of_state():
    sim = Simulation(states=4)
    for token in range(6):
        sim.add([token])
    sim.run()
    assert max(len(step.rows) for step in sim.device.steps) == 3 and not sim.engine.stats().preemptions


def test_a_swapped_request_keeps_its_state_and_only_its_window():
    sim = Simulation(windows=(None, 4), states=2, host_states=1, host_blocks=12, priority_scheduling=True)
    sim.add(PREFIX, max_tokens=9, priority=1)
    sim.step(), sim.step()
    sim.add([1], max_tokens=1)
    sim.run()
    assert [len(step.swap_out) for step in sim.device.steps if step.state_swap_out] == [10 + 1]
    assert sim.engine.stats().computed_tokens == 40 + 8 + 1


def test_a_state_is_copied_once_for_each_fork():
    sim = Simulation(states=8)
    sim.add(PREFIX, max_tokens=12, beams=BeamSearchConfig(4))
    sim.run()
    later = sim.device.steps[4:]
    forks = [sum(position == len(PREFIX) for _, position, _ in step.new_tokens) for step in later]
    assert [len(step.state_copies) for step in later] == forks and any(forks)


@pytest.mark.parametrize("drafts", ["ngram", "model"])
def test_a_recurrent_model_drafts_again_while_it_commits_the_accepted_tokens(drafts):
    sim = Simulation(states=4, drafts=drafts)
    sim.add([3, 1, 4], max_tokens=100, params=LOOPING)
    sim.run()
    assert sim.engine.stats().steps == 100 - sim.engine.stats().accepted_tokens < 75
    assert any(step.draft_counts and step.q_lens[0] > 1 + step.draft_counts[0] for step in sim.device.steps)
