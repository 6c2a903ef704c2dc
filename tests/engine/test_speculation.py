"""On the simulated device, where `Simulation.run` holds every output to what the request yields without drafts."""

import logging
import random

import pytest

from crosswind.engine.speculation.ngram import NgramIndex
from tests.support.simulation import Simulation
from tests.support.toy_model import LOOPING, SCORING, run_alone

PROMPT = [3, 1, 4, 1, 5, 9]
both_proposers = pytest.mark.parametrize("drafts", ["ngram", "model"])


def index_of(token_ids, sizes=(2, 3, 4)):
    index = NgramIndex(sizes)
    for _ in range(1 + len(token_ids) // 500):
        index.update(token_ids)
    return index


def draft_tokens_while(sim, request_id, more_tokens):
    before, goal = sim.engine.stats().draft_tokens, len(sim.results[request_id]) + more_tokens
    while len(sim.results[request_id]) < goal:
        sim.step()
    return sim.engine.stats().draft_tokens - before


@pytest.mark.parametrize("padding", [0, 50, 3000])
def test_the_longest_match_wins_over_a_later_one(padding):
    token_ids = [1, 2, 3, 4, 10, 11, 12, *range(100, 100 + padding), 3, 4, 20, 21, 1, 2, 3, 4]
    assert index_of(token_ids).predict(token_ids, 3) == [10, 11, 12]


def test_a_guess_that_reaches_the_end_goes_round():
    token_ids = [9, 1, 2, 1, 2]
    assert index_of(token_ids).predict(token_ids, 5) == [1, 2, 1, 2, 1]


def test_a_token_costs_the_same_however_long_the_context():
    class Counted(list):
        reads = 0

        def __getitem__(self, where):
            found = super().__getitem__(where)
            self.reads += len(found) if isinstance(where, slice) else 1
            return found

    def reads_for_one_more(length):
        token_ids = Counted(range(length))
        index = index_of(token_ids)
        token_ids.append(7)
        token_ids.reads = 0
        index.update(token_ids)
        return token_ids.reads

    assert reads_for_one_more(20_000) == reads_for_one_more(50) > 0


def test_a_lookup_stops_drafting_where_matches_mislead_and_begins_again_where_they_hold():
    rng, token_ids, index = random.Random(0), [], NgramIndex((1, 2))

    def drafted_over(new_token_ids):
        count = 0
        for token_id in new_token_ids:
            token_ids.append(token_id)
            index.update(token_ids)
            count += index.num_likely_tokens(4, threshold=0.3)
        return count

    assert drafted_over(rng.randrange(20) for _ in range(300)) < 30
    assert drafted_over(token_ids[100:150]) > 100


@both_proposers
@pytest.mark.parametrize("in_flight", [1, 2])
def test_accepted_drafts_save_steps_and_are_counted(drafts, in_flight, caplog):
    sim = Simulation(drafts=drafts, in_flight=in_flight)
    sim.add(PROMPT, max_tokens=100, params=LOOPING)
    sim.run()
    stats = sim.engine.stats()
    assert stats.steps == 100 - stats.accepted_tokens < 75
    assert stats.drafts < stats.draft_tokens <= 4 * stats.drafts
    with caplog.at_level(logging.INFO, "crosswind"):
        sim.engine.close()
    assert f"{stats.accepted_tokens} of {stats.draft_tokens} drafted tokens accepted" in caplog.text


def test_a_stop_token_ends_the_output_in_the_middle_of_an_accepted_run():
    cut_runs = 0
    for stop in range(12):
        sim = Simulation(drafts="model")
        sim.draft_device.mistakes = lambda digest: 0
        request_id = sim.add(PROMPT, max_tokens=30, stop_token_ids=(stop,))
        sim.run()
        stats = sim.engine.stats()
        cut_runs += stats.steps + stats.accepted_tokens > len(sim.results[request_id])
    assert cut_runs > 3


def test_a_request_without_a_match_keeps_two_steps_in_flight():
    sim = Simulation(drafts="ngram", in_flight=2)
    sim.add([20, 21, 22], max_tokens=4)
    assert len({token_id for token_id, _, _ in run_alone(sim.requests[0], 99)[:2]}) == 2
    for waited_for in (1, 2, 3):
        sim.step()
        assert len(sim.device.steps) == waited_for + 1


def test_the_step_after_one_that_verified_is_submitted_before_its_tokens_are_handed_over():
    sim = Simulation(drafts="ngram", in_flight=2)
    request_id = sim.add(PROMPT, max_tokens=100, params=LOOPING)
    while len(sim.results[request_id]) < 90:
        sim.step()
        assert len(sim.device.steps) > sim.device.waited_for
    assert sim.engine.stats().drafts > 10


def test_a_draft_model_rests_while_it_is_wrong_and_returns_when_it_is_right():
    sim = Simulation(drafts="model", blocks=256)
    sim.draft_device.mistakes = lambda digest: 1
    request_id = sim.add(PROMPT, max_tokens=500)
    draft_tokens_while(sim, request_id, 60)
    steps = len(sim.draft_device.steps)
    assert 0 < draft_tokens_while(sim, request_id, 150) < 50
    assert len(sim.draft_device.steps) - steps < 50
    sim.draft_device.mistakes = lambda digest: 0
    draft_tokens_while(sim, request_id, 80)
    assert draft_tokens_while(sim, request_id, 50) >= 40


@both_proposers
def test_a_large_batch_drafts_nothing_until_it_has_shrunk(drafts):
    sim = Simulation(drafts=drafts, blocks=256, max_num_seqs=16)
    last = sim.add(PROMPT, max_tokens=80, params=LOOPING)
    for _ in range(9):
        sim.add(PROMPT, max_tokens=30, params=LOOPING)
    assert draft_tokens_while(sim, last, 30) == 0 and not sim.draft_device.steps
    assert draft_tokens_while(sim, last, 40) > 10
    sim.run()


def test_the_draft_model_reads_a_long_prompt_in_chunks_and_a_cached_one_not_again():
    sim = Simulation(drafts="model", max_tokens=16)
    prompt = [*range(12)] * 5
    sim.add(prompt, max_tokens=12)
    sim.run()
    first = len(sim.draft_device.steps)
    assert [step.q_lens for step in sim.draft_device.steps[:3]] == [[16]] * 3
    sim.add(prompt, max_tokens=12)
    sim.run()
    assert sim.draft_device.steps[first].starts[0] >= 56


def test_the_draft_model_writes_a_shared_block_once_though_the_blocks_before_it_differ():
    sim, prompt = Simulation(drafts="model", block_size=2), [*PROMPT, 2, 6, 5]
    sim.add(prompt[:3], max_tokens=1)
    sim.run()
    scored = sim.add(prompt, max_tokens=12, params=SCORING)  # it takes no cached block
    cached = sim.add([*prompt, 7], max_tokens=12)
    sim.step()
    tables = [sim.scheduler.block_manager.tables[sim.scheduler.requests[each]][0].blocks for each in (scored, cached)]
    assert tables[0][0] != tables[1][0] and tables[0][1:4] == tables[1][1:4]
    sim.run()
    assert any(len(step.rows) == 2 for step in sim.draft_device.steps)


def test_drafts_take_only_the_blocks_that_are_free():
    sim = Simulation(drafts="model", blocks=4, block_size=4)
    sim.draft_device.mistakes = lambda digest: 0
    for start in (1, 2):
        sim.add([start] * 5, max_tokens=4)
    sim.run()
    assert sim.engine.stats().accepted_tokens and not sim.engine.stats().preemptions
