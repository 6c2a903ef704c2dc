"""Grammars and logits processors: what the host works out for a guided step while the device runs its forward pass."""

import math
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from crosswind.backend import Executor, Guidance, Masks
from crosswind.engine.grammar import Grammar, Grammars
from crosswind.engine.messages import EngineOutputs, NewRequest
from crosswind.engine.plan import Plan
from crosswind.engine.request import Request
from crosswind.engine.scheduler import Scheduler

IDLE_WAIT_SECONDS = 0.005  # with nothing to run, the engine waits so long for a grammar before it looks for commands
NO_TOKEN_LEFT = "The request's constraints and sampling parameters together leave no token to draw."

_Row = tuple[Request, Grammar, int]
"""A row of logits that needs a mask, with its index."""


class Guide:
    """A grammar follows the tokens that the host has, so a preemption is nothing to it."""

    def __init__(self, scheduler: Scheduler, vocab_size: int) -> None:
        self.grammars: Grammars | None = None
        self.num_compiling = 0
        self._scheduler = scheduler
        self._compiled: SimpleQueue[tuple[Request, Future[Grammar]]] = SimpleQueue()
        self._bits = np.empty((0, -(-vocab_size // 32)), np.int32)
        self._faults: list[tuple[Request, str]] = []
        self._met_nan = False  # whether one of those faults came with logits that are not numbers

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

    def release_compiled(self, progress: EngineOutputs, device_idle: bool) -> None:
        scheduler = self._scheduler
        idle = device_idle and not (scheduler.running or scheduler.swapped or scheduler.waiting)
        with suppress(Empty):
            self._release(*self._compiled.get(block=idle, timeout=IDLE_WAIT_SECONDS), progress)
            while True:
                self._release(*self._compiled.get_nowait(), progress)

    def guide(self, plan: Plan, executor: Executor[Any], progress: EngineOutputs) -> None:
        """Let the device sample the one step in flight. The results of all earlier steps have been taken in."""
        last_rows = {request: index for index, request in enumerate(plan.recipients) if request.guided}
        rows: list[_Row] = []
        processors = []
        self._faults.clear()
        for request, last in last_rows.items():
            if request.finished or request.next_logit < request.prompt_length:  # or it only scores its prompt
                continue
            if grammar := request.grammar:
                for position in range(request.heard, len(request.token_ids)):
                    if not grammar.advance(request.token_ids[position]):
                        self._faults.append((request, NO_TOKEN_LEFT))
                    request.heard += 1
                rows.append((request, grammar, last))
            if request.params.logits_processors:
                processors.append((last, partial(self._process, request)))
        executor.guide(Guidance(self._masks(rows, plan, executor) if rows else None, processors))
        for request, reason in self._faults:
            self._scheduler.fail(request, reason, progress, dead_end=True)
        if self._met_nan:  # its blocks may be spoilt: see `Scheduler.retry_uncached`
            self._scheduler.blocks.pool.unpublish_all()
            self._met_nan = False

    def _release(self, request: Request, future: Future[Grammar], progress: EngineOutputs) -> None:
        self.num_compiling -= 1
        if request.finished:
            return
        try:
            request.grammar = future.result()
        except Exception as error:
            self._scheduler.fail(request, str(error) or type(error).__name__, progress)
        else:
            self._scheduler.waiting.push(request)

    def _masks(self, rows: list[_Row], plan: Plan, executor: Executor[Any]) -> Masks:
        if len(self._bits) < len(plan.recipients):
            self._bits = executor.mask_memory(2 * len(plan.recipients), self._bits.shape[1])
        if plan.drafts:
            return self._masks_along_drafts(rows, plan.drafts)
        return Masks(np.array(self._fill(rows, 0)), self._bits[: len(rows)])

    def _masks_along_drafts(self, last_rows: list[_Row], drafts: dict[Request, list[int]]) -> Masks:
        """One round for the next token, and one after each draft that the grammar allows.

        A draft that it forbids cannot be drawn, so it will be rejected, and the rows after it need no masks.
        """
        rows = [(request, grammar, last - len(drafts.get(request, ()))) for request, grammar, last in last_rows]
        indices: list[int] = []
        entered: Counter[Grammar] = Counter()
        while rows:
            indices += self._fill(rows, len(indices))
            rows = [
                (request, grammar, index + 1)
                for request, grammar, index in rows
                for draft in drafts.get(request, [])[entered[grammar] :][:1]
                if draft not in request.stop_token_ids and grammar.advance(draft)
            ]
            entered.update(grammar for _, grammar, _ in rows)
        for grammar, count in entered.items():
            grammar.rollback(count)
        order = np.argsort(indices)
        return Masks(np.array(indices)[order], self._bits[order])

    def _fill(self, rows: list[_Row], start: int) -> Sequence[int]:
        """Write their masks into `_bits` from `start` on, and return their indices."""
        assert self.grammars
        requests, grammars, indices = zip(*rows, strict=True)
        for stuck, reason in self.grammars.fill(grammars, self._bits[start : start + len(rows)]).items():
            self._faults.append((requests[stuck], reason))
        return indices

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
            self._met_nan |= bool((logits != logits).any())
