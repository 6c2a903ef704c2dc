"""What a trainer asks of an engine: sleep, new weights, and the logprobs that tokens were drawn with."""

from dataclasses import replace

import numpy as np
import torch

from crosswind.conformance.harness import Harness, expect, expect_close
from crosswind.conformance.reference import Context, Reference
from crosswind.conformance.requests import PLAIN, GenerationChecker, run_to_end
from crosswind.engine.messages import NewRequest
from crosswind.engine.sleep import TAGS
from crosswind.sampling_params import SamplingParams
from crosswind.weights.reading import Checkpoint

TEMPERATURE, TOP_K = 0.5, 3


def check_sleep(harness: Harness) -> None:
    with harness.start() as running, harness.case("generation after waking"):
        run, manager = GenerationChecker(harness, running), running.engine.sleep_manager
        for _ in range(2):
            run.generate(run.requests([13, 40], PLAIN, max_tokens=4))
            running.engine.discard_cached_tokens()
            manager.sleep(1)
            manager.wake_up(TAGS)
        run.generate(run.requests([13, 40], PLAIN, max_tokens=4))


def check_updates(harness: Harness) -> None:
    """The engine starts on random weights, and gets the checkpoint's."""
    setup = harness.prepare().setup
    with harness.start(load_format="dummy") as running, harness.case("generation after an update"):
        checkpoint, manager = Checkpoint(setup.folder, "auto"), running.engine.sleep_manager
        for name in checkpoint.names():
            manager.check_weights([(name, tuple((tensor := checkpoint.read(name)).shape))])
            manager.update_weight(name, tensor)
        run = GenerationChecker(harness, running._replace(reference=Reference(setup)))
        run.generate(run.requests([13, 40], PLAIN, max_tokens=4))


def check_processed_logprobs(harness: Harness) -> None:
    with harness.start(logprobs_mode="processed_logprobs") as (engine, _, setup, reference), harness.case("top-k"):
        prompt, params = harness.tokens(13, setup), SamplingParams(temperature=TEMPERATURE, top_k=TOP_K)
        request = NewRequest(0, prompt.tolist(), replace(params, logprobs=TOP_K), seed=0, max_tokens=1)
        (token,) = (token for step in run_to_end(engine, [request]) for token in step.tokens)
        assert token.top
        with torch.inference_mode():
            (logits,) = reference.forward(Context(), prompt, 1)
        kept = logits[token.top.token_ids] / TEMPERATURE
        expected, reported = kept - np.logaddexp.reduce(kept), np.array(token.top.logprobs)
        scale = 2 * harness.tolerance(logits) / harness.bound / TEMPERATURE
        # In 16 bits another token may tie with the last one, and is then kept too. Only differences are sure.
        expect_close((reported - reported[0])[None], (expected - expected[0])[None], harness.bound, "logprobs", scale)
        expect(np.exp(reported).sum() > 0.5, "the tokens that top-k keeps do not hold the probability.")
