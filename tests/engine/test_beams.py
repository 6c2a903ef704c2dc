import random

import pytest
import torch

from crosswind.engine.beams import manager
from crosswind.engine.beams.stop_strings import BeamStopStrings, BeamText
from crosswind.engine.messages import BeamSearchConfig, NewRequest
from crosswind.sampling_params import RequestOutputKind, SamplingParams
from crosswind.text.input_processor import PreparedPrompt
from crosswind.text.output_processor import OutputProcessor
from crosswind.text.stop_strings import StopStrings
from crosswind.text.tools.reasoning import Reasoning, ReasoningState
from tests.support.front_end import input_processor
from tests.support.oracle import Oracle
from tests.support.reference import ids, random_prompts, running
from tests.support.simulation import Simulation
from tests.support.toy_model import search_alone

LONG_PROMPT = [*range(10)] * 8


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_beams_compute_and_hold_the_prompt_once(prefix_caching):
    sim, most_blocks = Simulation(prefix_caching=prefix_caching), 0
    sim.add(LONG_PROMPT, max_tokens=8, beams=BeamSearchConfig(4))
    while sim.engine.busy:
        sim.step()
        most_blocks = max(most_blocks, sim.engine.stats().used_blocks)
    sim.run()
    assert most_blocks <= 20 + 4 * 2
    assert sim.engine.stats().computed_tokens == 80 + 4 * 7 and sim.engine.stats().steps == 8
    assert sim.engine.stats().generated_tokens == 1 + 4 * 7


def test_a_fork_tells_the_device_only_where_the_beams_differ():
    sim = Simulation()
    sim.add(LONG_PROMPT, max_tokens=12, beams=BeamSearchConfig(4))
    sim.run()
    later = sim.device.steps[2:]
    assert any(step.copies for step in later) and not any(step.admitted for step in later)
    assert min(position for step in later for _, position, _ in step.new_tokens) >= 80
    assert min(index for step in later for _, index, _ in step.new_blocks) >= 20


@pytest.mark.parametrize("host_blocks", [0, 32])
@pytest.mark.parametrize("room", [{"max_num_seqs": 1}, {"blocks": 4}, {"max_tokens": 1}], ids=str)
def test_a_search_ends_where_only_one_beam_fits_at_a_time(room, host_blocks):
    sim = Simulation(in_flight=2, host_blocks=host_blocks, **room)
    request_id = sim.add([1, 2, 3, 4, 5, 6], max_tokens=10, beams=BeamSearchConfig(4))
    sim.run()
    assert len(sim.hypotheses[request_id]) == 4


@pytest.mark.parametrize("seed", range(5))
def test_beams_that_stop_strings_leave_no_way_on_are_given_back(seed):
    """Tokens are letters, and only three pairs of them are no stop string, so the search narrows."""
    letters = "abcdefghijkl"
    stops = [first + second for first in letters for second in letters if first + second not in ("aa", "ab", "ba")]
    beams = BeamSearchConfig(len(letters), early_stopping="never", token_bytes=[letter.encode() for letter in letters])
    sim, found = Simulation(), {}
    sim.add([seed], max_tokens=6, params=SamplingParams(stop=stops), beams=beams)
    for _ in range(30):
        found |= sim.engine.step().beam_results
    assert len(found[0]) == len(letters) and not sim.engine.busy and sim.engine.stats().used_blocks == 0


@pytest.fixture(scope="module")
def engine_and_oracle(tiny):
    with running(tiny(), block_size=8, num_gpu_blocks_override=12, max_model_len=64, async_scheduling=True) as engine:
        yield engine, Oracle(tiny())


@pytest.mark.slow
@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize(("length_penalty", "min_tokens"), [(1.0, 0), (0.0, 0), (2.0, 0), (-0.5, 3), (1.1, 3)])
def test_hypotheses_are_those_of_transformers(engine_and_oracle, length_penalty, min_tokens, early_stopping):
    """One token in eight stops a beam, so that hypotheses end at all lengths. The searches crowd each other out."""
    engine, oracle = engine_and_oracle
    prompts, stops = random_prompts(5, 16, 21), tuple(range(0, 1000, 8))
    params, beams = (
        SamplingParams(min_tokens=min_tokens, logprobs=1),
        BeamSearchConfig(3, length_penalty, early_stopping),
    )
    preemptions, found = engine.stats().preemptions, {}
    for index, prompt in enumerate(prompts):
        engine.add(NewRequest(index, prompt, params, 0, 14, stops, beams=beams))
    while engine.busy:
        found |= engine.step().beam_results
    assert engine.stats().preemptions > preemptions

    for index, prompt in enumerate(prompts):
        expected = oracle.model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt)),
            num_beams=3,
            num_return_sequences=3,
            max_new_tokens=14,
            min_new_tokens=min_tokens,
            eos_token_id=list(stops),
            pad_token_id=-1,
            length_penalty=length_penalty,
            early_stopping=early_stopping,
            return_dict_in_generate=True,
            output_scores=True,
        )
        sequences = [[token for token in row[len(prompt) :] if token >= 0] for row in expected.sequences.tolist()]
        assert [ids(tokens) for tokens, _ in found[index]] == sequences
        assert [score for _, score in found[index]] == pytest.approx(expected.sequences_scores.tolist(), rel=1e-4)
        best = found[index][0].tokens
        table = oracle.logprobs(prompt + ids(best))[len(prompt) - 1 : -1]
        assert [token.top.token_ids[0] for token in best] == table.argmax(-1).tolist()
        assert [token.top.rank for token in best] == [
            (row >= row[token.token_id]).sum() for row, token in zip(table, best, strict=True)
        ]


@pytest.mark.parametrize("state", ReasoningState)
def test_a_beam_stops_where_any_other_output_would(state):
    tokens = ["<think>", "</think>", "<", "/think>\n", "think>", "\n", " ", "a", "b", "ab\n"]
    request = NewRequest(
        0, [1], SamplingParams(), 0, 9, beams=BeamSearchConfig(1, 1, False, [*map(str.encode, tokens)])
    )
    PreparedPrompt("", None, [1], request.params, [request], None, 0).set_reasoning(Reasoning(state))
    draw = random.Random(0)
    for _ in range(400):
        stops = draw.sample(["\n", "ab", "b a", "think"], 2)
        ours, text, expected = (
            BeamStopStrings(stops, request.beams),
            BeamText(),
            StopStrings(stops, False, Reasoning(state)),
        )
        for token_id in draw.choices(range(len(tokens)), k=10):
            text, stopped = ours.append(text, token_id)
            assert stopped == bool(expected.feed(tokens[token_id])[1])
            if stopped:
                break


def test_a_large_result_comes_in_parts_and_is_the_same(monkeypatch):
    monkeypatch.setattr(manager, "RESULT_TOKENS_PER_STEP", 10)
    sim, processor, sizes = Simulation(), OutputProcessor(None), []
    sim.add([1, 2], max_tokens=6, params=SamplingParams(use_beam_search=True, n=5), beams=BeamSearchConfig(5))
    (request,) = sim.requests
    prepared = PreparedPrompt("", None, [1, 2], request.params, [request], None, 0)
    reply = processor.add(prepared, RequestOutputKind.FINAL_ONLY, lambda _: None)
    while sim.engine.busy:
        assert not reply.finished
        processor.read(outputs := sim.engine.step())
        sizes += [len(part.hypotheses) for part in outputs.partial_beam_results + outputs.beam_results]
    assert sizes == [2, 2, 1] and reply.finished
    assert [choice.token_ids for choice in reply.take().outputs] == search_alone(request, sim.config.max_model_len)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1, 3])
def test_the_models_suppressed_tokens_are_avoided_as_by_transformers(engine_and_oracle, width):
    (engine, oracle), (prompt,), suppressed = engine_and_oracle, random_prompts(9), list(range(100, 1000))
    params = SamplingParams(width, temperature=0, use_beam_search=width > 1, max_tokens=5, ignore_eos=True)
    (prepared,) = input_processor(generation_config={"suppress_tokens": suppressed}).read([prompt], [params])
    engine.add(*prepared.requests)
    tokens = []
    while engine.busy:
        outputs = engine.step()
        tokens += outputs.beam_results[0].hypotheses[0].tokens if outputs.beam_results else outputs.tokens
    options = {"num_beams": width, "max_new_tokens": 5, "eos_token_id": None, "suppress_tokens": suppressed}
    assert prompt + ids(tokens) == oracle.model.generate(torch.tensor([prompt]), **options)[0].tolist()
