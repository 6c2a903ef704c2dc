"""Beam search, through the engine. Every backend needs `Step.new_tokens` for it, and copies of blocks."""

from crosswind.conformance.harness import Harness, expect
from crosswind.conformance.reference import Context
from crosswind.conformance.requests import GREEDY, CheckedRequest, GenerationChecker, run_to_end
from crosswind.engine.messages import BeamSearchConfig, NewRequest
from crosswind.sampling_params import SamplingParams

WIDTH, DEPTH = 4, 6


def check_beams(harness: Harness) -> None:
    with harness.start() as running, harness.case("beams that fork across the end of a block"):
        run = GenerationChecker(harness, running)
        prompt = harness.tokens(max(harness.block_size - 2, 2), running.setup).tolist()
        request = NewRequest(0, prompt, SamplingParams(**GREEDY), 0, DEPTH, beams=BeamSearchConfig(WIDTH))
        results = (result for step in run_to_end(running.engine, [request]) for result in step.beam_results)
        hypotheses = [hypothesis for result in results for hypothesis in result.hypotheses]
        expect(len(hypotheses) == WIDTH, f"a search of width {WIDTH} ends with {len(hypotheses)} hypotheses.")
        for hypothesis in hypotheses:
            run.check_tokens(CheckedRequest(prompt, GREEDY, DEPTH), hypothesis.tokens, Context(), drawn=False)
