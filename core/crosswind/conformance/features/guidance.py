"""Guided steps, through the engine: masks and logits processors, in one batch with requests that have neither."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosswind.conformance.checkpoints import POISON
from crosswind.conformance.harness import Harness
from crosswind.conformance.requests import PLAIN, SPECIAL, GenerationChecker, Rule
from crosswind.engine.grammar import Grammar
from crosswind.engine.messages import NewRequest

SPAN = 50
"""How many neighbouring tokens the processor leaves."""


def check_masks(harness: Harness) -> None:
    with harness.start() as running:
        run, vocab_size = GenerationChecker(harness, running), running.setup.spec.vocab_size
        running.engine.grammars = _RuleGrammars()
        scattered, edges = partial(_scattered, vocab_size), partial(_edges, vocab_size)
        for name, settings in (("plain draws", PLAIN), ("with penalties, bias and logprobs", SPECIAL)):
            with harness.case(name):
                for rules in ([scattered], [None, scattered, edges, scattered, None, scattered, scattered]):
                    requests = run.requests(range(5, 5 + len(rules)), settings)
                    run.generate(
                        [
                            request._replace(rule=rule, masked=bool(rule))
                            for request, rule in zip(requests, rules, strict=True)
                        ]
                    )


def check_processors(harness: Harness) -> None:
    with harness.start() as running, harness.case("in a batch"):
        run, rule = GenerationChecker(harness, running), partial(_within_span, running.setup.spec.vocab_size)
        requests = run.requests([4, 9, 30, 1, 6, 2], (*PLAIN, *SPECIAL))
        for index in (1, 2, 4):
            settings = requests[index].settings | {"logits_processors": [_keep_span]}
            requests[index] = requests[index]._replace(settings=settings, rule=rule)
        run.generate(requests)


def _scattered(vocab_size: int, output_ids: Sequence[int]) -> NDArray[np.bool_]:
    """A tenth of the tokens, which depend on the whole output so far."""
    allowed = np.random.default_rng([1, *output_ids]).random(vocab_size) < 0.1
    allowed[POISON] = False
    return allowed


def _edges(vocab_size: int, output_ids: Sequence[int]) -> NDArray[np.bool_]:
    """One token: that of a word's sign bit, of the next word's first bit, or the last of all."""
    return np.arange(vocab_size) == (31, 32, vocab_size - 1)[len(output_ids) % 3]


def _span_start(output_ids: Sequence[int]) -> int:
    return POISON + 1 + sum(output_ids) % 900


def _within_span(vocab_size: int, output_ids: Sequence[int]) -> NDArray[np.bool_]:
    return np.isin(np.arange(vocab_size) - _span_start(output_ids), range(SPAN))


def _keep_span(prompt_ids: Sequence[int], output_ids: Sequence[int], logits: Any) -> Any:
    start = _span_start(output_ids)
    logits[:start] = logits[start + SPAN :] = -math.inf
    return logits


class _RuleGrammar:
    is_slow = False
    can_roll_back = True

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.output_ids: list[int] = []

    def advance(self, token_id: int) -> bool:
        """It takes any token. One that was forbidden is reported when the output is checked."""
        self.output_ids.append(token_id)
        return True

    def rollback(self, count: int) -> None:
        del self.output_ids[len(self.output_ids) - count :]


class _RuleGrammars:
    """A request's constraint is a `Rule`."""

    def start(self, request: NewRequest) -> Future[Grammar]:
        future: Future[Grammar] = Future()
        future.set_result(_RuleGrammar(request.constraint))
        return future

    def prepare(self, grammar: Grammar, token_ids: Sequence[int]) -> Future[Grammar]:
        raise NotImplementedError("No rule is slow.")

    def fill(self, grammars: Sequence[Any], masks: NDArray[np.int32]) -> Mapping[int, str]:
        for grammar, mask in zip(grammars, masks, strict=True):
            bits = np.packbits(grammar.rule(grammar.output_ids), bitorder="little")
            mask[:] = np.pad(bits, (0, mask.nbytes - len(bits))).view(np.int32)
        return {}
