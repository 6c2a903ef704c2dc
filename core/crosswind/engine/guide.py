"""Grammars and logits processors: what the host works out for a guided step while the device runs its forward pass."""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from crosswind.backend import Executor, Guidance, Masks
from crosswind.engine.grammar import Grammar, Grammars
from crosswind.engine.messages import NewRequest, Progress
from crosswind.engine.plan import Plan
from crosswind.engine.request import Request
from crosswind.engine.scheduler import Scheduler

IDLE_WAIT_SECONDS = 0.005  # with nothing to run, the engine waits so long for a grammar before it looks for commands
NO_TOKEN_LEFT = "The request's constraints and sampling parameters together leave no token to draw."


@dataclass(slots=True)
class _Place:
    grammar: Grammar
    length: int
    """The grammar has heard of the request's tokens up to here."""

    def catch_up(self, token_ids: Sequence[int]) -> bool:
        unheard, self.length = token_ids[self.length :], len(token_ids)
        return self.grammar.extend(unheard)


class Guide:
    """A grammar follows the tokens that the host has, so a preemption is nothing to it."""

    def __init__(self, scheduler: Scheduler, vocab_size: int) -> None:
        self.grammars: Grammars | None = None
        self.num_compiling = 0
        self._scheduler = scheduler
        self._compiled: SimpleQueue[tuple[Request, Future[Grammar]]] = SimpleQueue()
        self._places: WeakKeyDictionary[Request, _Place] = WeakKeyDictionary()
        self._bits = np.empty((0, -(-vocab_size // 32)), np.int32)
        self._faults: list[tuple[Request, str]] = []

    def compile(self, request: Request, new: NewRequest) -> None:
        """The request keeps its rank, and joins the queue when its grammar is ready."""
        try:
            if self.grammars is None:
                raise ValueError("This engine has no grammars.")
            future = self.grammars.start(new)
        except Exception as error:
            future = Future()
            future.set_exception(error)
        self.num_compiling += 1
        future.add_done_callback(lambda done: self._compiled.put((request, done)))

    def release_compiled(self, progress: Progress, idle: bool) -> None:
        with suppress(Empty):
            self._release(*self._compiled.get(block=idle, timeout=IDLE_WAIT_SECONDS), progress)
            while True:
                self._release(*self._compiled.get_nowait(), progress)

    def guide(self, plan: Plan, executor: Executor[Any], progress: Progress) -> None:
        """Let the device sample the one step in flight. The results of all earlier steps have been taken in."""
        last_rows = {request: index for index, request in enumerate(plan.recipients) if request.guided}
        masked, processors = [], []
        self._faults.clear()
        for request, last in last_rows.items():
            if request.finished or request.next_logit < request.prompt_length:  # or it only scores its prompt
                continue
            if place := self._places.get(request):
                if place.catch_up(request.token_ids):
                    masked.append((request, place.grammar, last - len(plan.drafts.get(request, ()))))
                else:
                    self._faults.append((request, NO_TOKEN_LEFT))
            if request.params.logits_processors:
                processors.append((last, partial(self._process, request)))
        executor.guide(Guidance(self._masks(masked, plan) if masked else None, processors))
        for request, reason in self._faults:
            self._scheduler.fail(request, reason, progress)

    def _release(self, request: Request, future: Future[Grammar], progress: Progress) -> None:
        self.num_compiling -= 1
        if request.finished:
            return
        try:
            self._places[request] = _Place(future.result(), request.prompt_length)
        except Exception as error:
            self._scheduler.fail(request, str(error) or type(error).__name__, progress)
        else:
            self._scheduler.waiting.push(request)

    def _masks(self, rows: list[tuple[Request, Grammar, int]], plan: Plan) -> Masks:
        """One round for the next token, and one after each draft that the grammar allows.

        A draft that it forbids cannot be drawn, so it will be rejected, and the rows after it need no masks.
        """
        assert self.grammars
        if len(self._bits) < len(plan.recipients):
            self._bits = np.empty((2 * len(plan.recipients), self._bits.shape[1]), np.int32)
        indices: list[int] = []
        depths: dict[Grammar, int] = {}
        depth = 0
        while rows:
            bits = self._bits[len(indices) : len(indices) + len(rows)]
            for stuck, reason in self.grammars.fill([grammar for _, grammar, _ in rows], bits).items():
                self._faults.append((rows[stuck][0], reason))
            indices += [first + depth for _, _, first in rows]
            rows = [row for row in rows if _enters_draft(*row[:2], plan, depth)] if plan.drafts else []
            depth += 1
            depths.update((grammar, depth) for _, grammar, _ in rows)
        for grammar, count in depths.items():
            grammar.rollback(count)
        order = np.argsort(indices) if depths else slice(len(indices))
        return Masks(np.array(indices)[order], self._bits[order])

    def _process(self, request: Request, logits: Any) -> None:
        """Whatever the user's code does, only its own request suffers."""
        token_ids = request.token_ids.tolist()
        prompt, output = token_ids[: request.prompt_length], token_ids[request.prompt_length :]
        try:
            for processor in request.params.logits_processors or ():
                changed = processor(prompt, output, logits)
                if changed is not None and changed is not logits:
                    if getattr(changed, "shape", None) != logits.shape:
                        raise TypeError(f"It must return logits of shape {tuple(logits.shape)}, not {changed!r:.80}.")
                    logits[:] = changed
            if not float(logits.max()) > -math.inf:
                raise ValueError("It left no token to draw, or logits that are not numbers.")
        except BaseException as error:
            self._faults.append((request, f"A logits processor failed with {type(error).__name__}: {error}"))


def _enters_draft(request: Request, grammar: Grammar, plan: Plan, depth: int) -> bool:
    drafts = plan.drafts.get(request, ())
    return depth < len(drafts) and drafts[depth] not in request.stop_token_ids and grammar.advance(drafts[depth])
