"""`sample` alone, on random logits."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from crosswind.backend import Admission, RowTable, Sampled, Step, StepResult
from crosswind.conformance.draws import Draw
from crosswind.conformance.harness import MAX_SEQUENCES, Harness, RunningEngine, expect
from crosswind.conformance.parts.forward_tensor import LONG_CONTEXT
from crosswind.conformance.sequences import ForwardChecker, NewTokens, Sequence

SETTINGS: dict[str, list[dict[str, Any]]] = {
    "greedy": [{"temperature": 0}],
    "temperature": [{"temperature": 1}, {"temperature": 0.3}, {"temperature": 0.01}, {"temperature": 1.9}],
    "top_k": [{"top_k": 1}, {"top_k": 2, "temperature": 2}, {"top_k": 40, "temperature": 2}, {"top_k": 900}],
    "a top_k of thousands": [{"top_k": 8000, "temperature": 2}],
    "top_p": [{"top_p": 0.5}, {"top_p": 0.9, "temperature": 1.5}, {"top_p": 1e-6}],
    "min_p": [{"min_p": 0.3}, {"min_p": 0.02, "temperature": 2}, {"min_p": 1}],
    "filters together": [{"top_k": 8, "top_p": 0.6, "temperature": 2}, {"min_p": 0.2, "top_p": 0.7, "temperature": 2}],
    "penalties": [
        {"temperature": 0, "repetition_penalty": 1.4},
        {"temperature": 0, "frequency_penalty": 0.4},
        {"temperature": 0, "presence_penalty": 1.2},
        {"top_k": 5, "repetition_penalty": 0.8, "frequency_penalty": 1.0, "presence_penalty": -0.5},
    ],
    "logit_bias and min_tokens": [{"logit_bias": {3: 14.0, 5: 13.5, 7: -100.0}}, {"temperature": 0, "min_tokens": 6}],
    "logprobs": [{"logprobs": 0}, {"logprobs": 20, "top_k": 3}, {"temperature": 0}, {"prompt_logprobs": 2}],
}
SETTINGS["all of them in one batch"] = [settings for group in SETTINGS.values() for settings in group]
DISTRIBUTIONS = ({"temperature": 0.8}, {"top_k": 12, "top_p": 0.8, "temperature": 2})
DISTRIBUTION_BATCHES = 25
SMALL_VOCABULARY = 2048  # checking a draw sorts its row, so larger vocabularies get fewer draws


def check_sampling(harness: Harness) -> None:
    with harness.start() as running, torch.inference_mode():
        sampler = _SamplerChecker(harness, running)
        small = running.setup.spec.vocab_size <= SMALL_VOCABULARY
        for name, group in SETTINGS.items():
            with harness.case(name):
                for count in (1, 3, MAX_SEQUENCES if small else len(group)):
                    sampler.check([sampler.draw(each) for each in itertools.islice(itertools.cycle(group), count)])
        with harness.case("a seed holds in any batch"):
            _seeds(sampler)
        with harness.case("a row of NaN harms no other"):
            _nan(sampler)
        for settings in DISTRIBUTIONS if harness.thorough and small else ():
            with harness.case(f"the distribution under {settings}"):
                _distribution(sampler, settings)


class _SamplerChecker:
    def __init__(self, harness: Harness, running: RunningEngine) -> None:
        self.harness, self.executor, self.setup = harness, running.executor, running.setup
        # `sample` gets logits in the dtype that `forward_tensor` gives them, where torch can say which that is.
        run = ForwardChecker(harness, running)
        batch = run.batch(np.ones(1, np.int64), run.layout((NewTokens(Sequence([0])),), [0]))
        logits = self.executor.runner.forward_tensor(batch)
        self.dtype = logits.dtype if isinstance(logits, torch.Tensor) else None

    def draw(self, settings: dict[str, Any]) -> Draw:
        """Its history holds the likeliest tokens, and its stop token is the best, so each setting has an effect."""
        random = self.harness.random
        logits = torch.from_numpy(2.5 * random.standard_normal(self.setup.spec.vocab_size))
        rounded = logits.to(self.dtype or torch.float32).float().numpy()
        likeliest = logits.topk(6).indices.tolist()
        prompt_length = int(random.integers(2, 6))
        token_ids = random.choice(likeliest, prompt_length + random.integers(10)).tolist()
        if any("penalty" in name for name in settings) and random.integers(2):  # a long history counts to its end
            token_ids, prompt_length = [int(logits.argmin())] * LONG_CONTEXT + token_ids, LONG_CONTEXT + prompt_length
        position = prompt_length - 1 if "prompt_logprobs" in settings else len(token_ids)
        return Draw(rounded, settings, int(random.integers(2**63)), token_ids, prompt_length, position, likeliest[:1])

    def sample(self, draws: list[Draw]) -> StepResult:
        executor, count = self.executor, len(draws)
        rows = self.harness.random.permutation(MAX_SEQUENCES)[:count].tolist()
        step = Step(rows, [draw.position - 1 for draw in draws], [1] * count, [1] * count)
        history = np.full((MAX_SEQUENCES, self.setup.max_model_len), -1, np.int32)
        for row, draw in zip(rows, draws, strict=True):
            history[row, : len(draw.token_ids)] = draw.token_ids
            step.admitted.append(
                Admission(row, draw.token_ids, draw.prompt_length, draw.params, draw.seed, draw.stop_token_ids)
            )
        *_, sampling = RowTable(self.setup).apply(step, executor.to_device(history))
        given = np.stack([draw.logits for draw in draws])
        logits = executor.to_device(given.copy())
        logits = logits.to(self.dtype) if self.dtype else logits
        sampled = executor.runner.sample(logits, sampling)
        expect(np.array_equal(executor.to_host(logits), given, equal_nan=True), "sample changes the logits.")
        return Sampled(*map(executor.to_host, sampled.arrays())).result(sampling.num_top)

    def check(self, draws: list[Draw]) -> None:
        result = self.sample(draws)
        for index, (draw, token_id, logprob) in enumerate(zip(draws, result.token_ids, result.logprobs, strict=True)):
            draw.check_token(token_id, self.harness.capabilities.shared_noise)
            draw.check_report(token_id, logprob, result.top.get(index))


def _seeds(sampler: _SamplerChecker) -> None:
    draws = [sampler.draw({"temperature": 2}) for _ in range(12)]
    together = sampler.sample(draws).token_ids
    alone = [sampler.sample([draw]).token_ids[0] for draw in draws[:3]]
    reordered = sampler.sample([sampler.draw({"temperature": 0}), *draws[::-1]]).token_ids[:0:-1]
    expect(alone == together[:3], f"the same seeds give {together[:3]} in a batch, and {alone} alone.")
    expect(reordered == together, f"the same seeds give {together} in one order, and {reordered} in another.")
    first = replace(draws[0], token_ids=[1] * 20, position=10)
    for field, variants in (
        ("seed", [replace(first, seed=seed) for seed in range(10)]),
        ("position", [replace(first, position=position) for position in range(10, 20)]),
    ):
        tokens = sampler.sample(variants).token_ids
        expect(len(set(tokens)) > 3, f"ten draws that differ in their {field} give {tokens}.")


def _nan(sampler: _SamplerChecker) -> None:
    for settings in ({"temperature": 0}, {}, {"top_k": 5, "top_p": 0.5, "min_p": 0.1}, {"logprobs": 2}):
        valid = sampler.draw(settings)
        result = sampler.sample([replace(valid, logits=np.full_like(valid.logits, np.nan)), valid])
        token_id, logprob = result.token_ids[0], result.logprobs[0]
        expect(
            0 <= token_id < len(valid.logits) and logprob != logprob,
            f"{valid}, logits of NaN give token {token_id} and logprob {logprob}, not a valid token and NaN.",
        )
        valid.check_token(result.token_ids[1], sampler.harness.capabilities.shared_noise)


def _distribution(sampler: _SamplerChecker, settings: dict[str, Any]) -> None:
    """Counts of the ten likeliest tokens, and of the rest as one, each within five standard deviations."""
    draw, total = sampler.draw(settings), DISTRIBUTION_BATCHES * MAX_SEQUENCES
    counts = np.zeros(len(draw.logits))
    for seeds in np.arange(total).reshape(-1, MAX_SEQUENCES).tolist():
        np.add.at(counts, sampler.sample([replace(draw, seed=seed) for seed in seeds]).token_ids, 1)
    probabilities = draw.probabilities()
    order = np.argsort(-probabilities)
    seen, shares = (np.add.reduceat(values[order], np.arange(11)) for values in (counts, probabilities))
    deviations = np.sqrt(total * shares * (1 - shares).clip(0))
    expect(
        (np.abs(seen - total * shares) <= 5 * deviations + 1).all(),
        f"{total} draws fall on the best tokens as {seen.tolist()}, not about {(total * shares).round().tolist()}.",
    )
