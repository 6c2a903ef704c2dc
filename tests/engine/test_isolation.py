"""One request within the limits must not cost the product of two of them, in host work or in memory."""

import random
import tracemalloc
from types import SimpleNamespace

import pytest

from crosswind.backend import Deferred, StepResult, TopLogprobs
from crosswind.engine import block_manager
from crosswind.engine.beams.scorer import BeamNode, BeamScorer
from crosswind.engine.block_manager import BlockManager
from crosswind.engine.cache_config import CacheConfig
from crosswind.engine.engine import Engine
from crosswind.engine.messages import BeamSearchConfig, NewRequest
from crosswind.engine.request import SharedPrompt
from crosswind.engine.scheduler import Scheduler
from crosswind.engine.scheduler_config import SchedulerConfig
from crosswind.engine.speculation.decoder import SpeculativeDecoder
from crosswind.engine.speculation.ngram import NgramProposer
from crosswind.sampling_params import SamplingParams
from tests.engine.test_scheduler import lines_run_by
from tests.support.simulation import Simulation

MIB = 1 << 20
PARAMS = SamplingParams()
CONFIG = SchedulerConfig(max_model_len=1 << 15, max_num_seqs=64, max_num_batched_tokens=8192, max_logit_rows=256)


class NullExecutor:
    """Unlike the simulation's, it keeps nothing, so all work and memory are the engine's."""

    def __init__(self):
        self.admitted_tokens = []  # in each step

    def submit(self, step):
        self.admitted_tokens.append(sum(len(admission.token_ids) for admission in step.admitted))
        count = sum(step.logit_counts)
        top = TopLogprobs(1, list(range(64)), [-1.0 - token_id for token_id in range(64)])
        return Deferred(lambda: StepResult([1] * count, [-1.0] * count, dict.fromkeys(range(count), top)))

    def load_adapter(self, slot, adapter):
        pass


def make_engine(ngram=False):
    scheduler, executor = Scheduler(CONFIG, BlockManager(CacheConfig(16, 4096))), NullExecutor()
    callbacks = [SpeculativeDecoder(NgramProposer(), scheduler, 4, 64)] if ngram else []
    return Engine(SimpleNamespace(vocab_size=1 << 16), scheduler, executor, 2, 0, callbacks), executor


def add_choices(engine, prompt, n, group=0, max_tokens=2, **fields):
    for choice in range(n):
        engine.add(NewRequest(group * n + choice, prompt, PARAMS, choice, max_tokens, sibling_group=group, **fields))


def run(engine):
    while engine.busy:
        assert not engine.step().failed


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_choices_share_their_prompt():
    (engine, _), prompt = make_engine(), list(range(32_000))
    assert peak_bytes(lambda: add_choices(engine, prompt, 1024)) < 2 * MIB  # a copy for each would be 125 MiB


def test_the_prompts_of_one_call_share_their_stop_tokens():
    (engine, _), stops = make_engine(), tuple(range(10_000))
    assert peak_bytes(lambda: [add_choices(engine, [1], 1, group, stop_token_ids=stops) for group in range(99)]) < MIB


def test_queued_beam_searches_share_their_stop_strings_and_keep_no_set_of_their_prompt():
    (engine, _), prompt, beams = make_engine(), list(range(1000)), BeamSearchConfig(2)
    params = SamplingParams(stop=[f"{index:01000}" for index in range(256)], repetition_penalty=1.1)
    requests = [NewRequest(index, prompt, params, 0, 4, beams=beams) for index in range(100)]
    assert peak_bytes(lambda: [engine.add(request) for request in requests]) < 1.5 * MIB


@pytest.mark.parametrize("beams", [False, True])
def test_a_prompt_is_hashed_once_and_its_choices_are_admitted_over_several_steps(beams, monkeypatch):
    hashed, sha256 = [], block_manager.sha256
    monkeypatch.setattr(block_manager, "sha256", lambda data: hashed.append(None) or sha256(data))
    (engine, executor), prompt = make_engine(), list(range(32_001))
    if beams:
        engine.add(NewRequest(0, prompt, PARAMS, 0, 3, beams=BeamSearchConfig(64)))
    else:
        add_choices(engine, prompt, 64)
    run(engine)
    assert len(hashed) == 2000
    assert sum(executor.admitted_tokens) >= 64 * len(prompt)
    assert max(executor.admitted_tokens) < CONFIG.max_admitted_tokens + len(prompt) + 3
    assert engine.stats().computed_tokens < len(prompt) + 64 * 3


@pytest.mark.slow
def test_choices_share_the_ngram_index_of_their_prompt():
    def peak(n):
        engine, _ = make_engine(ngram=True)
        add_choices(engine, random.Random(0).choices(range(50_000), k=8000), n, max_tokens=12)
        return peak_bytes(lambda: run(engine))

    assert peak(16) < 2 * peak(1)


def test_choices_that_share_a_prompt_do_not_share_their_outputs_in_the_prefix_cache():
    sim = Simulation()
    first, second = (sim.add(range(6), max_tokens=12, sibling_group=0) for _ in range(2))
    sim.run()
    turns = [sim.add([*range(6), *(token_id for token_id, _, _ in sim.results[each])]) for each in (first, second)]
    sim.run()
    assert sim.results[first] != sim.results[second]
    assert [sim.cached_tokens[turn] for turn in turns] == [16, 16]


def test_a_round_of_beam_search_does_not_look_at_width_squared_candidates():
    def work(width):
        new = NewRequest(0, [1], PARAMS, 0, 9, beams=BeamSearchConfig(width))
        scorer = BeamScorer(new, SharedPrompt(new, CONFIG), 9)
        top = TopLogprobs(1, list(range(width)), [-float(token_id) for token_id in range(width)])
        beams = [BeamNode(-index / 10) for index in range(width)]
        return lines_run_by(lambda: scorer.step(beams, [top] * width))

    assert work(500) < 11 * work(50)


def test_aborting_a_long_queue_takes_the_same_work_for_each_request():
    def work(count):
        engine, _ = make_engine()
        add_choices(engine, [1, 2, 3], count)
        engine.step()
        return lines_run_by(lambda: (engine.abort(range(count)), run(engine)))

    assert work(5000) < 11 * work(500)
