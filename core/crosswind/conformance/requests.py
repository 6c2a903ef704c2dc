"""Runs requests through the engine, and checks each of their tokens against the reference."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from crosswind.backend import Adapter
from crosswind.conformance.draws import Draw
from crosswind.conformance.harness import Harness, RunningEngine, expect
from crosswind.conformance.reference import Context, Reference
from crosswind.engine.engine import Engine
from crosswind.engine.messages import EngineOutputs, NewRequest, Token
from crosswind.sampling_params import SamplingParams

GREEDY: dict[str, Any] = {"temperature": 0}
PLAIN = (GREEDY, {"temperature": 0.9}, {"top_k": 6, "temperature": 1.5}, {"top_p": 0.6, "min_p": 0.05})
SPECIAL = (
    {"temperature": 0, "repetition_penalty": 1.3, "logprobs": 3},
    {"temperature": 0, "logit_bias": {7: 20.0, 9: 19.0}, "frequency_penalty": 2.0, "presence_penalty": 1.0},
)

Rule = Callable[[Sequence[int]], NDArray[np.bool_]]
"""From a request's output so far to the tokens that may follow."""


class CheckedRequest(NamedTuple):
    prompt: list[int]
    settings: dict[str, Any]
    max_tokens: int
    adapter: Adapter | None = None
    rule: Rule | None = None
    masked: bool = False
    """The rule is the request's constraint. If not, a logits processor in its settings applies it."""


def run_to_end(engine: Engine, requests: Iterable[NewRequest]) -> list[EngineOutputs]:
    """What each step has reported. No request may fail."""
    for request in requests:
        engine.add(request)
    steps = []
    while engine.busy:
        steps.append(engine.step())
        expect(not steps[-1].failed, f"a request fails: {steps[-1].failed}")
    return steps


class GenerationChecker:
    def __init__(self, harness: Harness, running: RunningEngine) -> None:
        self.harness = harness
        self.engine, _, self.setup, reference = running
        self.references: dict[Adapter | None, Reference] = {None: reference}
        self.request_ids = itertools.count()

    def requests(
        self, lengths: Sequence[int], settings: Sequence[dict[str, Any]], max_tokens: int = 6, prefix: int = 0
    ) -> list[CheckedRequest]:
        shared = self.harness.tokens(prefix, self.setup).tolist()
        prompts = [shared + self.harness.tokens(length, self.setup).tolist() for length in lengths]
        return [CheckedRequest(prompt, each, max_tokens) for prompt, each in zip(prompts, itertools.cycle(settings))]

    def generate(self, requests: list[CheckedRequest], failing: Sequence[int] = ()) -> None:
        """Run them to their ends, and check every token against the reference's logits."""
        outputs: dict[int, list[Token]] = {next(self.request_ids): [] for _ in requests}
        for request_id, request in zip(outputs, requests, strict=True):
            new = NewRequest(
                request_id, request.prompt, SamplingParams(**request.settings), request_id, request.max_tokens
            )
            new.adapter, new.constraint = request.adapter, request.rule if request.masked else None
            self.engine.add(new)
        failures: dict[int, str] = {}
        while self.engine.busy:
            progress = self.engine.step()
            failures |= {failure.request_id: failure.reason for failure in progress.failed}
            for token in progress.tokens:
                outputs[token.request_id].append(token)

        shared = Context()  # the reference computes what all the prompts share only once
        columns = zip(*(request.prompt[:-1] for request in requests), strict=False)
        if prefix := [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]:
            self.references[None].forward(shared, np.array(prefix), 0)
        for index, (request, (request_id, tokens)) in enumerate(zip(requests, outputs.items(), strict=True)):
            name = f"request {index} of {len(requests)}, with a prompt of {len(request.prompt)} tokens"
            expect((request_id in failures) == (index in failing), f"{name}: {failures.get(request_id, 'no failure')}")
            if index not in failing:
                self.check_tokens(request, tokens, Context() if request.adapter else shared.fork(shared.length))

    @torch.inference_mode()
    def check_tokens(
        self,
        request: CheckedRequest,
        tokens: list[Token],
        context: Context,
        earlier: Sequence[int] = (),
        drawn: bool = True,
    ) -> None:
        """`earlier` is output that comes before `tokens`. Of tokens that were not `drawn`, only the reports count."""
        if request.adapter not in self.references:
            self.references[request.adapter] = Reference(self.setup, request.adapter)
        token_ids = [*request.prompt, *earlier, *(token.token_id for token in tokens[-request.max_tokens :])]
        logits = self.references[request.adapter].forward(
            context, np.array(token_ids[context.length : -1]), len(tokens)
        )
        for position, (row, token) in enumerate(zip(logits, tokens, strict=True), len(token_ids) - len(tokens)):
            tolerance = self.harness.tolerance(row)
            allowed = request.rule(token_ids[len(request.prompt) : position]) if request.rule else None
            draw = Draw(
                row, request.settings, token.request_id, token_ids, len(request.prompt), position, allowed=allowed
            )
            draw.check_report(token.token_id, token.logprob, token.top, tolerance)
            if drawn:
                draw.check_token(token.token_id, self.harness.capabilities.shared_noise, tolerance)
