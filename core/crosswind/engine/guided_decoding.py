"""Grammars and logits processors. The host builds a step's token masks while the device runs the forward pass.

A request whose masks are slow is paused after each token instead, until another thread has its next mask ready.
"""

import math
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial
from queue import Empty, Queue
from typing import Any

import numpy as np

from crosswind.backend import Executor, Guidance, Masks
from crosswind.engine.grammar import Grammar, Grammars, Restart, report_refusal
from crosswind.engine.messages import EngineOutputs, NewRequest
from crosswind.engine.request import Request
from crosswind.engine.scheduler import Scheduler
from crosswind.engine.scheduler_output import SchedulerOutput

IDLE_WAIT_SECONDS = 0.005  # an engine with nothing to run waits this long for a grammar, then checks for commands

_MaskedRow = tuple[Request, Grammar, int]
"""A row of logits that needs a mask, with its index."""


class GuidedDecodingManager:
    """A grammar only consumes tokens that have reached the host, so preemption does not affect it."""

    def __init__(self, scheduler: Scheduler, executor: Executor[Any], vocab_size: int) -> None:
        self._scheduler = scheduler
        self._executor = executor
        self._num_pending = 0  # grammars that are being compiled, or whose mask is being prepared
        # Not a SimpleQueue: in CPython 3.11 its `get` waits forever if the thread is descheduled past the timeout.
        self._ready: Queue[tuple[Request, Future[Grammar], bool]] = Queue()  # True if it is not yet queued
        self._just_paused: list[Request] = []  # their last token may still be on the device
        self._bitmask = np.empty((0, -(-vocab_size // 32)), np.int32)
        self._errors: list[tuple[Request, str | Restart]] = []  # of the step being sampled

    def compile(self, request: Request, new: NewRequest, grammars: Grammars | None) -> None:
        """The request keeps its sort key, and joins the waiting queue when its grammar is compiled."""
        try:
            if grammars is None:
                raise ValueError("This engine has no grammars.")
            future = grammars.start(new)
        except Exception as error:
            future = Future()
            future.set_exception(error)
        self._wait_for_grammar(request, future)

    def resume_ready(self, grammars: Grammars | None, outputs: EngineOutputs, device_idle: bool) -> None:
        """Let the requests run whose grammar is compiled, or whose slow mask is ready."""
        if self._just_paused and grammars:
            self._prepare_slow_masks(grammars)
        scheduler = self._scheduler
        while self._num_pending:
            idle = device_idle and not (outputs.failed or self._can_run())
            try:
                request, future, is_new = self._ready.get(block=idle, timeout=IDLE_WAIT_SECONDS)
            except Empty:
                return
            self._num_pending -= 1
            request.paused = device_idle = False
            try:
                request.grammar = future.result()
            except Exception as error:
                scheduler.fail(request, str(error) or type(error).__name__, outputs)
            if is_new and not request.finished:
                scheduler.add(request)

    def sample(self, scheduled: SchedulerOutput, grammars: Grammars | None, outputs: EngineOutputs) -> None:
        """Let the device sample the step that was submitted last. Its requests' earlier tokens are on the host."""
        last_rows = {request: index for index, request in enumerate(scheduled.recipients) if request.guided}
        rows: list[_MaskedRow] = []
        processors = []
        self._errors.clear()
        for request, last_row in last_rows.items():
            if request.finished or request.next_logit < request.num_prompt_tokens:  # only prompt logprobs so far
                continue
            if grammar := request.grammar:
                if not all(map(grammar.advance, sampled := _take_new_tokens(request))):
                    self._errors.append((request, report_refusal(request.output_token_ids[: -len(sampled)], sampled)))
                rows.append((request, grammar, last_row))
            if request.params.logits_processors:
                processors.append((last_row, partial(self._apply_processors, request)))
        masks = self._build_masks(grammars, rows, scheduled) if rows and grammars else None
        self._executor.guide(Guidance(masks, processors))
        for request, error in self._errors:
            if isinstance(error, str):
                self._scheduler.fail(request, error, outputs, no_allowed_token=True)
            elif not request.finished:
                self._wait_for_grammar(self._scheduler.restart(request), error())
        for request, grammar, _ in rows:
            if grammar.is_slow and request.row is not None:
                request.paused = True
                self._just_paused.append(request)

    def _can_run(self) -> bool:
        running = self._scheduler.running
        return any(not request.paused for request in running) if running else bool(self._scheduler.waiting.peek())

    def _prepare_slow_masks(self, grammars: Grammars) -> None:
        paused = [request for request in dict.fromkeys(self._just_paused) if request.paused]
        self._just_paused = []
        for request in paused:
            if request.next_result < request.next_logit:
                self._just_paused.append(request)
            elif request.grammar:
                future = grammars.prepare(request.grammar, _take_new_tokens(request))
                self._wait_for_grammar(request, future, is_new=False)

    def _wait_for_grammar(self, request: Request, future: Future[Grammar], is_new: bool = True) -> None:
        self._num_pending += 1
        if self._scheduler.config.lockstep:
            wait([future])
        future.add_done_callback(lambda done: self._ready.put((request, done, is_new)))

    def _build_masks(self, grammars: Grammars, rows: list[_MaskedRow], scheduled: SchedulerOutput) -> Masks:
        if len(self._bitmask) < len(scheduled.recipients):
            self._bitmask = self._executor.mask_memory(2 * len(scheduled.recipients), self._bitmask.shape[1])
        if not (drafts := scheduled.draft_token_ids):
            return Masks(np.array(self._fill_bitmask(grammars, rows, 0)), self._bitmask[: len(rows)])
        # One round fills the masks of the next token, and one more follows each draft token that the grammar allows.
        # A forbidden draft token cannot be sampled, so it will be rejected, and the rows after it need no masks.
        rows = [(request, grammar, last_row - len(drafts.get(request, ()))) for request, grammar, last_row in rows]
        indices: list[int] = []
        num_consumed: Counter[Grammar] = Counter()
        while rows:
            indices += self._fill_bitmask(grammars, rows, len(indices))
            failed = {request for request, _ in self._errors}
            rows = [
                (request, grammar, index + 1)
                for request, grammar, index in rows
                for draft in drafts.get(request, [])[num_consumed[grammar] :][:1]
                if draft not in request.stop_token_ids and request not in failed and grammar.advance(draft)
            ]
            num_consumed.update(grammar for _, grammar, _ in rows)
        for grammar, count in num_consumed.items():
            grammar.rollback(count)
        order = np.argsort(indices)
        return Masks(np.array(indices)[order], self._bitmask[order])

    def _fill_bitmask(self, grammars: Grammars, rows: list[_MaskedRow], start: int) -> Sequence[int]:
        """Write the rows' masks into `_bitmask[start:]`, and return the rows' indices."""
        requests, row_grammars, indices = zip(*rows, strict=True)
        for failed, reason in grammars.fill(row_grammars, self._bitmask[start : start + len(rows)]).items():
            self._errors.append((requests[failed], reason))
        return indices

    def _apply_processors(self, request: Request, logits: Any) -> None:
        """Whatever the user's code does, only its own request fails."""
        prompt, output = request.prompt.token_ids.tolist(), request.output_token_ids.tolist()
        try:
            if math.isnan(logits.max()):  # the scheduler will retry this token, and a processor may keep state
                return
            for processor in request.params.logits_processors or ():
                changed = processor(prompt, output, logits)
                if changed is not None and changed is not logits:
                    if getattr(changed, "shape", None) != logits.shape:
                        raise TypeError(f"It must return logits of shape {tuple(logits.shape)}, not {changed!r:.80}.")
                    logits[:] = changed
            if not float(logits.max()) > -math.inf:
                raise ValueError("It left no token to draw, or logits that are not numbers.")
        except BaseException as error:
            self._errors.append((request, f"A logits processor failed with {type(error).__name__}: {error}"))


def _take_new_tokens(request: Request) -> Sequence[int]:
    """The output tokens that its grammar has not yet consumed."""
    start, request.grammar_position = request.grammar_position, len(request.output_token_ids)
    return request.output_token_ids[start:]
