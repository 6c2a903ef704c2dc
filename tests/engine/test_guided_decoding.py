import math
from concurrent.futures import Future
from functools import partial

import pytest

from crosswind.sampling_params import SamplingParams
from tests.support.logged import logged_warnings
from tests.support.simulation import Simulation
from tests.support.toy_model import ToyGrammars, ban_by_length


def test_a_request_waits_for_its_grammar_while_later_ones_run():
    sim = Simulation()
    guided, plain = sim.add([1, 2], constraint=0), sim.add([3])
    for _ in range(6):
        sim.step()
    assert list(sim.endings) == [plain] and guided not in sim.cached_tokens
    assert sim.engine.busy and sim.engine.stats().waiting == 1
    sim.run()
    assert sim.endings[guided] == "length"


def test_a_request_can_be_aborted_while_its_grammar_compiles():
    sim = Simulation()
    sim.abort(sim.add([1, 2], constraint=0))
    assert not sim.engine.busy
    sim.add([3])
    sim.run()


def test_a_guided_request_is_in_every_step_with_two_in_flight():
    sim = Simulation(in_flight=2)
    sim.add([1, 2], max_tokens=8, constraint=0)
    sim.add([3], max_tokens=8)
    sim.grammars.finish_compiling()
    for waited_for in range(1, 8):
        sim.step()
        assert len(sim.device.steps) == waited_for + 1
    assert sim.device.seeds == [[0, 1]] * 8
    sim.run()


def test_steps_are_guided_only_while_they_need_it():
    sim = Simulation()
    sim.add([1, 2], max_tokens=2, constraint=0)
    sim.add([3], max_tokens=4)
    sim.run()
    assert [step.guided for step in sim.device.steps] == [True, True, False, False]


@pytest.mark.parametrize(("constraint", "reason"), [(ToyGrammars.BROKEN, "broken"), (ToyGrammars.TOO_DEEP, "too deep")])
def test_a_grammar_that_fails_takes_only_its_own_request_along(constraint, reason):
    sim = Simulation(in_flight=2)
    doomed, sound = sim.add([1], constraint=constraint), sim.add([1], constraint=0)
    sim.run()
    assert reason in sim.endings[doomed] and sim.endings[sound] == "length"


def test_a_sampled_token_that_the_grammar_refuses_is_named_in_the_error_and_the_log():
    sim = Simulation()
    request_id = sim.add([1], max_tokens=8, constraint=0)
    sim.grammars.finish_compiling()
    for _ in range(3):
        sim.step()
    request = sim.scheduler.requests[request_id]
    request.grammar.advance = lambda token_id: False
    *earlier, refused = request.output_token_ids
    with logged_warnings() as messages:
        (failure,) = sim.engine.step().failed
    named = f"among [{refused}], after 2 output tokens."
    assert f"{named} The last were {earlier}." in failure.reason
    assert len(messages) == 1 and named in messages[0] and str(earlier) not in messages[0]


def exit_the_program(prompt, output, logits):
    raise SystemExit("enough")


@pytest.mark.parametrize(
    ("processor", "reason"),
    [
        (lambda prompt, output, logits: output[5], "IndexError: list index out of range"),
        (exit_the_program, "SystemExit: enough"),
        (lambda prompt, output, logits: logits[:1], "must return logits of shape (12,)"),
        (lambda prompt, output, logits: 3, "must return logits of shape (12,), not 3"),
        (lambda prompt, output, logits: logits - math.inf, "no token to draw"),
        (lambda prompt, output, logits: logits + math.nan, "not numbers"),
    ],
)
def test_so_does_a_processor_with_its_message(processor, reason):
    sim = Simulation(in_flight=2)
    doomed, sound = (
        sim.add([1], params=SamplingParams(logits_processors=[each])) for each in (processor, ban_by_length)
    )
    sim.run()
    assert reason in sim.endings[doomed] and sim.endings[sound] == "length"


@pytest.mark.parametrize("host_blocks", [0, 8])
def test_a_processor_is_called_once_for_each_token_despite_preemption_and_drafts(host_blocks):
    sim, seen = Simulation(blocks=5, host_blocks=host_blocks, in_flight=2, drafts="model"), []
    sim.add([5], max_tokens=19)
    watched = sim.add(
        [1, 2], max_tokens=16, params=SamplingParams(logits_processors=[lambda *call: seen.append(call[:2])])
    )
    sim.run()
    output = [token_id for token_id, _, _ in sim.results[watched]]
    assert seen == [([1, 2], output[:length]) for length in range(16)]
    assert sim.engine.stats().preemptions


@pytest.mark.parametrize("in_flight", [1, 2])
def test_a_request_whose_grammar_is_restarted_gives_the_same_tokens(in_flight):
    sim = Simulation(in_flight=in_flight)
    fill, restarted = sim.grammars.fill, []

    def restart(grammar):
        restarted.append(Future())
        restarted[-1].set_result(grammar)
        return restarted[-1]

    def break_once(grammars, masks):
        failures = fill(grammars, masks)
        if len(grammars[0].output) == 3 and not restarted:
            masks[0] = ~masks[0]
            return {0: partial(restart, grammars[0])}
        return failures

    sim.grammars.fill = break_once
    request_id = sim.add([1, 2], max_tokens=8, constraint=0)
    sim.run()
    assert restarted and sim.endings[request_id] == "length"


@pytest.mark.parametrize("in_flight", [1, 2])
def test_a_request_waits_for_a_slow_mask_in_its_row_while_the_others_run(in_flight):
    sim = Simulation(in_flight=in_flight)
    slow, plain = sim.add([1, 2], max_tokens=8, constraint=1), sim.add([3], max_tokens=8)
    sim.grammars.finish_compiling()
    for _ in range(10):
        sim.step()
    assert list(sim.endings) == [plain] and len(sim.results[slow]) == 1
    sim.run()
    assert sim.endings[slow] == "length" and sim.engine.stats().computed_tokens == 2 + 7 + 1 + 7


def test_a_request_that_is_preempted_while_it_waits_for_its_mask_goes_on():
    sim = Simulation(max_num_seqs=1, priority_scheduling=True)
    slow = sim.add([1, 2], max_tokens=8, constraint=1, priority=1)
    sim.grammars.finish_compiling()
    sim.step()
    urgent = sim.add([3], max_tokens=2)
    for _ in range(6):
        sim.step()
    assert list(sim.endings) == [urgent] and len(sim.results[slow]) == 1
    sim.run()
    assert sim.endings[slow] == "length"
