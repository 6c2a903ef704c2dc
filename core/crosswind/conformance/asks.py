"""Runs requests through the engine, and judges each of their tokens by the reference."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from crosswind.backend import Adapter
from crosswind.conformance.draws import Draw
from crosswind.conformance.harness import Harness, Running, expect
from crosswind.conformance.reference import Context, Reference
from crosswind.engine.messages import NewRequest, Token
from crosswind.sampling_params import SamplingParams

GREEDY: dict[str, Any] = {"temperature": 0}
PLAIN = (GREEDY, {"temperature": 0.9}, {"top_k": 6, "temperature": 1.5}, {"top_p": 0.6, "min_p": 0.05})
SPECIAL = (
    {"temperature": 0, "repetition_penalty": 1.3, "logprobs": 3},
    {"temperature": 0, "logit_bias": {7: 20.0, 9: 19.0}, "frequency_penalty": 2.0, "presence_penalty": 1.0},
)

Rule = Callable[[Sequence[int]], NDArray[np.bool_]]
"""From a request's output so far to the tokens that may follow."""


class Ask(NamedTuple):
    prompt: list[int]
    settings: dict[str, Any]
    max_tokens: int
    adapter: Adapter | None = None
    rule: Rule | None = None
    masked: bool = False
    """The rule is the request's constraint. If not, a processor among its settings keeps to it."""


class Generations:
    def __init__(self, trial: Harness, running: Running) -> None:
        self.trial = trial
        self.engine, _, self.setup, reference = running
        self.references: dict[Adapter | None, Reference] = {None: reference}
        self.request_ids = itertools.count()

    def asks(
        self, lengths: Sequence[int], settings: Sequence[dict[str, Any]], max_tokens: int = 6, prefix: int = 0
    ) -> list[Ask]:
        shared = self.trial.tokens(prefix, self.setup).tolist()
        prompts = [shared + self.trial.tokens(length, self.setup).tolist() for length in lengths]
        return [Ask(prompt, each, max_tokens) for prompt, each in zip(prompts, itertools.cycle(settings))]

    def generate(self, asks: list[Ask], failing: Sequence[int] = ()) -> None:
        """Run them to their ends, and judge every token by the reference's logits for what came before it."""
        outputs: dict[int, list[Token]] = {next(self.request_ids): [] for _ in asks}
        for request_id, ask in zip(outputs, asks, strict=True):
            request = NewRequest(request_id, ask.prompt, SamplingParams(**ask.settings), request_id, ask.max_tokens)
            request.adapter, request.constraint = ask.adapter, ask.rule if ask.masked else None
            self.engine.add(request)
        failures: dict[int, str] = {}
        while self.engine.busy:
            progress = self.engine.step()
            failures |= {failure.request_id: failure.reason for failure in progress.failed}
            for token in progress.tokens:
                outputs[token.request_id].append(token)

        shared = Context()  # the reference computes what all the prompts share only once
        columns = zip(*(ask.prompt[:-1] for ask in asks), strict=False)
        if prefix := [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]:
            self.references[None].forward(shared, np.array(prefix), 0)
        for index, (ask, (request_id, tokens)) in enumerate(zip(asks, outputs.items(), strict=True)):
            name = f"request {index} of {len(asks)}, with a prompt of {len(ask.prompt)} tokens"
            expect((request_id in failures) == (index in failing), f"{name}: {failures.get(request_id, 'no failure')}")
            if index not in failing:
                self.judge(ask, tokens, Context() if ask.adapter else shared.fork(shared.length))

    @torch.inference_mode()
    def judge(
        self, ask: Ask, tokens: list[Token], context: Context, earlier: Sequence[int] = (), drawn: bool = True
    ) -> None:
        """`earlier` is output that comes before `tokens`. Of tokens that were not `drawn`, only the reports count."""
        if ask.adapter not in self.references:
            self.references[ask.adapter] = Reference(self.setup, ask.adapter)
        token_ids = [*ask.prompt, *earlier, *(token.token_id for token in tokens[-ask.max_tokens :])]
        logits = self.references[ask.adapter].forward(context, np.array(token_ids[context.length : -1]), len(tokens))
        for position, (row, token) in enumerate(zip(logits, tokens, strict=True), len(token_ids) - len(tokens)):
            slack = self.trial.slack(row)
            allowed = ask.rule(token_ids[len(ask.prompt) : position]) if ask.rule else None
            draw = Draw(row, ask.settings, token.request_id, token_ids, len(ask.prompt), position, allowed=allowed)
            draw.check_report(token.token_id, token.logprob, token.top, slack)
            if drawn:
                draw.check_token(token.token_id, self.trial.capabilities.shared_noise, slack)
