import gc
import sys

import pytest

from crosswind.errors import DeviceError
from tests.support.simulation import Simulation
from tests.support.toy_model import SCORING


def test_a_long_prompt_is_cut_to_the_budget_that_decoding_leaves():
    sim = Simulation(max_tokens=10)
    sim.add([1], max_tokens=9)
    sim.step()
    sim.add([2] * 20, max_tokens=2)
    sim.run()
    assert [step.q_lens for step in sim.device.steps[:5]] == [[1], [1, 9], [1, 9], [1, 2], [1, 1]]


@pytest.mark.parametrize(("streamed", "chunks"), [(True, [5, 6, 6, 13]), (False, [19, 11])])
def test_prefill_is_cut_shorter_for_as_long_as_a_stream_decodes(streamed, chunks):
    sim = Simulation(max_tokens=20, max_prefill_tokens_while_streaming=5)
    sim.add([1], max_tokens=4, streamed=streamed)
    sim.step()
    sim.add([2] * 30, max_tokens=1)
    sim.run()
    # A running prompt also gets the token that is set aside for it to decode.
    prefills = [step.q_lens[-1] for step in sim.device.steps if step.q_lens[-1] > 1]
    assert prefills == chunks


def test_a_stream_s_own_prompt_gets_whole_steps():
    sim = Simulation(max_tokens=20, max_prefill_tokens_while_streaming=5)
    sim.add([2] * 40, max_tokens=1, streamed=True)
    sim.run()
    assert [step.q_lens for step in sim.device.steps] == [[20], [20]]


def test_a_stream_decodes_in_every_step_behind_a_more_urgent_prefill():
    sim = Simulation(max_tokens=20, max_prefill_tokens_while_streaming=5, priority_scheduling=True)
    stream = sim.add([1], max_tokens=9, streamed=True, priority=1)
    sim.step()
    sim.add([2] * 30, max_tokens=1)
    sim.run()
    assert len(sim.device.seeds) == 9 and all(stream in seeds for seeds in sim.device.seeds)


@pytest.mark.parametrize("drafts", [None, "model"])
def test_generated_tokens_are_those_that_requests_keep(drafts):
    sim = Simulation(in_flight=2, drafts=drafts)
    sim.add(range(9), max_tokens=1)
    sim.add(range(9), max_tokens=20, params=SCORING)
    stopped = sim.add(range(9), max_tokens=99, stop_token_ids=(3,))
    sim.run()
    assert sim.endings[stopped] == "stop"
    assert sim.engine.stats().generated_tokens == 1 + 20 + len(sim.results[stopped])


def test_without_chunking_a_prompt_waits_for_a_step_that_holds_it_whole():
    sim = Simulation(max_tokens=10, max_model_len=10, chunked_prefill=False)
    sim.add([1] * 6, max_tokens=2)
    sim.add([2] * 6, max_tokens=2)
    sim.run()
    assert [step.q_lens for step in sim.device.steps] == [[6], [1, 6], [1]]


def test_a_backend_that_cannot_mix_gets_the_prompt_first():
    sim = Simulation(mixed_batches=False)
    sim.add([1] * 3, max_tokens=2)
    sim.step()
    sim.add([2] * 5, max_tokens=2)
    sim.run()
    assert [step.q_lens for step in sim.device.steps] == [[3], [5], [1, 1]]


@pytest.mark.parametrize(("priority_scheduling", "order"), [(False, [0, 1, 2, 3]), (True, [3, 1, 2, 0])])
def test_requests_are_served_by_arrival_or_by_priority_and_then_arrival(priority_scheduling, order):
    sim = Simulation(max_num_seqs=1, priority_scheduling=priority_scheduling)
    for priority in (5, 0, 0, -1):
        sim.add([1, 2], priority=priority)
    sim.run()
    assert list(sim.endings) == order


def test_a_small_request_does_not_overtake_a_large_one_that_waits_for_blocks():
    sim = Simulation(blocks=6)
    for prompt in ([1] * 10, [2] * 18, [3]):
        sim.add(prompt)
    sim.run()
    assert list(sim.cached_tokens) == [0, 1, 2]
    assert sim.device.seeds[0] == [0]


@pytest.mark.parametrize("scarce", [{"max_num_seqs": 2}, {"blocks": 5}], ids=["rows", "blocks"])
@pytest.mark.parametrize("in_flight", [1, 2])
def test_an_urgent_arrival_takes_the_place_of_the_least_urgent(scarce, in_flight):
    sim = Simulation(priority_scheduling=True, in_flight=in_flight, **scarce)
    idle, middling = sim.add([1] * 5, 4, priority=9), sim.add([2] * 5, 4, priority=5)
    sim.step()
    urgent, submitted = sim.add([3] * 5, 2, priority=0), len(sim.device.steps)
    sim.run()
    assert sim.device.seeds[submitted] == [urgent, middling]
    assert list(sim.endings)[-1] == idle
    assert sim.engine.stats().preemptions == 1


def test_the_most_urgent_request_may_take_the_whole_cache_at_once():
    sim = Simulation(blocks=200, max_tokens=1000, priority_scheduling=True)
    sim.add([1], 50, priority=1)
    sim.step()
    urgent = sim.add([2] * 799, 1)
    sim.run()
    assert sim.device.seeds[1] == [urgent]


def test_a_request_in_the_step_keeps_its_row_when_preemption_frees_too_little():
    """The freed block allows a longer cache hit. That hit needs a copy of a block, which the watermark forbids."""
    sim = Simulation(blocks=100, max_tokens=1000, priority_scheduling=True)
    sim.add([3] * 8, 1)
    sim.run()
    urgent = sim.add([1] * 385, 3, priority=0)
    sim.add([2], 3, priority=9)
    sim.step()
    sim.add([3] * 8, 1, priority=5)
    submitted = len(sim.device.steps)
    sim.run()
    assert sim.device.seeds[submitted] == [urgent]
    assert sim.engine.stats().preemptions == 1


def test_nobody_is_preempted_if_that_could_not_make_room():
    sim = Simulation(blocks=8, priority_scheduling=True)
    sim.add([1] * 17, 3, priority=0)
    sim.add([2], 3, priority=9)
    sim.step()
    sim.add([3] * 20, priority=5)
    sim.run()
    assert sim.engine.stats().preemptions == 0


@pytest.mark.parametrize(
    ("first", "last", "urgent"),
    [([1] * 17, [1] * 17, [3] * 12), ([1] * 9, [2] * 13, [2] * 22)],
    ids=["with a more urgent request", "with the newcomer"],
)
def test_blocks_that_a_victim_shares_are_no_reason_to_preempt_it(first, last, urgent):
    sim = Simulation(blocks=8, priority_scheduling=True)
    sim.add(first, 3, priority=0)
    sim.add(last, 3, priority=9)
    sim.step()
    sim.add([*urgent, 4], 1, priority=5)
    sim.run()
    assert sim.engine.stats().preemptions == 0


def test_blocks_that_only_victims_share_are_freed_by_preempting_them_all():
    sim = Simulation(blocks=8, priority_scheduling=True)
    for _ in range(2):
        sim.add([1] * 17, 3, priority=9)
    sim.step()
    urgent = sim.add([3] * 30, 1)
    sim.run()
    assert sim.device.seeds[1] == [urgent]


@pytest.mark.parametrize(("host_blocks", "recomputes"), [(0, True), (1, True), (8, False)])
def test_a_preempted_request_computes_nothing_twice_if_the_host_has_room_for_it(host_blocks, recomputes):
    sim = Simulation(blocks=6, host_blocks=host_blocks, prefix_caching=False)
    for token in (1, 2):
        sim.add([token] * 8, max_tokens=12)
    sim.run()
    stats = sim.engine.stats()
    assert stats.preemptions == 1
    assert list(sim.endings) == [0, 1]
    assert (stats.computed_tokens > 2 * 19) == recomputes


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_siblings_share_their_prompt_in_the_step_that_computes_it(prefix_caching):
    sim = Simulation(prefix_caching=prefix_caching)
    for _ in range(3):
        sim.add(range(10), sibling_group=7)
    sim.add(range(10))
    sim.run()
    assert sim.device.steps[0].q_lens == [10, 2, 2, 2 if prefix_caching else 10]


def test_a_prompt_that_is_cached_whole_copies_its_last_block_and_computes_one_token():
    sim = Simulation()
    for _ in range(2):
        first = len(sim.device.steps)
        sim.add(range(8))
        sim.run()
    step = sim.device.steps[first]
    assert (step.starts, step.q_lens, len(step.copies)) == ([7], [1], 1)
    assert sim.cached_tokens == {0: 0, 1: 7}


def test_a_block_is_not_copied_in_the_step_that_writes_it():
    sim = Simulation()
    sim.add(range(8))
    sim.add(range(8))
    sim.run()
    assert (sim.device.steps[0].q_lens, sim.device.steps[0].copies) == ([8, 4], [])


def test_the_next_turn_of_a_conversation_finds_the_last_answer_in_the_cache():
    sim = Simulation()
    sim.add([1] * 5, max_tokens=8)
    sim.run()
    turn = sim.add([1] * 5 + [token_id for token_id, _, _ in sim.results[0][:7]])
    sim.run()
    assert sim.cached_tokens[turn] == 11


def test_another_salt_a_reset_and_scoring_each_miss_the_cache():
    sim = Simulation()
    for fields in ({}, {}, {"cache_salt": "a"}, {"cache_salt": "a"}, {"params": SCORING}):
        sim.add(range(9), **fields)
        sim.run()
    sim.engine.reset_prefix_cache()
    sim.add(range(9))
    sim.run()
    assert list(sim.cached_tokens.values()) == [0, 8, 0, 8, 0, 0]
    stats = sim.engine.stats()
    assert (stats.prefix_queries, stats.prefix_hits) == (54, 16)


def test_the_cache_gives_up_empty_blocks_first_and_then_the_end_of_its_oldest_prompt():
    sim = Simulation(blocks=6)
    old, recent = [1] * 9, [2] * 9
    for prompt in (old, recent, [3] * 9, recent, old):
        sim.add(prompt, max_tokens=1)
        sim.run()
    assert list(sim.cached_tokens.values()) == [0, 0, 0, 8, 4]


def test_with_two_steps_in_flight_the_next_is_submitted_before_the_last_is_read():
    sim = Simulation(in_flight=2)
    sim.add([1, 2], max_tokens=5)
    for read in range(1, 5):
        sim.step()
        assert (len(sim.device.steps), sim.device.waited_for) == (read + 1, read)
    sim.run()
    assert len(sim.device.steps) == 5


@pytest.mark.parametrize("call", ["submit", "result"])
def test_a_failed_step_fails_those_that_ran_and_no_others(call):
    sim = Simulation(max_num_seqs=1)
    running, waiting = sim.add(range(9)), sim.add(range(9))
    sim.step()
    sim.device.fail_in = call
    sim.run()
    assert sim.endings == {running: "A step failed with RuntimeError: injected", waiting: "length"}
    assert sim.cached_tokens[waiting] == 0


def test_a_lost_device_ends_the_engine():
    sim = Simulation()
    sim.add([1])
    sim.device.fail_in, sim.device.lost = "result", True
    with pytest.raises(DeviceError, match="fell off the bus"):
        sim.step()


@pytest.mark.parametrize("in_flight", [1, 2])
def test_logits_that_are_not_numbers_fail_one_request_though_another_shares_its_blocks(in_flight):
    sim = Simulation(in_flight=in_flight)
    sick, healthy = sim.add(range(9)), sim.add(range(9))
    sim.device.nan_at.add((sick, 10))
    sim.run()
    assert (sim.cached_tokens[healthy], sim.endings[healthy]) == (8, "length")
    assert "not numbers" in sim.endings[sick]
    assert len(sim.results[sick]) == 1


def lines_run_by(function):
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return count

    before = sys.gettrace()
    gc.disable()  # a collection would add the lines of others' finalisers and callbacks
    sys.settrace(count)
    try:
        function()
    finally:
        sys.settrace(before)
        gc.enable()
    return lines


@pytest.mark.parametrize("scarce", [{"max_num_seqs": 3}, {"blocks": 7}], ids=["rows", "blocks"])
def test_the_work_of_a_step_does_not_depend_on_how_many_wait(scarce):
    def work(waiting):
        sim = Simulation(host_blocks=4, priority_scheduling=True, **scarce)
        for index in range(waiting):
            sim.add([index % 12] * 5, max_tokens=9)
        return lines_run_by(lambda: [(sim.engine.step(), sim.engine.stats(), sim.abort(70 + n)) for n in range(30)])

    assert work(200) == work(5000)
