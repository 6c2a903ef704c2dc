import itertools
import time

import pytest

from crosswind import SamplingParams
from crosswind.errors import EngineError, InputError
from crosswind.llm import in_order
from crosswind.llm.offline import PROMPTS_PER_READ
from tests.support.front_end import cpu_llm, greedy

SEQUENCES = 4
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm(talking):
    with cpu_llm(talking, max_num_seqs=SEQUENCES) as llm:
        yield llm


class Endless:
    def __init__(self):
        self.read = 0

    def __iter__(self):
        while True:
            self.read += 1
            yield "the dog"


def ids(outcomes):
    return [[choice.token_ids for choice in outcome.outputs] for outcome in outcomes]


def one_slow_then_quick(tokens):
    return itertools.chain([greedy(max_tokens=tokens, ignore_eos=True)], itertools.repeat(greedy(max_tokens=1)))


def test_it_gives_what_generate_gives_in_the_same_order(llm):
    prompts = ["the dog " * (1 + i % 5) for i in range(50)]
    params = [SamplingParams(n=1 + i % 2, seed=i, max_tokens=1 + i * 7 % 11) for i in range(50)]
    assert ids(llm.generate_iter(iter(prompts), iter(params))) == ids(llm.generate(prompts, params, use_tqdm=False))


def test_a_bad_prompt_costs_only_itself(llm):
    prompts = ["a"] * PROMPTS_PER_READ + [[], HI, [{"content": "no role"}], "a " * 3000, "a"]
    *_, empty, chat, no_role, too_long, last = llm.generate_iter(prompts, greedy())
    assert [(type(error), error.index) for error in (empty, no_role, too_long)] == [
        (InputError, PROMPTS_PER_READ + offset) for offset in (0, 2, 3)
    ]
    assert ids([chat]) == ids(llm.chat(HI, greedy(), use_tqdm=False)) and last.finished


def test_one_object_that_keeps_changing_gives_each_prompt_its_own_values(llm):
    def lengths():
        params = greedy(ignore_eos=True)
        for params.max_tokens in itertools.count(1):
            yield params

    assert [len(output.outputs[0].token_ids) for output in llm.generate_iter(["a"] * 3, lengths())] == [1, 2, 3]


def test_a_slow_caller_is_not_run_far_ahead_of(llm):
    prompts = Endless()
    for _ in itertools.islice(llm.generate_iter(prompts, greedy(max_tokens=1)), 100):
        while llm.stats().running or llm.stats().waiting:
            time.sleep(0.001)
    assert prompts.read <= 100 + 4 * SEQUENCES + PROMPTS_PER_READ


def test_later_prompts_run_while_a_slow_one_holds_up_the_output(llm):
    prompts = Endless()
    first = next(llm.generate_iter(prompts, one_slow_then_quick(500)))
    assert len(first.outputs[0].token_ids) == 500 and prompts.read > 4 * (2 * SEQUENCES + PROMPTS_PER_READ)


def test_what_waits_behind_a_slow_prompt_is_bounded(llm, monkeypatch):
    monkeypatch.setattr(in_order, "MAX_BUFFERED_TOKENS", 20 * in_order.OUTPUT_OVERHEAD_TOKENS)
    prompts = Endless()
    next(llm.generate_iter(prompts, one_slow_then_quick(300)))
    assert prompts.read <= 20 + 2 * SEQUENCES + PROMPTS_PER_READ


@pytest.mark.parametrize("good", [0, 3, PROMPTS_PER_READ, PROMPTS_PER_READ + 3])
def test_an_error_of_the_source_comes_after_the_prompts_before_it(llm, good):
    def prompts():
        yield from ["a"] * good
        raise OSError("the share is gone")

    outputs = []
    with pytest.raises(OSError, match="share is gone"):
        outputs.extend(llm.generate_iter(prompts(), greedy(max_tokens=2)))
    assert len(outputs) == good


def test_mistakes_in_the_call_itself_are_raised(llm):
    with pytest.raises(InputError, match="iterable of prompts"):
        llm.generate_iter("the dog")
    with pytest.raises(InputError, match="ran out at prompt 1"):
        list(llm.generate_iter(["a", "a"], [greedy()]))


def test_dropping_the_iterator_aborts_the_rest(llm):
    params = itertools.chain([greedy(max_tokens=1)], itertools.repeat(greedy(max_tokens=None, ignore_eos=True)))
    next(llm.generate_iter(Endless(), params))
    stats = llm.stats()
    assert (stats.running, stats.waiting) == (0, 0)


def test_an_engine_that_ends_is_raised_and_not_blamed_on_the_prompts(talking):
    llm = cpu_llm(talking)
    outcomes = llm.generate_iter(["a", "a", "a"], [greedy(max_tokens=n, ignore_eos=True) for n in (1, 2000, 2000)])
    next(outcomes)
    llm.close()
    with pytest.raises(EngineError, match="closed"):
        next(outcomes)
